//! All replayed steps of a job.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::clocks::LinkedLanes;
use super::graph::{Call, Durations, Lane, StepDurations, StepGraph};
use super::kernel_types::KernelTypes;
use super::kernel_waits::waiting_kernels;
use super::lanes::{Composition, LaneContext, build_lane};
use super::loading::Source;
use super::meetings::{MatchedStep, match_step};
use super::positions::{EarliestIssues, number_positions};
use super::rounds::{Round, Rounds};
use super::simulation::{Activity, replay_step};
use super::stages::Stages;
use super::transfer_times::{
    remove_waits_beyond_size, remove_waits_that_peers_lack, transfer_times, unmatched_time,
};
use crate::analysis::matching::Matching;
use crate::analysis::membership::Membership;
use crate::analysis::statistics::{CountAndTime, lower_median, share};
use crate::analysis::summary::RankSummary;
use crate::model::{Span, Time};

/// The replay is trusted if its step is within this share of the measured one.
const MAX_ERROR: f64 = 0.02;
/// It is not trusted if the ranks spend more than this share of the step in calls that should have matched.
const MAX_UNMATCHED_SHARE: f64 = 0.1;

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
    components: Vec<Vec<usize>>,
    /// The step of each component with `durations`.
    baseline: Vec<Time>,
}

/// How well the replay of the unchanged job agrees with the capture. The times are for the mean step and rank.
#[derive(Clone, Copy, Default)]
pub(in crate::analysis) struct Check {
    pub measured: Time,
    pub replayed: Time,
    /// The time in calls whose other members were captured, and still could not be found, or did not end with them.
    pub unmatched: Time,
    /// The number of steps that were left out because their calls wait for each other in a circle.
    pub circular_steps: usize,
}

impl Check {
    pub fn is_close(&self) -> bool {
        share((self.replayed - self.measured).abs(), self.measured) <= MAX_ERROR
    }

    /// Whether what the replay says about a changed job can be believed.
    pub fn is_trusted(&self) -> bool {
        self.is_close() && share(self.unmatched, self.measured) <= MAX_UNMATCHED_SHARE
    }
}

impl<'a> Replay<'a> {
    /// Returns `None` unless at least two ranks have a step with device data in common.
    pub fn of(all_ranks: &'a [RankSummary], matching: &Matching) -> Option<Self> {
        let Rounds { rank_indices, rounds } = Rounds::of(all_ranks, matching);
        if rank_indices.len() < 2 {
            return None;
        }
        let ranks: Vec<&RankSummary> = rank_indices.iter().map(|&index| &all_ranks[index]).collect();
        let membership = Membership::of(&ranks, all_ranks.len());
        let types = KernelTypes::of(&ranks);
        let mut source = Source {
            ranks: &ranks,
            rank_indices: &rank_indices,
            collective_indices: &matching.collective_indices,
            types: &types,
            waiting_kernels: vec![HashMap::default(); ranks.len()],
        };
        let matched = match_steps(&mut source, &rounds, &membership);

        let mut linked = LinkedLanes::new(ranks.len());
        let mut stage_links = Vec::new();
        let mut steps = Vec::new();
        for step in matched {
            for lanes in step.linked.into_sets() {
                for &lane in &lanes {
                    linked.link(lanes[0], lane);
                }
            }
            stage_links.extend(step.stage_links);
            steps.push(step.graph);
        }
        let stages = Stages::of(&ranks, &membership, &steps[0], &stage_links);
        let peer_groups = peer_groups(&steps[0], &stages, &linked, &membership);
        let mut group_of_lane = vec![0; ranks.len()];
        for (group, lanes) in peer_groups.iter().enumerate() {
            for &lane in lanes {
                group_of_lane[lane] = group;
            }
        }
        number_positions(&mut steps, &group_of_lane);
        let mut kernel_totals = vec![HashMap::default(); ranks.len()];
        let (durations, compositions) = build_lanes(&source, &rounds, &mut steps, &mut kernel_totals);

        let mut replay = Self {
            ranks,
            rank_indices,
            membership,
            steps,
            durations,
            stages,
            peer_groups,
            group_of_lane,
            types,
            kernel_totals,
            wait_for_absent_ranks: 0,
            compositions,
            check: Check::default(),
            usual_host_times: HashMap::default(),
            components: linked.into_sets(),
            baseline: Vec::new(),
        };
        replay.mark_calls_between_stages();
        replay.run_check()?;
        if replay.membership.larger_world_size.is_some() {
            replay.remove_waits_for_absent_ranks();
        }
        replay.usual_host_times = replay.median_host_times();
        replay.baseline = replay.step_times(&replay.durations);
        Some(replay)
    }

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
    fn step_times(&self, durations: &Durations) -> Vec<Time> {
        let totals = self.run(durations, |_, _, _, _| {});
        let mean = |lanes: &Vec<usize>| {
            let sum: f64 = lanes.iter().map(|&lane| totals[lane] as f64).sum();
            (sum / (lanes.len() * self.steps.len()) as f64).round() as Time
        };
        self.components.iter().map(mean).collect()
    }

    fn remove_waits_for_absent_ranks(&mut self) {
        let unexplained = |replay: &Self| {
            replay.check.replayed
                - replay
                    .step_times(&replay.durations)
                    .into_iter()
                    .max()
                    .unwrap_or(0)
        };
        remove_waits_that_peers_lack(&self.steps, &mut self.durations, &self.membership);
        // The stages of a pipeline always wait for each other, and that may be in any collective.
        let has_transfers = self.steps[0]
            .calls
            .iter()
            .any(|call| !call.what.kind.involves_all());
        if has_transfers {
            self.wait_for_absent_ranks = unexplained(self);
        }
        remove_waits_beyond_size(&self.steps, &mut self.durations, &self.membership);
        if !has_transfers {
            self.wait_for_absent_ranks = unexplained(self);
        }
    }

    fn median_host_times(&self) -> HashMap<(usize, u32), Time> {
        let mut times: HashMap<(usize, u32), Vec<Time>> = HashMap::default();
        for (graph, durations) in self.steps.iter().zip(&self.durations) {
            for (lane, &group) in graph.lanes.iter().zip(&self.group_of_lane) {
                for piece in lane.pieces.clone() {
                    times
                        .entry((group, graph.pieces[piece].class))
                        .or_default()
                        .push(durations.host[piece]);
                }
            }
        }
        times
            .into_iter()
            .map(|(key, times)| (key, lower_median(times).unwrap_or(0)))
            .collect()
    }

    fn mark_calls_between_stages(&mut self) {
        let stage_of = &self.stages.of_lane;
        let has_stages = self.stages.captured().len() > 1;
        for StepGraph { calls, meetings, .. } in self.steps.iter_mut().filter(|_| has_stages) {
            for call in calls.iter_mut() {
                call.crosses_stages = call.is_lone_transfer();
            }
            for meeting in meetings.iter() {
                let stage = |id: u32| stage_of[calls[id as usize].lane()];
                if meeting
                    .calls
                    .iter()
                    .any(|&id| stage(id) != stage(meeting.calls[0]))
                {
                    for &id in &meeting.calls {
                        calls[id as usize].crosses_stages = true;
                    }
                }
            }
        }
    }

    /// Replays each step from its measured start, and removes the circular ones. Returns `None` if none remains.
    fn run_check(&mut self) -> Option<()> {
        let mut sums = [0.0; 3];
        let mut is_kept = Vec::new();
        for (graph, durations) in self.steps.iter().zip(&self.durations) {
            let mut times: Vec<Time> = graph.lanes.iter().map(|lane| lane.start).collect();
            let has_ended = replay_step(graph, durations, &mut times, |_, _, _| {});
            is_kept.push(has_ended);
            if has_ended {
                for (lane, end) in graph.lanes.iter().zip(times) {
                    sums[0] += lane.length as f64;
                    sums[1] += (end - lane.start) as f64;
                }
                sums[2] += unmatched_time(graph, &durations.transfer, &self.membership);
            }
        }
        let mut kept = is_kept.iter();
        self.steps.retain(|_| kept.next() == Some(&true));
        let mut kept = is_kept.iter();
        self.durations.retain(|_| kept.next() == Some(&true));

        let [measured, replayed, unmatched] =
            sums.map(|sum| (sum / (self.steps.len() * self.ranks.len()) as f64).round() as Time);
        self.check = Check {
            measured,
            replayed,
            unmatched,
            circular_steps: is_kept.len() - self.steps.len(),
        };
        (measured > 0).then_some(())
    }
}

/// Finds the meetings of all rounds. The kernels that wait are found with the clock that the collectives give.
fn match_steps(source: &mut Source, rounds: &[Round], membership: &Membership) -> Vec<MatchedStep> {
    let match_all = |source: &Source| -> Vec<MatchedStep> {
        let loaded = rounds.iter().map(|round| source.load(round));
        loaded
            .map(|step| match_step(step, source.ranks, membership))
            .collect()
    };
    let steps = match_all(source);
    source.waiting_kernels = waiting_kernels(source, rounds, &steps);
    if source.waiting_kernels.iter().all(HashMap::is_empty) {
        return steps;
    }
    drop(steps);
    match_all(source)
}

/// The lanes of one stage are peers if they are of one job, which they show by waiting for each other.
fn peer_groups(
    graph: &StepGraph,
    stages: &Stages,
    linked: &LinkedLanes,
    membership: &Membership,
) -> Vec<Vec<usize>> {
    let mut groups: BTreeMap<(u32, Option<usize>), Vec<usize>> = BTreeMap::new();
    for (lane, &stage) in stages.of_lane.iter().enumerate() {
        let may_meet_through_absent_ranks =
            membership.larger_world_size.is_some() && !graph.lanes[lane].calls.is_empty();
        let job = (!may_meet_through_absent_ranks).then(|| linked.set_of(lane));
        groups.entry((stage, job)).or_default().push(lane);
    }
    groups.into_values().collect()
}

/// Builds the lanes of all steps, and adds their kernels to `kernel_totals`. Returns the measured durations.
fn build_lanes(
    source: &Source,
    rounds: &[Round],
    steps: &mut [StepGraph],
    kernel_totals: &mut [HashMap<u32, CountAndTime>],
) -> (Durations, Vec<Composition>) {
    let earliest = EarliestIssues::of(steps);
    let mut context = LaneContext {
        types: source.types,
        earliest: &earliest,
        classes: HashMap::default(),
        compositions: Vec::new(),
    };
    let mut all_durations = Vec::new();
    for (graph, round) in steps.iter_mut().zip(rounds) {
        let mut durations = StepDurations {
            transfer: transfer_times(graph),
            ..StepDurations::default()
        };
        for (lane, window) in round.windows.iter().enumerate() {
            let kernels = source.computing_kernels(lane, window);
            build_lane(graph, &mut durations, &mut context, lane, &kernels);
            for kernel in kernels {
                kernel_totals[lane]
                    .entry(kernel.type_index)
                    .or_default()
                    .add_one(kernel.end - kernel.start);
            }
        }
        all_durations.push(durations);
    }
    (all_durations, context.compositions)
}
