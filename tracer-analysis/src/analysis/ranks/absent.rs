//! Finds out that the captured ranks wait for one that was not captured.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::replay::Replay;
use crate::model::language::{phrase, tr};
use crate::model::{Name, RangeSet, Time};

/// The captured ranks wait for others if their own work leaves more than this share of a step unexplained.
pub(in crate::analysis) const MAX_UNEXPLAINED_SHARE: f64 = 0.1;

/// Says which ranks wait for one that the capture lacks, if that wait is long.
pub(super) fn describe_wait_for_absent_ranks(replay: &Replay) -> Option<String> {
    let waited = replay.wait_for_absent_ranks;
    if replay.share_of_step(waited) <= MAX_UNEXPLAINED_SHARE {
        return None;
    }
    let mut by_communicator: BTreeMap<&Name, (Time, BTreeSet<usize>)> = BTreeMap::new();
    for (graph, durations) in replay.steps.iter().zip(&replay.durations) {
        for (call, transfer) in graph.calls.iter().zip(&durations.transfer) {
            let last_start = call.arrives_at.first().map_or(0, |&meeting| {
                let last = graph.last_arrival(&graph.meetings[meeting as usize]);
                graph.start_of(last) - graph.lanes[call.lane()].start - call.start
            });
            let (time, lanes) = by_communicator.entry(&call.what.communicator).or_default();
            *time += (call.duration() - last_start - transfer).max(0);
            lanes.insert(call.lane());
        }
    }
    // The delay also reaches other groups, but later in the step. Its source is in the group with the longest waits.
    let (communicator, (_, lanes)) = by_communicator.into_iter().max_by_key(|(_, (time, _))| *time)?;
    let absent = RangeSet::of_ranks(replay.membership.absent_members(communicator));
    let suggestion = if absent.is_empty() {
        phrase("its other members").into()
    } else {
        absent.labelled("rank")
    };
    Some(tr!(
        "{time} of each step is spent waiting for ranks that were not captured, or on a slow link to them, \
         most of all by {rank_list} in communicator {communicator}. Capture {suggestion} too",
        time = replay.time(waited),
        rank_list = replay.rank_list(&Vec::from_iter(lanes)),
        communicator,
        suggestion
    ))
}
