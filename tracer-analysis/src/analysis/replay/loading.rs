//! Reads one round from the ranks' summaries.

use std::sync::Arc;

use foldhash::HashMap;

use super::graph::{Call, Lane, StepGraph};
use super::kernel_types::KernelTypes;
use super::rounds::{Round, Window};
use crate::analysis::summary::{CollectiveCall, Kernel, RankSummary};
use crate::model::{MICROSECOND, SECOND, Time};

/// Time stamps are rounded, so work may seem to overlap the work that waited for it. This is the most that is allowed.
const MAX_ROUNDING: Time = 500 * MICROSECOND;
/// The overlap must also be less than this fraction of the kernel.
const KERNEL_PARTS_PER_ROUNDING: Time = 50;

/// Larger differences between clocks are cut to this, so that sums of times cannot overflow.
const MAX_CLOCK_OFFSET: Time = 3600 * SECOND;

/// The summaries of the replayed ranks, and how to read their kernels.
pub(super) struct Source<'a> {
    pub ranks: &'a [&'a RankSummary],
    pub rank_indices: &'a [usize],
    /// For each rank and record, the index of its collective.
    pub collective_indices: &'a [Vec<u32>],
    pub types: &'a KernelTypes,
    /// For each lane, its types of kernel that do not just compute.
    pub waiting_kernels: Vec<HashMap<u32, WaitingKernel>>,
}

/// How a kernel that waits for other ranks is replayed.
#[derive(Clone)]
pub(super) enum WaitingKernel {
    /// The capture also has it as a collective, so the kernel is left out.
    Duplicate,
    /// It is a call. The communicator's name is made up, and is shared by the ranks that wait for each other.
    Call(Arc<CollectiveCall>),
}

/// A round whose calls are not yet matched.
pub(super) struct LoadedStep {
    pub graph: StepGraph,
    /// For each call, the index of its collective. A kernel has none.
    pub collectives: Vec<Option<u32>>,
}

/// How far a kernel may overlap its neighbour, and still count as before or after it.
pub(super) fn rounding(kernel: &Kernel) -> Time {
    ((kernel.end - kernel.start) / KERNEL_PARTS_PER_ROUNDING).min(MAX_ROUNDING)
}

impl Source<'_> {
    pub fn all_kernels(&self, lane: usize, window: &Window) -> Vec<Kernel> {
        window.kernels(&self.ranks[lane].summary, lane, self.types)
    }

    pub fn computing_kernels(&self, lane: usize, window: &Window) -> Vec<Kernel> {
        let mut kernels = self.all_kernels(lane, window);
        kernels.retain(|kernel| !self.waiting_kernels[lane].contains_key(&kernel.type_index));
        kernels
    }

    pub fn load(&self, round: &Round) -> LoadedStep {
        let mut graph = StepGraph {
            number: round.number,
            ..StepGraph::default()
        };
        let mut collectives = Vec::new();
        for (lane, window) in round.windows.iter().enumerate() {
            let mut calls = self.collective_calls(lane, window);
            let mut kernels = self.all_kernels(lane, window);
            let mut computing_counts = vec![0];
            kernels.retain(|kernel| {
                let waiting = self.waiting_kernels[lane].get(&kernel.type_index);
                if let Some(WaitingKernel::Call(what)) = waiting {
                    calls.push((Call::new(what.clone(), lane, kernel.start, kernel.end), None));
                }
                computing_counts
                    .push(computing_counts[computing_counts.len() - 1] + u32::from(waiting.is_none()));
                waiting.is_none()
            });
            calls.sort_by_key(|(call, _)| (call.start, call.end));

            let first_call = graph.calls.len();
            for (mut call, collective) in calls {
                call.kernels_before = kernels_before(&kernels, call.start) as u32;
                let launched = computing_counts
                    .get(call.kernels_launched as usize)
                    .filter(|_| round.number.is_some());
                call.kernels_launched =
                    launched.map_or(call.kernels_before, |&count| count.min(call.kernels_before));
                graph.calls.push(call);
                collectives.push(collective);
            }
            let times = &self.ranks[lane].summary.timeline.steps[window.steps.start];
            graph.lanes.push(Lane {
                // Until the clocks are linked, the hosts' own are the best guess.
                start: window
                    .start
                    .saturating_sub(round.windows[0].start)
                    .clamp(-MAX_CLOCK_OFFSET, MAX_CLOCK_OFFSET),
                own_start: window.start,
                host_lead: times.host_lead.min(MAX_CLOCK_OFFSET),
                launch_pace: times.launch_pace,
                length: window.end - window.start,
                steps: window.steps.clone(),
                calls: first_call..graph.calls.len(),
                kernel_count: kernels.len(),
                ..Lane::default()
            });
        }
        graph.calls.shrink_to_fit();
        LoadedStep { graph, collectives }
    }

    fn collective_calls(&self, lane: usize, window: &Window) -> Vec<(Call, Option<u32>)> {
        let records = &self.ranks[lane].summary.collective_records;
        let collectives = &self.collective_indices[self.rank_indices[lane]];
        let mut calls = Vec::new();
        for index in records.indices_in(window.steps.clone()) {
            let record = &records.records[index];
            if window.contains(record.start, record.end()) {
                let start = record.start - window.start;
                let mut call = Call::new(record.call.clone(), lane, start, start + record.duration);
                call.transit = record.transit.unwrap_or(0).clamp(0, record.duration);
                call.kernels_launched = record.launched_kernels.unwrap_or(u32::MAX);
                calls.push((call, Some(collectives[index])));
            }
        }
        calls
    }
}

/// How many kernels are before a call that starts at `time`. A kernel that is still running is not.
fn kernels_before(kernels: &[Kernel], time: Time) -> usize {
    let started = kernels.partition_point(|kernel| kernel.start < time);
    let is_running = kernels[..started]
        .last()
        .is_some_and(|kernel| kernel.end - rounding(kernel) > time);
    started - usize::from(is_running)
}
