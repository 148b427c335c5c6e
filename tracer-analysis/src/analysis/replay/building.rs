//! Builds the replay of a job from its ranks' summaries.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::check::Check;
use super::clocks::LinkedLanes;
use super::graph::{Durations, StepDurations, StepGraph};
use super::job::Replay;
use super::kernel_types::KernelTypes;
use super::kernel_waits::waiting_kernels;
use super::lanes::{Composition, LaneContext, build_lane};
use super::loading::Source;
use super::meetings::{MatchedStep, match_step};
use super::positions::{EarliestIssues, number_positions};
use super::rounds::{Round, Rounds};
use super::stages::Stages;
use super::transfer_times::{remove_waits_beyond_size, remove_waits_that_peers_lack, transfer_times};
use crate::analysis::matching::Matching;
use crate::analysis::membership::Membership;
use crate::analysis::statistics::{CountAndTime, lower_median};
use crate::analysis::summary::RankSummary;
use crate::model::Time;

impl<'a> Replay<'a> {
    /// Returns `None` unless at least two ranks have a step with device data in common, and their kernels can be read.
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
        replay.check = Check::run(&mut replay.steps, &mut replay.durations, &replay.membership)?;
        if replay.membership.larger_world_size.is_some() {
            replay.remove_waits_for_absent_ranks();
        }
        replay.usual_host_times = replay.median_host_times();
        replay.baseline = replay.step_times(&replay.durations);
        let has_lost_kernels = |rank: &&RankSummary| rank.summary.timeline.has_lost_kernels();
        (!replay.ranks.iter().any(has_lost_kernels)).then_some(replay)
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
