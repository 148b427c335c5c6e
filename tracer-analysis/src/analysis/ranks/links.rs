//! Finds slow network links.
//!
//! Nobody waits for a rank with a slow link: every member of its collectives just stays in them for longer. So each
//! communicator is compared with others that have the same collectives. The rank is the one that the slow ones share.

use std::collections::{BTreeMap, BTreeSet};

use super::matched::{MatchedCollective, kept_per_step_factor};
use super::peers::{MIN_SLOW_SHARE, larger_world_size};
use super::waiting::Waiting;
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::statistics::{lower_median, scaled, share};
use crate::analysis::summary::RankSummary;
use crate::model::quantity::time;
use crate::model::{Name, RangeSet, Time};

/// Transfers are slow if they take more than this many times as long as usual.
const MIN_SLOWDOWN: f64 = 1.3;
const MAX_DESCRIBED_COMMUNICATORS: usize = 3;
const ADVICE: &str = "Check the link with hccn_tool -i DEVICE -link -g and -stat -g: \
    flaps, PFC pauses and retransmissions; then its cable and switch port.";

/// Collectives that should take the same time, whichever communicator they are in.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct CollectiveClass<'a> {
    operation: &'a Name,
    bytes: i64,
    member_count: usize,
}

/// The transfer time of one communicator, for the collectives that other communicators have too.
#[derive(Default)]
struct TransferTimes {
    /// The indices of its ranks.
    members: BTreeSet<usize>,
    own: Time,
    /// The time that the same collectives take in the median communicator.
    usual: Time,
}

/// A communicator whose transfers are slow.
struct SlowCommunicator<'a> {
    name: &'a Name,
    times: &'a TransferTimes,
    /// The extra time in the mean step of its first member.
    cost: Time,
    step_time: Time,
}

/// The finding for the ranks or the communicators whose transfers are slow.
pub(super) fn slow_link(
    ranks: &[RankSummary],
    collectives: &[MatchedCollective],
    waiting: &[Waiting],
) -> Option<Finding> {
    let measured = ranks
        .iter()
        .zip(waiting)
        .filter_map(|(rank, waiting)| slow_transit(rank, waiting));
    if let Some(finding) = Finding::merged(measured) {
        return Some(finding);
    }
    // If members are missing, even the shortest time in a collective may be a wait for them.
    if larger_world_size(ranks).is_some() {
        return None;
    }

    let by_name = transfer_times(collectives);
    let mut slow = Vec::new();
    let mut ranks_with_normal_transfers: BTreeSet<usize> = BTreeSet::new();
    for (name, times) in &by_name {
        match SlowCommunicator::detect(name, times, ranks) {
            Some(communicator) => slow.push(communicator),
            None if times.slowdown() < MIN_SLOWDOWN => ranks_with_normal_transfers.extend(&times.members),
            None => {}
        }
    }
    let suspects: Vec<usize> = slow
        .first()?
        .times
        .members
        .difference(&ranks_with_normal_transfers)
        .copied()
        .filter(|index| {
            slow.iter()
                .all(|communicator| communicator.times.members.contains(index))
        })
        .collect();
    match suspects[..] {
        [index] => Some(blame_common_rank(ranks, index, &slow)),
        _ => Finding::merged(slow.iter().map(|communicator| communicator.to_finding(ranks))),
    }
}

fn step_time(rank: &RankSummary) -> Time {
    rank.summary.mean_time(|step| Some(step.period()))
}

/// Whether transfers that take `excess` more than `usual` in a step of `rank` count as slow.
fn is_slow(rank: &RankSummary, excess: Time, usual: Time) -> bool {
    share(excess, step_time(rank)) > MIN_SLOW_SHARE && share(excess + usual, usual) > MIN_SLOWDOWN
}

fn blame_link(rank: &RankSummary, cost: Time, evidence: String) -> Finding {
    let number = rank.rank.rank;
    let text = format!(
        "rank {number} holds the others up by {}: its link is slower",
        time(cost)
    );
    Finding::slow_rank(number, Cause::Link, text)
        .with_cost(cost)
        .with_share_of(step_time(rank))
        .with_evidence(evidence)
        .with_advice(ADVICE)
}

/// Uses the vendor's transit times, which measure each rank's own transfers.
fn slow_transit(rank: &RankSummary, waiting: &Waiting) -> Option<Finding> {
    let excess = waiting.extra_transit;
    let usual = waiting.usual_transit;
    if !is_slow(rank, excess, usual) {
        return None;
    }
    let evidence = format!(
        "It moves data for {} where the other members take {}.",
        time(usual + excess),
        time(usual)
    );
    Some(blame_link(rank, excess, evidence))
}

/// Blames the only rank that is in all the slow communicators, and in no normal one.
fn blame_common_rank(ranks: &[RankSummary], index: usize, slow: &[SlowCommunicator]) -> Finding {
    let descriptions: Vec<String> = slow
        .iter()
        .take(MAX_DESCRIBED_COMMUNICATORS)
        .map(|communicator| communicator.description(ranks))
        .collect();
    let evidence = format!(
        "Only it is in all the groups whose transfers are slower than in similar groups: {}.",
        descriptions.join(", and ")
    );
    let cost = slow.iter().map(|communicator| communicator.cost).sum();
    blame_link(&ranks[index], cost, evidence)
}

impl TransferTimes {
    fn slowdown(&self) -> f64 {
        share(self.own, self.usual)
    }
}

impl<'a> SlowCommunicator<'a> {
    fn detect(name: &'a Name, times: &'a TransferTimes, ranks: &[RankSummary]) -> Option<Self> {
        let member = &ranks[*times.members.first()?];
        let factor = kept_per_step_factor(member);
        let cost = scaled(times.own - times.usual, factor);
        is_slow(member, cost, scaled(times.usual, factor)).then(|| Self {
            name,
            times,
            cost,
            step_time: step_time(member),
        })
    }

    fn rank_numbers(&self, ranks: &[RankSummary]) -> Vec<u32> {
        self.times
            .members
            .iter()
            .map(|&index| ranks[index].rank.rank)
            .collect()
    }

    fn description(&self, ranks: &[RankSummary]) -> String {
        let members = RangeSet::of_ranks(self.rank_numbers(ranks)).labelled("rank");
        format!("{members} take {:.1} times as long", self.times.slowdown())
    }

    fn to_finding(&self, ranks: &[RankSummary]) -> Finding {
        let text = format!("transfers in communicator {} are slow", self.name);
        let evidence = format!(
            "Once all have come, {} as other groups do for the same collectives.",
            self.description(ranks)
        );
        let finding = Finding::new(FindingKind::SlowLink, text)
            .with_cost(self.cost)
            .with_share_of(self.step_time)
            .with_evidence(evidence)
            .with_advice(ADVICE);
        Finding {
            ranks: self.rank_numbers(ranks),
            ..finding
        }
    }
}

/// The transfer times of the communicators that have a class of collectives in common with another.
fn transfer_times<'a>(collectives: &'a [MatchedCollective]) -> BTreeMap<&'a Name, TransferTimes> {
    let mut by_name: BTreeMap<&Name, TransferTimes> = BTreeMap::new();
    let mut classes: BTreeMap<CollectiveClass, BTreeMap<&Name, Vec<Time>>> = BTreeMap::new();
    for collective in collectives.iter().filter(|collective| collective.is_shared()) {
        let record = collective.shortest();
        let Some(bytes) = record.bytes else { continue };
        let class = CollectiveClass {
            operation: &record.operation,
            bytes,
            member_count: collective.members.len(),
        };
        let durations = classes
            .entry(class)
            .or_default()
            .entry(&record.communicator)
            .or_default();
        durations.push(record.duration);
        let members = &mut by_name.entry(&record.communicator).or_default().members;
        members.extend(collective.members.iter().map(|member| member.rank_index));
    }

    let typical = |durations: &Vec<Time>| lower_median(durations.iter().copied()).unwrap_or(0);
    for communicators in classes.values().filter(|communicators| communicators.len() > 1) {
        let usual = lower_median(communicators.values().map(typical)).unwrap_or(0);
        for (name, durations) in communicators {
            let count = durations.len() as Time;
            let times = by_name.entry(name).or_default();
            times.own += count * typical(durations);
            times.usual += count * usual;
        }
    }
    by_name.retain(|_, times| times.usual > 0);
    by_name
}
