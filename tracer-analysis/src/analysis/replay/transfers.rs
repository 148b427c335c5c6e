//! Finds which sends, receives and batches of one step belong together.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::clocks::LinkedLanes;
use super::graph::{CallId, StepGraph};
use super::pairing::{LanePair, Pairing};
use super::traffic::{Routes, Traffic};
use crate::align::CollectiveKind;
use crate::analysis::membership::Membership;
use crate::analysis::summary::RankSummary;
use crate::model::Name;

/// Two lanes are neighbours if at least this share of the transfers of one of them end together with the other's.
const MIN_NEIGHBOUR_SHARE: f64 = 0.2;
/// They are also neighbours if this share of those transfers overlap with the other's.
const MIN_OVERLAPPING_SHARE: f64 = 0.7;
/// If fewer of a communicator's transfers end in pairs, its batches have several peers each.
const MIN_PAIRED_SHARE: f64 = 0.85;

/// Fewer transfers may end together by chance, so they do not overrule the clock that the collectives give.
const MIN_PAIRS_FOR_CLOCK: usize = 3;

/// The matched transfers of one step.
#[derive(Default)]
pub(super) struct Transfers {
    /// Transfers that wait for each other.
    pub groups: Vec<Vec<CallId>>,
    /// Batches with several peers. The first call of each waits for the others, which have lists of their own.
    pub batches: Vec<Vec<CallId>>,
    /// For each pair of lanes, the transfers that ended together.
    pub series: Vec<Vec<Vec<CallId>>>,
    pub stage_links: Vec<StageLink>,
}

/// Two lanes that are neighbouring stages of one pipeline.
pub(super) type StageLink = [usize; 2];

impl Transfers {
    pub fn find(
        graph: &StepGraph,
        ranks: &[&RankSummary],
        membership: &Membership,
        linked: &LinkedLanes,
    ) -> Self {
        let mut by_communicator: BTreeMap<&Name, Vec<CallId>> = BTreeMap::new();
        for (id, call) in (0..).zip(&graph.calls) {
            if !call.what.kind.involves_all() {
                by_communicator
                    .entry(&call.what.communicator)
                    .or_default()
                    .push(id);
            }
        }
        let mut transfers = Self::default();
        for (name, calls) in by_communicator {
            let traffic = Traffic::of(graph, ranks, membership, linked, name, &calls);
            if traffic.members.len() > 1 {
                transfers.add(&traffic);
            }
        }
        transfers
    }

    fn add(&mut self, traffic: &Traffic) {
        // In a communicator of all ranks, the first members may be copies of one stage.
        let first = &traffic.members[0];
        let stride = traffic
            .members
            .iter()
            .position(|member| !traffic.are_alike(first, member));
        if stride.is_none()
            && let Some(groups) = traffic.as_collectives()
        {
            self.series.push(groups.clone());
            self.groups.extend(groups);
            return;
        }
        let routes = traffic
            .routes()
            .or_else(|| traffic.ring_routes().filter(|_| stride.is_none()));
        let links = match routes {
            Some(routes) => self.add_by_route(traffic, routes),
            None => self.add_by_time(traffic, stride.unwrap_or(1)),
        };
        for [one, other] in links {
            let (one, other) = (&traffic.members[one], &traffic.members[other]);
            if stride.is_some() && !traffic.are_alike(one, other) {
                self.stage_links.push([one.lane, other.lane]);
            }
        }
    }

    /// Returns the pairs of members that talk to each other.
    fn add_by_route(&mut self, traffic: &Traffic, routes: Routes) -> Vec<[usize; 2]> {
        let mut links = Vec::new();
        for ([sender, receiver], [sends, receives]) in routes {
            self.groups.extend(
                sends
                    .into_iter()
                    .zip(receives)
                    .map(|(send, receive)| vec![send, receive]),
            );
            links.push([sender.min(receiver), sender.max(receiver)]);
        }
        links.sort_unstable();
        links.dedup();
        for &link in &links {
            self.add_series(
                traffic,
                &traffic.pair(link, &HashSet::default()).ending_together(),
            );
        }
        links
    }

    /// Returns the pairs of members that talk to each other.
    fn add_by_time(&mut self, traffic: &Traffic, stride: usize) -> Vec<[usize; 2]> {
        let count = traffic.members.len();
        let mut links: Vec<[usize; 2]> = (stride..count).map(|next| [next - stride, next]).collect();
        // Interleaving closes a pipeline into a ring. Otherwise its ends have half as many transfers as its middle.
        let transfer_count = |member: usize| traffic.members[member].by_end.len();
        let is_ring = count > 2 * stride
            && 3 * transfer_count(0).min(transfer_count(count - 1)) > 2 * transfer_count(stride);
        if is_ring {
            links.extend((0..stride).map(|first| [first, count - stride + first]));
        }
        let mut neighbours = lane_pairs(traffic, links);
        let mut counts = exclusive_pairings(&neighbours)
            .into_iter()
            .map(|pairings| pairings.len());
        let lacks_members = traffic.all_ranks.as_ref().is_none_or(|ranks| ranks.len() > count);
        neighbours.retain(|(_, pair)| {
            let fewest = pair.first.len().min(pair.second.len()) as f64;
            // A batch that has two peers ends with only one of them.
            let overlaps = || {
                !lacks_members
                    && pair.batch_pairs(&HashSet::default()).len() as f64 >= MIN_OVERLAPPING_SHARE * fewest
            };
            counts.next().unwrap_or(0) as f64 >= MIN_NEIGHBOUR_SHARE * fewest || overlaps()
        });

        let pairings = exclusive_pairings(&neighbours);
        let paired_count = 2 * pairings.iter().map(Vec::len).sum::<usize>();
        let total: usize = traffic.members.iter().map(|member| member.by_end.len()).sum();
        let is_ring_of_batches =
            is_ring && traffic.kind_of(traffic.members[0].by_start[0]) == CollectiveKind::Batch;
        let has_single_peers =
            lacks_members || (!is_ring_of_batches && paired_count as f64 >= MIN_PAIRED_SHARE * total as f64);
        let mut paired: HashSet<CallId> = HashSet::default();
        let releases: Vec<[CallId; 2]> = neighbours.iter().flat_map(|(_, pair)| pair.releases()).collect();
        let is_released: HashSet<CallId> = releases.iter().map(|&[waiting, _]| waiting).collect();
        let true_pairs: HashSet<[CallId; 2]> = releases
            .iter()
            .flat_map(|&[one, other]| [[one, other], [other, one]])
            .collect();
        for of_pair in &pairings {
            if has_single_peers || !traffic.are_all_linked() {
                self.add_series(traffic, of_pair);
            }
            for pairing in of_pair.iter().filter(|_| has_single_peers) {
                // Two transfers also end together if both wait for a third.
                let wait_for_others = pairing.calls.iter().all(|id| is_released.contains(id))
                    && !true_pairs.contains(&pairing.calls);
                if lacks_members || !wait_for_others {
                    self.groups.push(pairing.calls.into());
                    paired.extend(pairing.calls);
                }
            }
        }

        if !lacks_members {
            self.add_batches(&neighbours, &paired, &releases);
        }
        neighbours.into_iter().map(|(link, _)| link).collect()
    }

    /// Finds the peers of the transfers that are not `paired`.
    fn add_batches(
        &mut self,
        neighbours: &[([usize; 2], LanePair)],
        paired: &HashSet<CallId>,
        releases: &[[CallId; 2]],
    ) {
        let mut peers: BTreeMap<CallId, Vec<CallId>> = BTreeMap::new();
        for [one, other] in neighbours.iter().flat_map(|(_, pair)| pair.batch_pairs(paired)) {
            peers.entry(one).or_insert_with(|| vec![one]).push(other);
            peers.entry(other).or_insert_with(|| vec![other]).push(one);
        }
        for &[waiting, arriving] in releases {
            if !paired.contains(&waiting) && paired.contains(&arriving) {
                peers
                    .entry(waiting)
                    .or_insert_with(|| vec![waiting])
                    .push(arriving);
            }
        }
        self.batches.extend(peers.into_values());
    }

    fn add_series(&mut self, traffic: &Traffic, pairings: &[Pairing]) {
        let Some(first) = pairings.first() else { return };
        let [one, other] = first.calls.map(|id| traffic.graph.call(id).lane());
        if pairings.len() >= MIN_PAIRS_FOR_CLOCK || !traffic.linked.are_linked(one, other) {
            self.series
                .push(pairings.iter().map(|pairing| pairing.calls.into()).collect());
        }
    }
}

/// The transfers of each link. The links must be in the order of the pipeline.
///
/// A schedule is periodic, so a wrong offset between two clocks can look right. It does so less often if only those
/// transfers of a stage are used that are not with the stage before it.
fn lane_pairs<'a>(traffic: &'a Traffic, links: Vec<[usize; 2]>) -> Vec<([usize; 2], LanePair<'a>)> {
    let mut with_earlier_stage: HashSet<CallId> = HashSet::default();
    let mut pairs = Vec::new();
    for link in links {
        let pair = traffic.pair(link, &with_earlier_stage);
        let pairings = pair.ending_together().into_iter();
        let free = pairings.filter(|pairing| !with_earlier_stage.contains(&pairing.calls[0]));
        let taken: Vec<CallId> = free.map(|pairing| pairing.calls[1]).collect();
        with_earlier_stage.extend(taken);
        pairs.push((link, pair));
    }
    pairs
}

/// For each pair of lanes, its pairings. A transfer is only in the pairing whose ends are closest.
fn exclusive_pairings(neighbours: &[([usize; 2], LanePair)]) -> Vec<Vec<Pairing>> {
    let mut candidates: Vec<(Pairing, usize)> = Vec::new();
    for (index, (_, pair)) in neighbours.iter().enumerate() {
        candidates.extend(pair.ending_together().into_iter().map(|pairing| (pairing, index)));
    }
    candidates.sort_unstable();
    let mut taken: HashSet<CallId> = HashSet::default();
    let mut pairings = vec![Vec::new(); neighbours.len()];
    for (pairing, index) in candidates {
        if pairing.calls.iter().all(|id| !taken.contains(id)) {
            taken.extend(pairing.calls);
            pairings[index].push(pairing);
        }
    }
    pairings
}
