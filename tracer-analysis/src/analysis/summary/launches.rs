//! Divides a step's idle time by whether the work that ended it had been launched.

use borsh::{BorshDeserialize, BorshSerialize};

use super::gaps::Gap;
use crate::analysis::host_activity::is_graph_launch;
use crate::model::{Category, MICROSECOND, Slice, Spans, StepData, Time, key};

/// Work that starts this soon after its launch has not been in a queue.
const MAX_DISPATCH_TIME: Time = 50 * MICROSECOND;
/// After a late launch, this much of the gap is still the host's. It allows for a device's clock that is a little ahead.
const MAX_WAKE_UP_TIME: Time = 500 * MICROSECOND;

/// The idle time of one step whose reason the capture shows. The rest of the idle time has no known reason.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Default)]
pub(in crate::analysis) struct LaunchTiming {
    /// The device had nothing to run, because the host had not yet launched the next work.
    pub late: Time,
    /// The next work had been launched.
    pub in_time: Time,
    /// A graph that had been launched waited for copies. This is not a part of the idle time.
    pub graph_copies: Time,
}

/// What else is known about the times of a step.
pub(super) struct GapContext<'a> {
    /// The times that count neither as late nor as in time. They include the copies.
    pub ignored: &'a Spans,
    pub copies: &'a Spans,
    /// The host waits for the device, so it has launched all that it wanted to.
    pub host_waits: Spans,
    /// The host is in an activity that keeps it from launching, such as the data loader.
    pub host_busy: Spans,
}

impl LaunchTiming {
    pub(super) fn of(step: &StepData, work: &[&Slice], gaps: &[Gap], context: &GapContext) -> Self {
        let graphs = graph_launches(step, work);
        let has_launches = !graphs.is_empty() || work.iter().any(|slice| slice.cause.is_some());
        let idle_within = |(start, end)| end - start - context.ignored.length_within((start, end));
        let mut timing = Self::default();
        for gap in gaps {
            let (start, end) = gap.span;
            let launch = gap.next.and_then(|next| launch_of(next, step, &graphs));
            if let Some(launch) = launch {
                let is_graph = graphs
                    .binary_search_by_key(&launch.start, |graph| graph.start)
                    .is_ok();
                // The call may last while its graph runs.
                let is_under_way = is_graph && gap.previous.is_some_and(|work| work.start >= launch.start);
                let ready = if is_under_way {
                    start
                } else {
                    ready_time(gap, launch.end)
                };
                timing.late += idle_within((start, ready));
                timing.in_time += idle_within((ready, end));
                if is_graph {
                    timing.graph_copies += context
                        .copies
                        .length_within((launch.start.clamp(start, end), end));
                }
            } else if let Some(request) = gap.next.and_then(request_time).filter(|&time| time >= start) {
                // The launch came after the request. How much later is not known.
                timing.late += idle_within((start, ready_time(gap, request)));
            } else {
                let waiting = context.host_waits.length_within(gap.span);
                timing.in_time += waiting;
                // What follows the last gap is launched in the next step.
                timing.late += if gap.next.is_none() && has_launches {
                    idle_within(gap.span) - waiting
                } else {
                    context.host_busy.length_within(gap.span)
                };
            }
        }
        timing
    }
}

/// The calls that launch a whole graph, in order of start.
fn graph_launches<'a>(step: &'a StepData, work: &[&Slice]) -> Vec<&'a Slice> {
    if work.is_empty() {
        return Vec::new();
    }
    let mut launches: Vec<&Slice> = step
        .slices
        .iter()
        .filter(|slice| slice.category == Category::Api && is_graph_launch(&slice.name))
        .collect();
    launches.sort_by_key(|launch| launch.start);
    launches
}

/// The launch of some work. A graph's kernels are often linked to none, and then belong to the last graph before them.
fn launch_of<'a>(work: &Slice, step: &'a StepData, graphs: &[&'a Slice]) -> Option<&'a Slice> {
    match work.cause {
        Some(cause) => step.slices.get(cause as usize),
        None => graphs[..graphs.partition_point(|graph| graph.start <= work.start)]
            .last()
            .copied(),
    }
}

/// When the framework asked for some work, in a capture that has no launches.
fn request_time(work: &Slice) -> Option<Time> {
    Some(work.start.saturating_sub(work.number(key::REQUEST_DELAY)?))
}

/// The instant in a gap from which the device could have run the work that was launched at `launched`.
fn ready_time(gap: &Gap, launched: Time) -> Time {
    let (start, end) = gap.span;
    if launched >= start || end - launched <= MAX_DISPATCH_TIME {
        launched.saturating_add(MAX_WAKE_UP_TIME).clamp(start, end)
    } else {
        start
    }
}
