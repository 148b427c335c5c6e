//! Divides the time of each call into waiting and transfer.

use foldhash::{HashMap, HashSet};

use super::graph::{Call, Durations, StepGraph};
use crate::align::CollectiveKind;
use crate::analysis::membership::Membership;
use crate::model::{MILLISECOND, Name, Time};

/// The members of a meeting may end this far apart, or as far as the shortest of them lasts.
const MAX_END_SPREAD: Time = 2 * MILLISECOND;

/// A collective takes no longer than this, plus a nanosecond for each byte.
const MAX_LATENCY: Time = 2 * MILLISECOND;
/// Nor does it take more than this many times as long as on the job's fastest link.
const MAX_LINK_RATIO: Time = 8;

/// For each call, the time from the last arrival at its meeting to its end.
///
/// If the members did not end together, they were matched wrongly. Their times are then limited to what a right match
/// could give, so that the replay fails its check.
pub(super) fn transfer_times(graph: &StepGraph) -> Vec<Time> {
    let mut times: Vec<Time> = graph.calls.iter().map(Call::duration).collect();
    for meeting in &graph.meetings {
        let last = graph.last_arrival(meeting);
        let shortest = graph.call(last).duration();
        for &id in meeting.released() {
            let ends_with_others = graph.call(id).what.kind == CollectiveKind::Mutual;
            let longest = if ends_with_others {
                shortest + shortest.max(MAX_END_SPREAD)
            } else {
                Time::MAX
            };
            times[id as usize] = (graph.end_of(id) - graph.start_of(last)).clamp(0, longest);
        }
    }
    times
}

/// The total time that the meetings do not explain, given the [`transfer_times`].
///
/// This is the time by which calls miss the end of their meeting, and the time of the calls that found no meeting
/// although all members of their communicators were captured.
pub(super) fn unmatched_time(graph: &StepGraph, transfers: &[Time], membership: &Membership) -> f64 {
    let mut misfit = 0.0;
    for meeting in &graph.meetings {
        let met = graph.start_of(graph.last_arrival(meeting));
        for &id in meeting.released() {
            misfit += (graph.end_of(id) - met - transfers[id as usize]).abs() as f64;
        }
    }

    let mut first_lanes: HashMap<&Name, u32> = HashMap::default();
    let mut shared: HashSet<&Name> = HashSet::default();
    for call in &graph.calls {
        if *first_lanes.entry(&call.what.communicator).or_insert(call.lane) != call.lane {
            shared.insert(&call.what.communicator);
        }
    }
    shared.retain(|communicator| membership.has_all_members(communicator));
    let is_unmatched = |call: &&Call| call.arrives_at.is_empty() && shared.contains(&call.what.communicator);
    let unmatched = graph.calls.iter().filter(is_unmatched);
    misfit + unmatched.map(|call| call.duration() as f64).sum::<f64>()
}

/// Shortens each call that may have waited for a rank that was not captured, to the shortest that a peer had there.
pub(super) fn remove_waits_that_peers_lack(
    steps: &[StepGraph],
    durations: &mut Durations,
    membership: &Membership,
) {
    for (graph, durations) in steps.iter().zip(durations) {
        let mut shortest: HashMap<u32, Time> = HashMap::default();
        for (call, &transfer) in graph.calls.iter().zip(&durations.transfer) {
            // A stage waits for its neighbours even if nothing is wrong, and no meeting will bring that wait back.
            let time = if call.what.kind.involves_all() {
                transfer
            } else {
                call.duration()
            };
            let known = shortest.entry(call.position).or_insert(time);
            *known = time.min(*known);
        }
        for (call, transfer) in graph.calls.iter().zip(&mut durations.transfer) {
            if !is_whole(graph, call, membership) {
                *transfer = shortest[&call.position].max(call.transit).min(*transfer);
            }
        }
    }
}

/// Shortens each collective that may have waited for a rank that was not captured, to the most that its size explains.
pub(super) fn remove_waits_beyond_size(
    steps: &[StepGraph],
    durations: &mut Durations,
    membership: &Membership,
) {
    let mut shortest: HashMap<(&Name, i64), Time> = HashMap::default();
    for (graph, durations) in steps.iter().zip(&*durations) {
        for (call, &transfer) in graph.calls.iter().zip(&durations.transfer) {
            if let Some(bytes) = call
                .what
                .bytes
                .filter(|_| call.is_matched && is_whole(graph, call, membership))
            {
                let known = shortest.entry((&call.what.operation, bytes)).or_insert(transfer);
                *known = transfer.min(*known);
            }
        }
    }
    for (graph, durations) in steps.iter().zip(durations) {
        for (call, transfer) in graph.calls.iter().zip(&mut durations.transfer) {
            if let Some(bytes) = call.what.bytes
                && call.what.kind == CollectiveKind::Mutual
                && !is_whole(graph, call, membership)
            {
                let like = shortest.get(&(&call.what.operation, bytes));
                let longest = like.map_or(MAX_LATENCY.saturating_add(bytes.max(0)), |like| {
                    like.saturating_mul(MAX_LINK_RATIO)
                });
                if *transfer > longest {
                    *transfer = like.copied().unwrap_or(longest).max(call.transit);
                }
            }
        }
    }
}

fn is_whole(graph: &StepGraph, call: &Call, membership: &Membership) -> bool {
    match call.arrives_at.first() {
        Some(&meeting) => graph.meetings[meeting as usize].is_whole,
        None => membership.has_all_members(&call.what.communicator),
    }
}
