//! The own work of each stage of a pipeline, and how to make it even.

use std::collections::BTreeMap;

use crate::analysis::replay::{Durations, OwnWork, Replay};
use crate::analysis::statistics::{lower_median, scaled, share};
use crate::model::Time;

/// The ranks of one stage, and the own work of the typical one in a typical step.
pub(super) struct Stage {
    pub number: u32,
    pub lanes: Vec<usize>,
    pub work: OwnWork,
}

/// The captured stages, in order.
pub(super) fn stages(replay: &Replay, durations: &Durations) -> Vec<Stage> {
    let mut by_number: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
    for (lane, &number) in replay.stages.of_lane.iter().enumerate() {
        by_number.entry(number).or_default().push(lane);
    }
    let steps = replay.all_steps();
    let stage = |(number, lanes): (u32, Vec<usize>)| {
        let computing = lanes
            .iter()
            .map(|&lane| replay.mean_own_work(durations, lane, &steps).computing / lanes.len() as Time);
        let idle = lanes.iter().flat_map(|&lane| {
            steps
                .iter()
                .map(move |&step| replay.own_work(durations, lane, step).idle)
        });
        let work = OwnWork {
            computing: computing.sum(),
            idle: lower_median(idle).unwrap_or(0),
        };
        Stage { number, lanes, work }
    };
    by_number.into_iter().map(stage).collect()
}

/// Gives every stage the mean work. The host's work and the collectives of the layers move with them.
///
/// With `also_idle`, it gives every stage the mean idle time too.
pub(super) fn make_even(replay: &Replay, durations: &mut Durations, stages: &[Stage], also_idle: bool) {
    let steps = replay.all_steps();
    let mean_computing = mean_of(stages, |work| work.computing);
    let mean_idle = mean_of(stages, |work| work.idle);
    let mut by_computing: Vec<&Stage> = stages.iter().collect();
    by_computing.sort_by_key(|stage| stage.work.computing);
    let usual = replay.profile(durations, &by_computing[(stages.len() - 1) / 2].lanes, &steps);
    let graph = &replay.steps[0];
    let own_traffic = |stage: &Stage| -> Time {
        let calls = graph.lanes[stage.lanes[0]].calls.clone();
        calls
            .filter(|&call| !graph.calls[call].crosses_stages)
            .map(|call| replay.durations[0].transfer[call])
            .sum()
    };
    let kernels = |stage: &Stage| graph.lanes[stage.lanes[0]].kernel_count as Time;
    let factor_to_mean = |count_of: &dyn Fn(&Stage) -> Time, stage: &Stage| {
        share(
            stages.iter().map(count_of).sum(),
            count_of(stage) * stages.len() as Time,
        )
    };

    for stage in stages {
        let host_factor = factor_to_mean(&kernels, stage);
        // Traffic that differs in another direction or by more than the computing does not come from the layers.
        let computing_factor = share(mean_computing, stage.work.computing);
        let call_factor =
            factor_to_mean(&own_traffic, stage).clamp(computing_factor.min(1.0), computing_factor.max(1.0));
        for &lane in &stage.lanes {
            let computing = |durations: &Durations| replay.mean_own_work(durations, lane, &steps).computing;
            let target = scaled(computing(durations), computing_factor);
            // What only a heavy stage has, such as the loss, is what makes it heavy.
            if stage.work.computing > mean_computing {
                replay.compute_like(durations, lane, &usual, &steps);
            }
            replay.scale_computing(durations, lane, share(target, computing(durations)));
            if also_idle {
                add_idle_time(replay, durations, lane, mean_idle - stage.work.idle);
            }
            replay.scale_launches(durations, lane, host_factor);
            for (graph, durations) in replay.steps.iter().zip(durations.iter_mut()) {
                for call in graph.lanes[lane]
                    .calls
                    .clone()
                    .filter(|&call| !graph.calls[call].crosses_stages)
                {
                    durations.transfer[call] = scaled(durations.transfer[call], call_factor);
                }
            }
        }
    }
}

pub(super) fn mean_of(stages: &[Stage], time_of: fn(OwnWork) -> Time) -> Time {
    stages
        .iter()
        .map(|stage| time_of(stage.work) / stages.len() as Time)
        .sum()
}

pub(super) fn add_idle_time(replay: &Replay, durations: &mut Durations, lane: usize, change: Time) {
    for step in 0..replay.steps.len() {
        let idle = replay.own_work(durations, lane, step).idle;
        replay.set_idle(&mut durations[step], lane, step, idle + change);
    }
}
