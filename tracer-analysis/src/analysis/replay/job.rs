//! All replayed steps of a job, and what a change to their durations saves.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::check::Check;
use super::graph::{Call, Durations, Lane, StepDurations, StepGraph};
use super::kernel_types::KernelTypes;
use super::lanes::Composition;
use super::simulation::{Activity, replay_step};
use super::stages::Stages;
use crate::analysis::membership::Membership;
use crate::analysis::statistics::CountAndTime;
use crate::analysis::summary::RankSummary;
use crate::model::{Span, Time};

/// A job whose steps can be replayed. Its ranks are called lanes, and are numbered from 0.
pub(in crate::analysis) struct Replay<'a> {
    pub ranks: Vec<&'a RankSummary>,
    /// Each lane's index among all of the capture's ranks.
    pub rank_indices: Vec<usize>,
    pub membership: Membership<'a>,
    pub steps: Vec<StepGraph>,
    /// The measured durations, without the waits for ranks that were not captured.
    pub durations: Durations,
    pub stages: Stages,
    /// The lanes of each group that does the same work, and each lane's group.
    pub peer_groups: Vec<Vec<usize>>,
    pub group_of_lane: Vec<usize>,
    pub types: KernelTypes,
    /// For each lane, the totals of the kernels that only compute, by type.
    pub kernel_totals: Vec<HashMap<u32, CountAndTime>>,
    /// How much of the mean step the captured ranks' own work does not explain. They wait for other ranks then.
    pub wait_for_absent_ranks: Time,
    /// For each class of piece, its kernels.
    pub(super) compositions: Vec<Composition>,
    pub check: Check,
    /// By peer group and class, the host's median work for a piece.
    pub(super) usual_host_times: HashMap<(usize, u32), Time>,
    /// The sets of lanes that wait for each other, directly or through others.
    pub(super) components: Vec<Vec<usize>>,
    /// The step of each component with `durations`.
    pub(super) baseline: Vec<Time>,
}

impl Replay<'_> {
    /// The number of a lane's rank.
    pub fn rank_number(&self, lane: usize) -> u32 {
        self.ranks[lane].rank.rank
    }

    /// The main type of attention in the kernels before a lane's first send, and how often it is there.
    pub fn attention_in_first_pass(&self, lane: usize) -> Option<(u32, usize)> {
        let graph = &self.steps[0];
        let step = &self.ranks[lane].summary.timeline.steps[graph.lanes[lane].steps.start];
        let transfers = graph.calls[graph.lanes[lane].calls.clone()]
            .iter()
            .filter(|call| call.crosses_stages && !call.what.kind.involves_all());
        let mut kernels = step
            .kernels()
            .map(|kernel| self.types.job_index(lane, kernel.type_index))
            .filter(|type_index| self.kernel_totals[lane].contains_key(type_index));
        let mut counted = 0;
        for transfer in transfers.filter(|_| graph.number.is_some()) {
            let mut counts: BTreeMap<u32, usize> = BTreeMap::new();
            let in_pass = kernels
                .by_ref()
                .take((transfer.kernels_before as usize).saturating_sub(counted));
            for type_index in in_pass.filter(|&type_index| self.types.get(type_index).is_attention) {
                *counts.entry(type_index).or_default() += 1;
            }
            counted = transfer.kernels_before as usize;
            if !counts.is_empty() {
                return counts
                    .into_iter()
                    .max_by_key(|&(type_index, _)| self.kernel_totals[lane][&type_index].time);
            }
        }
        None
    }

    /// How much shorter the mean step is with these durations.
    pub fn saving(&self, changed: &Durations) -> Time {
        let savings = self.baseline.iter().zip(self.step_times(changed));
        let replayed = savings.map(|(before, after)| before - after).max().unwrap_or(0);
        if !self.lacks_stages() {
            return replayed;
        }
        // The waits for the missing stages cannot be replayed. But a pipeline is as fast as its busiest rank.
        replayed.max(self.busiest_time(&self.durations) - self.busiest_time(changed))
    }

    /// Whether some ranks send to or receive from stages that were not captured.
    fn lacks_stages(&self) -> bool {
        self.membership.larger_world_size.is_some() && self.steps[0].calls.iter().any(Call::is_lone_transfer)
    }

    /// The own work of the busiest lane, in the mean step.
    fn busiest_time(&self, durations: &Durations) -> Time {
        let busiest = |(graph, durations): (&StepGraph, &StepDurations)| {
            let busy_time = |lane: &Lane| {
                let total = |times: &[Time]| times[lane.pieces.clone()].iter().sum::<Time>();
                let fused = lane
                    .calls
                    .clone()
                    .filter(|&call| graph.calls[call].what.computes)
                    .map(|call| durations.transfer[call]);
                total(&durations.host)
                    .max(total(&durations.computing) + total(&durations.idle) + fused.sum::<Time>())
            };
            graph.lanes.iter().map(busy_time).max().unwrap_or(0) / self.steps.len() as Time
        };
        self.steps.iter().zip(durations).map(busiest).sum()
    }

    /// Replays all steps one after another, and tells `observe` the step, the lane, and what it did when.
    ///
    /// The last step is also replayed first, so that the ranks start as far apart as they would in a long run.
    /// Returns how long each lane took.
    pub fn run(
        &self,
        durations: &Durations,
        mut observe: impl FnMut(usize, usize, Activity, Span),
    ) -> Vec<Time> {
        let mut times = vec![0; self.ranks.len()];
        let last = self.steps.len() - 1;
        replay_step(&self.steps[last], &durations[last], &mut times, |_, _, _| {});
        let starts = times.clone();
        for (step, (graph, durations)) in self.steps.iter().zip(durations).enumerate() {
            replay_step(graph, durations, &mut times, |lane, activity, span| {
                observe(step, lane, activity, span)
            });
        }
        times.iter().zip(starts).map(|(end, start)| end - start).collect()
    }

    /// The mean step of each component.
    pub(super) fn step_times(&self, durations: &Durations) -> Vec<Time> {
        let totals = self.run(durations, |_, _, _, _| {});
        let mean = |lanes: &Vec<usize>| {
            let sum: f64 = lanes.iter().map(|&lane| totals[lane] as f64).sum();
            (sum / (lanes.len() * self.steps.len()) as f64).round() as Time
        };
        self.components.iter().map(mean).collect()
    }
}
