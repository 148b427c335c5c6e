//! Finds the rank that the others wait for in a capture with no device data.
//!
//! All ranks take the same time for a step, so the one whose host waits least for its device and in collectives is the
//! one whose own part is longest. A slow device does not show here: every host waits alike for that.

use super::{SIGNIFICANT, circumstances};
use crate::analysis::{Cause, Finding, FindingKind, RankSummary, lower_median, median, share};
use crate::model::Time;
use crate::model::quantity::time;

/// Stacks are sampled, and hosts are noisy.
const LEAST_SHARE: f64 = 3.0 * SIGNIFICANT;

/// Each rank's waiting in each of its typical steps, if the ranks can hold each other up.
fn waits(ranks: &[RankSummary]) -> Vec<(&RankSummary, Vec<Time>)> {
    let of = |it: &RankSummary| {
        let places = it.summary.typical_places().into_iter();
        places
            .filter_map(|place| it.summary.idleness.by_unit[place].host_waiting)
            .collect::<Vec<_>>()
    };
    // The slowest may never be seen in a collective.
    let are_coupled = ranks.iter().any(|it| it.summary.host_waits.is_coupled);
    ranks
        .iter()
        .filter(|_| are_coupled)
        .map(|it| (it, of(it)))
        .filter(|it| !it.1.is_empty())
        .collect()
}

pub fn can_compare(ranks: &[RankSummary]) -> bool {
    waits(ranks).len() > 1
}

pub fn slow_ranks(ranks: &[RankSummary]) -> Vec<Finding> {
    let known = waits(ranks);
    let usual = median(known.iter().filter_map(|it| lower_median(it.1.iter().copied()))).unwrap_or(0);
    let delay_of = |(rank, waits): &(&RankSummary, Vec<Time>)| {
        let (delay, step) = (
            usual - median(waits.iter().copied())?,
            rank.summary.typical()?.duration,
        );
        Some((delay, step)).filter(|_| share(delay, step) > LEAST_SHARE)
    };
    let peers: Vec<&RankSummary> = known
        .iter()
        .filter(|it| delay_of(it).is_none())
        .map(|it| it.0)
        .take(31)
        .collect();
    let finding = |it: &(&RankSummary, Vec<Time>)| Some(describe(it.0, &peers, usual, delay_of(it)?));
    known.iter().filter_map(finding).collect()
}

fn describe(slow: &RankSummary, peers: &[&RankSummary], usual: Time, (delay, step): (Time, Time)) -> Finding {
    let loading = |it: &RankSummary| {
        it.summary
            .typical()
            .and_then(|it| it.phases.data_loading)
            .unwrap_or(0)
    };
    let more_loading = loading(slow) - median(peers.iter().map(|it| loading(it))).unwrap_or(0);
    let (cause, reason, advice) = if more_loading > delay / 2 {
        (
            Cause::DataLoading,
            "it waits for its data",
            "Check this rank's shard, its storage and its loader workers.",
        )
    } else {
        (
            Cause::Host,
            "its host is slow",
            "Look for work that only it does. --with-stack --host-sys cpu shows which.",
        )
    };
    let (more, better_advice) = circumstances::of(cause, slow, peers, delay);
    let waiting = format!(
        "There is no device data, but the others' hosts wait for {} a step, and its own for {} less.",
        time(usual),
        time(delay)
    );
    let text = format!(
        "rank {} holds the others up by {}: {reason}",
        slow.rank.rank,
        time(delay)
    );
    let evidence = [vec![waiting], more].concat().join(" ");
    Finding {
        rank: Some(slow.rank.rank),
        ranks: vec![slow.rank.rank],
        cause: Some(cause),
        share: Some(share(delay, step)),
        ..Finding::new(
            FindingKind::SlowRank,
            delay,
            text,
            evidence,
            better_advice.unwrap_or(advice),
        )
    }
}
