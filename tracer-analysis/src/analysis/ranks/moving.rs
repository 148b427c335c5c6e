//! The findings for delays that come and go.
//!
//! Some rank is always the slowest, by chance. So such a delay counts only if the job would also be faster without just
//! the part of it that is beyond the noise.

use std::collections::BTreeSet;

use super::advice::{BALANCE_EXPERTS, BALANCE_SEQUENCES, ROAMING_LOADER};
use super::cause::{find_cause, time_in_activity};
use super::slow_rank::SlowRanks;
use super::variation::{COMPUTING_NOISE, Kind, Variation, applied, delays};
use crate::analysis::advice;
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::host_activity::HostActivity;
use crate::analysis::replay::{Durations, Replay};
use crate::analysis::statistics::share;
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::percent;
use crate::model::text::counted;

/// The delays beyond the noise must make the other ranks wait for this share of a step.
const MIN_WAITING_SHARE: f64 = 0.015;
/// A delay in a single step counts if it takes more than this share of a step.
const MIN_STALL_SHARE: f64 = 0.25;

/// The lanes that are late in one step.
struct Turn {
    step: usize,
    lanes: Vec<usize>,
}

/// Why the ranks take turns.
struct TurnCause {
    cause: Cause,
    reason: &'static str,
    evidence: String,
    advice: &'static str,
}

impl Variation {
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
        let turn_count: usize = turns.iter().map(|turn| turn.lanes.len()).sum();
        let are_always_the_same = 3 * turn_count > 2 * turns.len() * lanes.len();
        if are_always_the_same && 2 * lanes.len() <= replay.ranks.len() {
            let steps: Vec<usize> = turns.iter().map(|turn| turn.step).collect();
            return self.slow_in_steps(replay, base, &lanes, &steps, saving);
        }
        let TurnCause {
            cause,
            reason,
            evidence,
            advice,
        } = match self.kind {
            Kind::Computing => self.explain_computing(replay, base),
            Kind::Pauses => self.explain_pauses(replay, base, &turns),
        };
        let text = tr!("the slowest rank changes from step to step: {reason}", reason);
        let evidence = tr!(
            "In {count} of {steps}, {rank_list} take turns. {evidence}",
            count = turns.len(),
            steps = counted(replay.steps.len(), "step"),
            rank_list = replay.rank_list(&lanes),
            evidence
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

        let explanation = find_cause(replay, worst, &peers, &usual, steps);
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

    fn explain_computing(&self, replay: &Replay, base: &Durations) -> TurnCause {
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
            return TurnCause {
                cause: Cause::UnevenWork,
                reason: phrase("the experts' load is uneven"),
                evidence: phrase("The differences are in the experts' kernels between the all-to-alls.")
                    .into(),
                advice: phrase(BALANCE_EXPERTS),
            };
        }
        let evidence = if most_growth > COMPUTING_NOISE {
            tr!(
                "In one step, a rank computes for up to {percent} longer than the mean of its peers.",
                percent = percent(most_growth)
            )
        } else {
            phrase("The same work takes different times from one micro-batch or layer to the next.").into()
        };
        TurnCause {
            cause: Cause::UnevenWork,
            reason: phrase("the batches are uneven"),
            evidence,
            advice: phrase(BALANCE_SEQUENCES),
        }
    }

    fn explain_pauses(&self, replay: &Replay, base: &Durations, turns: &[Turn]) -> TurnCause {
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
        let evidence = |rest: &str| {
            tr!(
                "A rank pauses for up to {longest} in one step{rest}.",
                longest,
                rest
            )
        };
        if share_of(HostActivity::GarbageCollection) > 0.5 {
            TurnCause {
                cause: Cause::GarbageCollection,
                reason: phrase("the ranks collect garbage at different times"),
                evidence: evidence(phrase(", in Python's collector")),
                advice: phrase(advice::GARBAGE_COLLECTION),
            }
        } else if share_of(HostActivity::DataLoading) > 0.5 {
            TurnCause {
                cause: Cause::DataLoading,
                reason: phrase("the ranks wait for data in turn"),
                evidence: evidence(phrase(", in its data loader")),
                advice: phrase(ROAMING_LOADER),
            }
        } else {
            TurnCause {
                cause: Cause::Host,
                reason: phrase("the hosts pause at different times"),
                evidence: evidence(""),
                advice: advice::host_pause(replay.workload()),
            }
        }
    }
}
