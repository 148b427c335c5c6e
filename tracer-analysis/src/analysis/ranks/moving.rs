//! Finds delays that come and go: pauses, and computing that is spread unevenly in each step.
//!
//! Some rank is always the slowest, by chance. So such a delay counts only if the job would also be faster without just
//! the part of it that is beyond the noise.

use std::collections::BTreeSet;

use super::cause::{BALANCE_EXPERTS, BALANCE_SEQUENCES, Explanation, find_cause, time_in_activity};
use super::slow_rank::SlowRanks;
use crate::analysis::advice;
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::host_activity::HostActivity;
use crate::analysis::replay::{Durations, Replay};
use crate::analysis::statistics::{lower_quartile, scaled, share};
use crate::model::Time;
use crate::model::quantity::percent;
use crate::model::text::counted;

/// A piece may take this much longer than its like by chance.
const COMPUTING_NOISE: f64 = 0.07;
/// A rank may be idle for this much longer than its peers by chance, and for a further share of the step.
const IDLE_NOISE: f64 = 0.5;
const IDLE_NOISE_OF_STEP: f64 = 0.01;
/// The delays beyond the noise must make the other ranks wait for this share of a step.
const MIN_WAITING_SHARE: f64 = 0.015;
/// A delay in a single step counts if it takes more than this share of a step.
const MIN_STALL_SHARE: f64 = 0.25;

/// One kind of delay, and the job without it.
pub(super) struct Variation {
    kind: Kind,
    /// The durations without the delays.
    even: Durations,
    /// The durations without the delays' parts that are beyond the noise.
    within_noise: Durations,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Computing,
    Pauses,
}

/// The lanes that are late in one step.
struct Turn {
    step: usize,
    lanes: Vec<usize>,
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
        let steps = 0..replay.steps.len();
        let idle = |lane: usize, step: usize| replay.own_work(durations, lane, step).idle;
        let usual_of_group = |peers: &Vec<usize>| {
            let times = steps
                .clone()
                .flat_map(|step| peers.iter().map(move |&lane| (lane, step)));
            lower_quartile(times.map(|(lane, step)| idle(lane, step))).unwrap_or(0)
        };
        let usual_by_group: Vec<Time> = replay.peer_groups.iter().map(usual_of_group).collect();
        let usual = |lane: usize| usual_by_group[replay.group_of_lane[lane]];

        let mut even = durations.clone();
        let mut within_noise = durations.clone();
        for step in steps.clone() {
            // A pause that all ranks have, such as the start-up, makes no rank wait.
            let common = lanes
                .clone()
                .map(|lane| idle(lane, step) - usual(lane))
                .min()
                .unwrap_or(0)
                .max(0);
            for lane in lanes.clone() {
                let without_collections = idle(lane, step) - idle_in_collections(replay, lane, step);
                let target = usual(lane) + common;
                let noise = scaled(target, IDLE_NOISE) + scaled(replay.check.measured, IDLE_NOISE_OF_STEP);
                replay.set_idle(&mut even[step], lane, step, target.min(without_collections));
                replay.set_idle(
                    &mut within_noise[step],
                    lane,
                    step,
                    (target + noise).min(without_collections),
                );
                let min_pause = scaled(replay.check.measured, IDLE_NOISE_OF_STEP);
                replay.remove_host_pauses(&mut even[step], lane, step, min_pause);
                replay.remove_host_pauses(&mut within_noise[step], lane, step, min_pause);
            }
        }
        Self {
            kind: Kind::Pauses,
            even,
            within_noise,
        }
    }

    /// The durations without the delays.
    pub fn into_even(self) -> Durations {
        self.even
    }

    /// The finding for these delays, if they are costly. `base` are the durations that they were found in.
    pub fn finding(&self, replay: &Replay, base: &Durations) -> Option<Finding> {
        let delays = delays(replay, base, &self.within_noise);
        let all_delays = delays.iter().flatten().map(|&delay| delay as f64).sum::<f64>();
        if replay.share_of_step((all_delays / replay.steps.len() as f64) as Time) < MIN_WAITING_SHARE {
            return None;
        }
        let mean_delay = (all_delays / (replay.steps.len() * replay.ranks.len()) as f64) as Time;
        let waiting = replay.saving(&applied(replay, base, &self.within_noise)) - mean_delay;
        if replay.share_of_step(waiting) < MIN_WAITING_SHARE {
            return None;
        }
        let saving = replay.saving(&applied(replay, base, &self.even));
        if !replay.is_costly(saving) {
            return None;
        }

        let turns = self.turns(replay, &delays);
        let lanes: BTreeSet<usize> = turns.iter().flat_map(|turn| turn.lanes.iter().copied()).collect();
        let lanes = Vec::from_iter(lanes);
        let are_always_the_same = turns.iter().all(|turn| turn.lanes == lanes);
        let are_few = turns.len() < replay.steps.len() || replay.steps.len() == 1;
        if are_always_the_same && are_few && 2 * lanes.len() <= replay.ranks.len() {
            let steps: Vec<usize> = turns.iter().map(|turn| turn.step).collect();
            return self.slow_in_steps(replay, base, &lanes, &steps, saving);
        }
        let (cause, reason, evidence, advice) = match self.kind {
            Kind::Computing => self.explain_computing(replay, base),
            Kind::Pauses => self.explain_pauses(replay, base, &turns),
        };
        let text = format!("the slowest rank changes from step to step: {reason}");
        let evidence = format!(
            "In {} of {}, {} take turns. {evidence}",
            turns.len(),
            counted(replay.steps.len(), "step"),
            replay.rank_list(&lanes)
        );
        let finding = Finding {
            cause: Some(cause),
            ..Finding::new(FindingKind::MovingStraggler, text)
        };
        Some(
            replay
                .priced(finding, &lanes, saving)
                .with_evidence(evidence)
                .with_advice(advice),
        )
    }

    /// The late lanes of each step that has a delay to speak of. `delays` are by step and lane.
    fn turns(&self, replay: &Replay, delays: &[Vec<Time>]) -> Vec<Turn> {
        let worst_of = |delays: &Vec<Time>| delays.iter().copied().max().unwrap_or(0);
        let worst = delays.iter().map(worst_of).max().unwrap_or(0);
        // Every pause counts, but of the ranks that compute for longer only the slowest.
        let parts = if self.kind == Kind::Pauses { 5 } else { 2 };
        let mut turns = Vec::new();
        for (step, of_step) in delays
            .iter()
            .enumerate()
            .filter(|(_, delays)| 5 * worst_of(delays) > worst)
        {
            let worst_of_step = worst_of(of_step);
            let lanes = (0..replay.ranks.len()).filter(|&lane| parts * of_step[lane] > worst_of_step);
            turns.push(Turn {
                step,
                lanes: lanes.collect(),
            });
        }
        turns
    }

    /// The finding for lanes that are late in some steps, while no other lane ever is.
    fn slow_in_steps(
        &self,
        replay: &Replay,
        base: &Durations,
        lanes: &[usize],
        steps: &[usize],
        saving: Time,
    ) -> Option<Finding> {
        let delay_of = |&lane: &usize| {
            replay.mean_own_work(base, lane, steps).total()
                - replay.mean_own_work(&self.even, lane, steps).total()
        };
        let worst = lanes.iter().copied().max_by_key(delay_of)?;
        let group = &replay.peer_groups[replay.group_of_lane[worst]];
        let peers: Vec<usize> = group
            .iter()
            .copied()
            .filter(|lane| !lanes.contains(lane))
            .collect();
        let other_steps: Vec<usize> = (0..replay.steps.len())
            .filter(|step| !steps.contains(step))
            .collect();
        // A rank without peers is compared with its other steps.
        let usual = if peers.is_empty() {
            replay.profile(base, &[worst], &other_steps)
        } else {
            replay.profile(base, &peers, steps)
        };
        let delay = replay.mean_own_work(base, worst, steps).total() - usual.work.total();
        if steps.len() == 1 && replay.steps.len() > 1 && replay.share_of_step(delay) <= MIN_STALL_SHARE {
            return None;
        }

        let explanation: Explanation = find_cause(replay, worst, &peers, &usual, steps);
        let mut saving = saving;
        if self.kind == Kind::Computing && !explanation.is_shareable {
            let mut changed = replay.durations.clone();
            for &lane in lanes.iter().filter(|lane| group.contains(lane)) {
                replay.make_like(&mut changed, lane, &usual, steps);
            }
            saving = saving.max(replay.saving(&changed));
        }
        let slow = SlowRanks {
            lanes,
            worst,
            peers: &peers,
            steps,
            delay,
            saving,
            explanation,
        };
        Some(slow.into_finding(replay))
    }

    fn explain_computing(
        &self,
        replay: &Replay,
        base: &Durations,
    ) -> (Cause, &'static str, String, &'static str) {
        let mut in_experts = 0.0;
        let mut in_all = 0.0;
        let mut most_growth: f64 = 0.0;
        for (step, graph) in replay.steps.iter().enumerate() {
            for (index, piece) in graph.pieces.iter().enumerate() {
                let delay = (base[step].computing[index] - self.within_noise[step].computing[index]) as f64;
                in_all += delay;
                in_experts += if piece.is_expert { delay } else { 0.0 };
            }
            for lane in 0..replay.ranks.len() {
                let computing = |durations| replay.own_work(durations, lane, step).computing;
                most_growth = most_growth.max(share(computing(base), computing(&self.even)) - 1.0);
            }
        }
        if in_experts > 0.8 * in_all {
            let evidence = "The differences are in the experts' kernels between the all-to-alls.".into();
            return (
                Cause::UnevenWork,
                "the experts' load is uneven",
                evidence,
                BALANCE_EXPERTS,
            );
        }
        let evidence = if most_growth > COMPUTING_NOISE {
            format!(
                "In one step, a rank computes for up to {} longer than the mean of its peers.",
                percent(most_growth)
            )
        } else {
            "The same work takes different times from one micro-batch or layer to the next.".into()
        };
        (
            Cause::UnevenWork,
            "the batches are uneven",
            evidence,
            BALANCE_SEQUENCES,
        )
    }

    fn explain_pauses(
        &self,
        replay: &Replay,
        base: &Durations,
        turns: &[Turn],
    ) -> (Cause, &'static str, String, &'static str) {
        let late = || {
            turns
                .iter()
                .flat_map(|turn| turn.lanes.iter().map(|&lane| (lane, turn.step)))
        };
        let pause = |(lane, step)| {
            replay.own_work(base, lane, step).idle - replay.own_work(&self.even, lane, step).idle
        };
        let total: Time = late().map(pause).sum();
        let share_of = |activity| {
            let explained = |(lane, step): (usize, usize)| {
                let own_steps = replay.steps[step].lanes[lane].steps.clone();
                let time: Time = own_steps
                    .map(|own| time_in_activity(&replay.ranks[lane].summary, own, activity))
                    .fold(0, Time::saturating_add);
                time.min(pause((lane, step)))
            };
            share(late().map(explained).sum(), total)
        };
        let longest = replay.time(late().map(pause).max().unwrap_or(0));
        let evidence = |rest: &str| format!("A rank pauses for up to {longest} in one step{rest}.");
        if share_of(HostActivity::GarbageCollection) > 0.5 {
            let reason = "the ranks collect garbage at different times";
            (
                Cause::GarbageCollection,
                reason,
                evidence(", in Python's collector"),
                advice::GARBAGE_COLLECTION,
            )
        } else if share_of(HostActivity::DataLoading) > 0.5 {
            let advice =
                "Raise prefetch_factor and num_workers, so that a slow fetch is hidden. Check the storage.";
            (
                Cause::DataLoading,
                "the ranks wait for data in turn",
                evidence(", in its data loader"),
                advice,
            )
        } else {
            let advice = "Garbage collections look like this. --with-stack --gc-detect-threshold 1 shows what the hosts do.";
            (
                Cause::Host,
                "the hosts pause at different times",
                evidence(""),
                advice,
            )
        }
    }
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
fn delays(replay: &Replay, base: &Durations, changed: &Durations) -> Vec<Vec<Time>> {
    let delay =
        |lane, step| replay.own_work(base, lane, step).total() - replay.own_work(changed, lane, step).total();
    (0..replay.steps.len())
        .map(|step| (0..replay.ranks.len()).map(|lane| delay(lane, step)).collect())
        .collect()
}

/// The measured durations, with the change from `base` to `changed`. Other faults stay in them.
fn applied(replay: &Replay, base: &Durations, changed: &Durations) -> Durations {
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
