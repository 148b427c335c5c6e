//! The transfers of one communicator in one step, and what their order and their peers say about who talks to whom.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::clocks::LinkedLanes;
use super::graph::{CallId, StepGraph};
use super::pairing::LanePair;
use crate::align::CollectiveKind;
use crate::analysis::membership::Membership;
use crate::analysis::summary::RankSummary;
use crate::model::Name;

/// The transfers of one lane in one communicator.
pub(super) struct Member {
    pub lane: usize,
    pub by_start: Vec<CallId>,
    pub by_end: Vec<CallId>,
}

/// The transfers in one communicator.
pub(super) struct Traffic<'a> {
    pub graph: &'a StepGraph,
    ranks: &'a [&'a RankSummary],
    pub linked: &'a LinkedLanes,
    /// In the order of the communicator.
    pub members: Vec<Member>,
    /// The global rank of each member, also of those that were not captured, if that is known.
    pub all_ranks: Option<Vec<u32>>,
}

/// By `[sender, receiver]`, the `[sends, receives]`.
pub(super) type Routes = BTreeMap<[usize; 2], [Vec<CallId>; 2]>;

impl Member {
    fn new(graph: &StepGraph, calls: &[CallId]) -> Self {
        let mut by_end = calls.to_vec();
        by_end.sort_by_key(|&id| graph.call(id).end);
        Self {
            lane: graph.call(calls[0]).lane(),
            by_start: calls.to_vec(),
            by_end,
        }
    }
}

impl<'a> Traffic<'a> {
    /// `calls` are the transfers of the communicator `name`, by lane and start.
    pub fn of(
        graph: &'a StepGraph,
        ranks: &'a [&'a RankSummary],
        membership: &Membership,
        linked: &'a LinkedLanes,
        name: &Name,
        calls: &[CallId],
    ) -> Self {
        let mut members: Vec<Member> = calls
            .chunk_by(|&one, &next| graph.call(one).lane == graph.call(next).lane)
            .map(|calls| Member::new(graph, calls))
            .collect();
        let number = |member: &Member| ranks[member.lane].rank.rank;
        let all_ranks = match membership.members(name) {
            Some(order) => {
                members.sort_by_cached_key(|member| order.iter().position(|&rank| rank == number(member)));
                Some(order.to_vec())
            }
            None => membership
                .has_all_members(name)
                .then(|| members.iter().map(number).collect()),
        };
        Self {
            graph,
            ranks,
            linked,
            members,
            all_ranks,
        }
    }

    /// The transfers of two members. Those that are `with_others` are not used to compare the members' clocks.
    pub fn pair(&self, [one, other]: [usize; 2], with_others: &HashSet<CallId>) -> LanePair<'_> {
        let (one, other) = (&self.members[one], &self.members[other]);
        let max_error = self.linked.max_error(one.lane, other.lane);
        let mut free = one.by_end.clone();
        free.retain(|id| !with_others.contains(id));
        let usable = if free.is_empty() { &one.by_end } else { &free };
        let offset = LanePair::best_offset(self.graph, usable, &other.by_end, max_error);
        LanePair::new(self.graph, &one.by_end, &other.by_end, offset)
    }

    pub fn kind_of(&self, id: CallId) -> CollectiveKind {
        self.graph.call(id).what.kind
    }

    pub fn are_all_linked(&self) -> bool {
        self.members
            .iter()
            .all(|member| self.linked.are_linked(member.lane, self.members[0].lane))
    }

    /// Whether two members transfer at the same points of their work. The stages of a pipeline do not: a later one
    /// receives before it computes.
    pub fn are_alike(&self, one: &Member, other: &Member) -> bool {
        let before = |id: CallId| self.graph.call(id).kernels_before;
        let is_close = |(&own, &theirs): (&CallId, &CallId)| {
            let most = before(own).max(before(theirs));
            before(own).abs_diff(before(theirs)) <= (most / 4).min(3)
        };
        let pairs = || one.by_start.iter().zip(&other.by_start);
        let count = one.by_start.len();
        one.lane == other.lane
            || (count == other.by_start.len()
                && before(one.by_start[0]) > 0
                && pairs().take(1).all(is_close)
                && 5 * pairs().filter(|&pair| is_close(pair)).count() >= 4 * count)
    }

    /// The batches by position, if all members are in each at once. An all-to-all may run as such batches.
    pub fn as_collectives(&self) -> Option<Vec<Vec<CallId>>> {
        let graph = self.graph;
        let count = self.members[0].by_start.len();
        let groups: Vec<Vec<CallId>> = (0..count)
            .map(|nth| self.members.iter().map(|member| member.by_start[nth]).collect())
            .collect();
        let ends_together = |calls: &&Vec<CallId>| {
            // The lanes may not share a clock, so times count from the end of each one's first batch.
            let end = |(&id, &first): (&CallId, &CallId)| graph.call(id).end - graph.call(first).end;
            let ends = || calls.iter().zip(&groups[0]).map(end);
            let shortest = calls.iter().map(|&id| graph.call(id).duration()).min();
            let spread = ends().max().zip(ends().min()).map(|(last, first)| last - first);
            spread <= shortest
                && calls
                    .iter()
                    .all(|&id| graph.call(id).what.kind == CollectiveKind::Batch)
        };
        (10 * groups.iter().filter(ends_together).count() >= 9 * count).then_some(groups)
    }

    /// The transfers between each two members, if they form a ring in which all send at once, either way round.
    pub fn ring_routes(&self) -> Option<Routes> {
        let count = self.members.len();
        let of_kind = |kind| -> Vec<Vec<CallId>> {
            let calls = |member: &Member| {
                member
                    .by_start
                    .iter()
                    .copied()
                    .filter(|&id| self.kind_of(id) == kind)
                    .collect()
            };
            self.members.iter().map(calls).collect()
        };
        let sends = of_kind(CollectiveKind::Send);
        let receives = of_kind(CollectiveKind::Receive);
        let rounds = sends[0].len();
        let is_regular = rounds > 0 && sends.iter().chain(&receives).all(|calls| calls.len() == rounds);
        if !is_regular || self.all_ranks.as_ref()?.len() != count || !self.are_all_linked() {
            return None;
        }
        let mut routes = Routes::new();
        for round in 0..rounds {
            let distance_of_ends = |&step: &usize| -> u64 {
                let distance = |own: usize| {
                    let receive = receives[(own + step) % count][round];
                    self.graph
                        .end_of(sends[own][round])
                        .abs_diff(self.graph.end_of(receive))
                };
                (0..count).map(distance).sum()
            };
            let step = [1, count - 1].into_iter().min_by_key(distance_of_ends)?;
            for (own, own_sends) in sends.iter().enumerate() {
                let peer = (own + step) % count;
                let [sent, received] = routes.entry([own, peer]).or_default();
                sent.push(own_sends[round]);
                received.push(receives[peer][round]);
            }
        }
        Some(routes)
    }

    /// The transfers between each two members, if all have a known peer and every send has its receive.
    pub fn routes(&self) -> Option<Routes> {
        let member_of_rank: BTreeMap<u32, usize> = (0..self.members.len())
            .map(|index| (self.ranks[self.members[index].lane].rank.rank, index))
            .collect();
        // torch_npu gives a pair of ranks a communicator of its own, in which they are 0 and 1.
        let is_pair = self.members.len() == 2 && self.all_ranks.as_ref().is_none_or(|ranks| ranks.len() == 2);
        let mut routes = Routes::new();
        for (own, member) in self.members.iter().enumerate() {
            for &id in &member.by_start {
                let what = &self.graph.call(id).what;
                let peer = if is_pair && (self.all_ranks.is_some() || what.peer == Some(1 - own as i64)) {
                    1 - own
                } else {
                    let rank = self.all_ranks.as_ref()?.get(usize::try_from(what.peer?).ok()?)?;
                    let Some(&peer) = member_of_rank.get(rank) else {
                        continue;
                    };
                    peer
                };
                match what.kind {
                    CollectiveKind::Send => routes.entry([own, peer]).or_default()[0].push(id),
                    CollectiveKind::Receive => routes.entry([peer, own]).or_default()[1].push(id),
                    _ => return None,
                }
            }
        }
        let is_complete = |([sender, receiver], [sends, receives]): (&[usize; 2], &[Vec<CallId>; 2])| {
            sender != receiver && sends.len() == receives.len()
        };
        routes.iter().all(is_complete).then_some(routes)
    }
}
