//! Measures delays that come and go: pauses, and computing that is spread unevenly in each step.

use crate::analysis::host_activity::HostActivity;
use crate::analysis::replay::{Durations, Replay};
use crate::analysis::statistics::{lower_median, lower_quartile, scaled};
use crate::model::Time;

/// A piece may take this much longer than its like by chance.
pub(super) const COMPUTING_NOISE: f64 = 0.07;
/// A rank may be idle for this much longer than its peers by chance, and for a further share of the step.
const IDLE_NOISE: f64 = 0.5;
const IDLE_NOISE_OF_STEP: f64 = 0.01;

/// One kind of delay, and the job without it.
pub(super) struct Variation {
    pub kind: Kind,
    /// The durations without the delays.
    pub even: Durations,
    /// The durations without the delays' parts that are beyond the noise.
    pub within_noise: Durations,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Computing,
    Pauses,
}

impl Variation {
    pub fn of_computing(replay: &Replay, durations: &Durations) -> Self {
        let even = replay.with_even_computing(durations);
        let mut within_noise = durations.clone();
        for (step, even) in within_noise.iter_mut().zip(&even) {
            for (time, &even) in step.computing.iter_mut().zip(&even.computing) {
                *time = scaled(even, 1.0 + COMPUTING_NOISE).min(*time);
            }
        }
        Self {
            kind: Kind::Computing,
            even,
            within_noise,
        }
    }

    pub fn of_pauses(replay: &Replay, durations: &Durations) -> Self {
        let lanes = 0..replay.ranks.len();
        let idle = |lane: usize, step: usize| replay.own_work(durations, lane, step).idle;
        let host_time = |lane: usize, step: usize| {
            let pieces = replay.steps[step].lanes[lane].pieces.clone();
            durations[step].host[pieces].iter().sum::<Time>()
        };
        let period = |lane: usize, step: usize| {
            let own_steps = &replay.ranks[lane].summary.steps[replay.steps[step].lanes[lane].steps.clone()];
            own_steps.iter().map(|own| own.period()).sum::<Time>()
        };
        let usual_period = usual_of_peers(replay, period, lower_median);
        let usual_idle = usual_of_peers(replay, idle, lower_quartile);
        let usual_host_time = usual_of_peers(replay, host_time, lower_median);
        let min_pause = scaled(replay.check.measured, IDLE_NOISE_OF_STEP);

        let mut even = durations.clone();
        let mut within_noise = durations.clone();
        for (step, graph) in replay.steps.iter().enumerate() {
            // A pause that all ranks have, such as the start-up, makes no rank wait.
            let extra_idle = lanes.clone().map(|lane| idle(lane, step) - usual_idle[lane]);
            let common = extra_idle.min().unwrap_or(0).max(0);
            for lane in lanes.clone() {
                let target = usual_idle[lane] + common;
                let mut limit = target + scaled(target, IDLE_NOISE) + min_pause;
                // In a host-bound job, a host that does no more than its peers is idle for longer if it waits less.
                // That explains no more idle time than a usual step has.
                if graph.lanes[lane].launch_pace > 0 {
                    let extra_host_time = host_time(lane, step) - usual_host_time[lane];
                    let without_waiting = usual_period[lane] + common;
                    limit = limit.max((idle(lane, step) - 2 * extra_host_time).min(without_waiting));
                }
                let without_collections = idle(lane, step) - idle_in_collections(replay, lane, step);
                for (changed, idle) in [(&mut even, target), (&mut within_noise, limit)] {
                    replay.set_idle(&mut changed[step], lane, step, idle.min(without_collections));
                    replay.remove_host_pauses(&mut changed[step], lane, step, min_pause);
                }
            }
        }
        Self {
            kind: Kind::Pauses,
            even,
            within_noise,
        }
    }
}

/// For each lane, a `statistic` of a time over all steps of all its peers.
fn usual_of_peers(
    replay: &Replay,
    time_of: impl Fn(usize, usize) -> Time,
    statistic: fn(Vec<Time>) -> Option<Time>,
) -> Vec<Time> {
    let of_group = |peers: &Vec<usize>| {
        let all = (0..replay.steps.len()).flat_map(|step| peers.iter().map(move |&lane| (lane, step)));
        statistic(all.map(|(lane, step)| time_of(lane, step)).collect()).unwrap_or(0)
    };
    let by_group: Vec<Time> = replay.peer_groups.iter().map(of_group).collect();
    replay
        .group_of_lane
        .iter()
        .map(|&group| by_group[group])
        .collect()
}

/// The time for which a lane's device was idle during garbage collections.
fn idle_in_collections(replay: &Replay, lane: usize, step: usize) -> Time {
    let own_steps =
        &replay.ranks[lane].summary.idleness.by_step[replay.steps[step].lanes[lane].steps.clone()];
    own_steps
        .iter()
        .map(|step| step.activity(HostActivity::GarbageCollection).idle)
        .sum()
}

/// By step and lane, how much more own work there is in `base` than in `changed`.
pub(super) fn delays(replay: &Replay, base: &Durations, changed: &Durations) -> Vec<Vec<Time>> {
    let delay =
        |lane, step| replay.own_work(base, lane, step).total() - replay.own_work(changed, lane, step).total();
    (0..replay.steps.len())
        .map(|step| (0..replay.ranks.len()).map(|lane| delay(lane, step)).collect())
        .collect()
}

/// The measured durations, with the change from `base` to `changed`. Other faults stay in them.
pub(super) fn applied(replay: &Replay, base: &Durations, changed: &Durations) -> Durations {
    let apply = |times: &mut [Time], base: &[Time], changed: &[Time]| {
        for (time, (before, after)) in times.iter_mut().zip(base.iter().zip(changed)) {
            *time = (*time + after - before).max(0);
        }
    };
    let mut durations = replay.durations.clone();
    for (step, (base, changed)) in durations.iter_mut().zip(base.iter().zip(changed)) {
        apply(&mut step.computing, &base.computing, &changed.computing);
        apply(&mut step.transfer, &base.transfer, &changed.transfer);
        apply(&mut step.idle, &base.idle, &changed.idle);
        apply(&mut step.host, &base.host, &changed.host);
    }
    durations
}
