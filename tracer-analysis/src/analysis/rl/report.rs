//! Where the time of an RL step goes.

use std::collections::BTreeMap;

use serde::Serialize;

use super::generation::{Generation, Generator, PeriodGeneration, mean};
use super::periods::{JobPhases, Period, PhaseTime};
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::share;
use crate::analysis::summary::RankSummary;
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::percent;
use crate::model::rl::RlPhase;

/// The phases in the order in which a step runs them.
const STEP_ORDER: [RlPhase; 12] = [
    RlPhase::WeightTransfer,
    RlPhase::Generation,
    RlPhase::Reward,
    RlPhase::LogProbabilities,
    RlPhase::Reference,
    RlPhase::Values,
    RlPhase::Advantages,
    RlPhase::CriticUpdate,
    RlPhase::Update,
    RlPhase::Checkpoint,
    RlPhase::Evaluation,
    RlPhase::Controller,
];

/// The phases of a job of reinforcement learning, in its mean step and in each step.
#[derive(Clone, Debug, Serialize)]
pub struct ReinforcementLearning {
    /// The length of the mean step. If no step was recorded whole, the capture takes the place of that step.
    #[serde(rename = "step_us", serialize_with = "microseconds")]
    pub step_time: Time,
    /// The phases of the mean step.
    pub phases: Vec<PhaseShare>,
    /// The generation of the mean step, if several ranks generate.
    pub generation: Option<Generation>,
    /// The steps, in order.
    pub steps: Vec<RlStep>,
}

/// The time of one phase. The times of all phases add up to the step.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct PhaseShare {
    /// `None` stands for the time in which no phase was seen.
    pub phase: Option<RlPhase>,
    /// Its time, apart from `overlapped`.
    #[serde(rename = "time_us", serialize_with = "microseconds")]
    pub time: Time,
    /// That time as a share of the step.
    pub share: f64,
    /// The time in which it ran beside another phase, and which counts for that one.
    #[serde(rename = "overlapped_us", serialize_with = "microseconds")]
    pub overlapped: Time,
}

/// One RL step of the whole job.
#[derive(Clone, Debug, Serialize)]
pub struct RlStep {
    /// Its number, or `None` for a capture that has no whole step.
    pub step: Option<u64>,
    /// Its length.
    #[serde(rename = "duration_us", serialize_with = "microseconds")]
    pub duration: Time,
    /// Its phases.
    pub phases: Vec<PhaseShare>,
    /// The mean time for which a rank that generates stood idle while another still generated.
    #[serde(rename = "generation_idle_us", serialize_with = "microseconds")]
    pub generation_idle: Option<Time>,
    /// The ranks that generated longest.
    pub longest_generation_ranks: Vec<u32>,
}

impl ReinforcementLearning {
    /// Returns `None` unless a rank has RL steps.
    pub(in crate::analysis) fn of(ranks: &[RankSummary]) -> Option<Self> {
        let periods = Period::all(ranks);
        if periods.is_empty() {
            return None;
        }
        let job = JobPhases::of(ranks);
        let generators = Generator::all(ranks, &periods, &job.evaluation());
        let times: Vec<_> = periods.iter().map(|period| job.times_in(*period)).collect();
        let generations: Vec<_> = periods
            .iter()
            .map(|period| PeriodGeneration::of(&generators, *period))
            .collect();

        let step_at = |index: usize| RlStep {
            step: periods[index].step,
            duration: periods[index].length(),
            phases: mean_shares(&times[index..=index], periods[index].length()),
            generation_idle: generations[index].as_ref().map(PeriodGeneration::mean_idle),
            longest_generation_ranks: (generations[index].as_ref())
                .map_or(Vec::new(), PeriodGeneration::longest_ranks),
        };
        let step_time = mean(periods.iter().map(|period| period.length()));
        Some(Self {
            step_time,
            phases: mean_shares(&times, step_time),
            generation: Generation::mean_of(&Vec::from_iter(generations.iter().flatten()), step_time),
            steps: (0..periods.len()).map(step_at).collect(),
        })
    }

    /// Whether the figures are those of whole steps.
    pub fn has_whole_steps(&self) -> bool {
        self.steps.iter().any(|step| step.step.is_some())
    }

    /// A sentence that names the longest phase.
    pub fn describe(&self) -> String {
        let phases = self.phases.iter().filter(|phase| phase.phase.is_some());
        match phases.max_by_key(|phase| phase.time) {
            Some(longest) => tr!(
                "The longest phase is {name}, with {percent} of {period}.",
                name = longest.name(),
                percent = percent(longest.share),
                period = self.period()
            ),
            None => phrase("No phase of reinforcement learning was seen.").into(),
        }
    }

    /// The words for the time that the figures are about.
    pub fn period(&self) -> &'static str {
        if self.has_whole_steps() {
            phrase("a step")
        } else {
            phrase("the capture")
        }
    }
}

impl PhaseShare {
    /// The time of one phase among these. It is 0 if the phase is not there.
    pub fn time_of(shares: &[Self], phase: RlPhase) -> Time {
        let found = shares.iter().find(|share| share.phase == Some(phase));
        found.map_or(0, |share| share.time)
    }

    /// The name of its phase in text.
    pub fn name(&self) -> String {
        self.phase
            .map_or(phrase("other").into(), |phase| phrase(&phase.name()).into())
    }
}

/// The mean time of each phase in these steps, and last the time that is left.
fn mean_shares(steps: &[BTreeMap<RlPhase, PhaseTime>], step_time: Time) -> Vec<PhaseShare> {
    let row = |phase, time, overlapped| PhaseShare {
        phase,
        time,
        share: share(time, step_time),
        overlapped,
    };
    let mut shares = Vec::new();
    for phase in STEP_ORDER {
        let mean_of =
            |part: fn(&PhaseTime) -> Time| mean(steps.iter().map(|step| step.get(&phase).map_or(0, part)));
        if steps.iter().any(|step| step.contains_key(&phase)) {
            shares.push(row(
                Some(phase),
                mean_of(|time| time.own),
                mean_of(|time| time.overlapped),
            ));
        }
    }
    let in_phases: Time = shares.iter().map(|share| share.time).sum();
    shares.push(row(None, step_time - in_phases, 0));
    shares
}
