//! Finds the slowest decode steps, and says what made each slower than the steps that are like it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::replica::{Replica, step_during};
use super::tables::{StepClass, grouped};
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::lower_median;
use crate::analysis::summary::{EngineStep, RankSummary};
use crate::model::language::{phrase, tr};
use crate::model::serving::{BatchKind, EnginePhase};
use crate::model::{MILLISECOND, Time};

/// A slow step takes more than this many times as long as the median one, and [`MIN_EXCESS`] longer.
const SLOW_FACTOR: f64 = 1.5;
const MIN_EXCESS: Time = 2 * MILLISECOND;
/// A step is compared with those of its size if there are this many, and otherwise with all decode steps.
const MIN_LIKE_STEPS: usize = 3;

/// What made a step slow. If several explain most of the extra time, the first in this list is named.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum StepCause {
    /// It replayed no graph, although other decode steps do.
    NoGraph,
    /// It is no slower than other steps with as many requests.
    LargeBatch,
    /// Python collected garbage.
    GarbageCollection,
    /// It ran together with the prefill of another data-parallel rank.
    PrefillElsewhere,
    /// The worker took longer to prepare the inputs.
    Preparing,
    /// The worker took longer to sample.
    Sampling,
    /// The batch came late.
    Scheduling,
    /// The kernels took longer.
    Computing,
    /// The worker took longer in the forward pass.
    Forward,
    /// The collectives took longer, and no captured rank was late for them.
    Communication,
    /// No single part holds half of the extra time.
    Unknown,
}

/// A decode step that took much longer than the median one.
#[derive(Clone, Debug, Serialize)]
pub struct SlowDecodeStep {
    /// The step's number.
    pub step: u64,
    /// The first rank of its replica.
    pub rank: u32,
    /// How long it took.
    #[serde(rename = "duration_us", serialize_with = "microseconds")]
    pub duration: Time,
    /// The median time of the decode steps that are like it.
    #[serde(rename = "usual_us", serialize_with = "microseconds")]
    pub usual: Time,
    /// The number of its requests.
    pub requests: Option<u32>,
    /// What made it slow.
    pub cause: StepCause,
    /// The rank on which the cause is, unless several ranks show it.
    pub cause_rank: Option<u32>,
}

type PartTime = fn(&EngineStep) -> Option<Time>;

/// The causes that are parts of a step, with the time of each.
const PARTS: [(StepCause, PartTime); 7] = [
    (StepCause::GarbageCollection, |step| Some(step.garbage_collection)),
    (StepCause::Preparing, |step| {
        phase_time(step, EnginePhase::Preparing)
    }),
    (StepCause::Sampling, |step| {
        phase_time(step, EnginePhase::Sampling)
    }),
    (StepCause::Scheduling, |step| {
        phase_time(step, EnginePhase::Scheduling)
    }),
    (StepCause::Computing, |step| step.computing),
    (StepCause::Forward, |step| phase_time(step, EnginePhase::Forward)),
    (StepCause::Communication, |step| step.communication),
];

/// The host also waits for its device in a phase. So only the device's idle time counts, if that is known.
fn phase_time(step: &EngineStep, phase: EnginePhase) -> Option<Time> {
    Some(step.device_idle.unwrap_or(step.on_host)[phase as usize])
}

impl StepCause {
    /// Completes the sentence "The step was slow because of ...".
    pub fn description(self) -> &'static str {
        match self {
            Self::NoGraph => phrase("running without a graph"),
            Self::LargeBatch => phrase("a large batch"),
            Self::GarbageCollection => phrase("garbage collection"),
            Self::PrefillElsewhere => phrase("another replica's prefill"),
            Self::Preparing => phrase("preparing inputs"),
            Self::Sampling => phrase("sampling"),
            Self::Scheduling => phrase("scheduling"),
            Self::Computing => phrase("longer kernels"),
            Self::Forward => phrase("the forward pass"),
            Self::Communication => phrase("collectives"),
            Self::Unknown => phrase("several small delays"),
        }
    }
}

impl SlowDecodeStep {
    /// The cause in words, with its rank.
    pub fn describe_cause(&self) -> String {
        match self.cause_rank {
            Some(rank) => tr!(
                "{description} on rank {rank}",
                description = self.cause.description(),
                rank
            ),
            None => self.cause.description().into(),
        }
    }
}

/// The medians of some steps of one rank.
struct UsualStep {
    duration: Time,
    parts: [Option<Time>; PARTS.len()],
}

impl UsualStep {
    fn of(steps: &[&EngineStep]) -> Option<Self> {
        Some(Self {
            duration: lower_median(steps.iter().map(|step| step.duration))?,
            parts: PARTS.map(|(_, time_of)| lower_median(steps.iter().filter_map(|step| time_of(step)))),
        })
    }
}

/// What the decode steps of one rank usually take.
struct Baseline<'a> {
    rank: &'a RankSummary,
    overall: UsualStep,
    by_class: BTreeMap<StepClass, UsualStep>,
    uses_graphs: bool,
}

impl<'a> Baseline<'a> {
    fn of(rank: &'a RankSummary) -> Option<Self> {
        let steps = rank.summary.engine.steps.iter();
        let steps: Vec<&EngineStep> = steps
            .filter(|step| step.batch.kind == BatchKind::Decode)
            .collect();
        let classes = grouped(&steps, StepClass::of).into_iter();
        Some(Self {
            rank,
            overall: UsualStep::of(&steps)?,
            by_class: classes
                .filter(|(_, steps)| steps.len() >= MIN_LIKE_STEPS)
                .filter_map(|(class, steps)| Some((class, UsualStep::of(&steps)?)))
                .collect(),
            uses_graphs: steps.iter().any(|step| step.replays_graph == Some(true)),
        })
    }

    fn usual_for(&self, step: &EngineStep) -> &UsualStep {
        self.by_class.get(&StepClass::of(step)).unwrap_or(&self.overall)
    }

    /// How much longer than usual one of [`PARTS`] took on this rank, in the step that ran together with `slow`.
    fn excess(&self, slow: &EngineStep, part: usize) -> Option<Time> {
        let step = step_during(self.rank, slow).filter(|step| step.batch == slow.batch)?;
        let (_, time_of) = PARTS[part];
        Some(time_of(step)? - self.usual_for(step).parts[part]?)
    }
}

/// The slow decode steps of all replicas, with the slowest first.
pub(super) fn slow_decode_steps(replicas: &[Replica]) -> Vec<SlowDecodeStep> {
    let mut slow = Vec::new();
    for (index, replica) in replicas.iter().enumerate() {
        let baselines: Vec<Baseline> = replica.ranks.iter().filter_map(Baseline::of).collect();
        let leader = replica.leader();
        let Some(own) = baselines
            .iter()
            .find(|baseline| std::ptr::eq(baseline.rank, leader))
        else {
            continue;
        };
        let median = own.overall.duration;
        let limit = ((median as f64 * SLOW_FACTOR) as Time).max(median.saturating_add(MIN_EXCESS));
        for step in replica
            .steps_of_kind(BatchKind::Decode)
            .filter(|step| step.duration > limit)
        {
            let usual = own.usual_for(step).duration;
            let others = replicas[..index].iter().chain(&replicas[index + 1..]);
            let prefilling = others
                .map(|other| other.leader())
                .find(|other| ends_prefill_with(other, step));
            let left_graph = own.uses_graphs && step.replays_graph == Some(false);
            let is_usual = step.duration - usual < usual - median;
            let explanation = if let Some(other) = prefilling {
                Explanation::on(StepCause::PrefillElsewhere, Some(other.rank.rank))
            } else if left_graph && (is_usual || !own.by_class.contains_key(&StepClass::of(step))) {
                Explanation::on(StepCause::NoGraph, None)
            } else if is_usual {
                Explanation::on(StepCause::LargeBatch, None)
            } else {
                Explanation::by_parts(step, step.duration - usual, &baselines)
            };
            slow.push(SlowDecodeStep {
                step: step.number,
                rank: leader.rank.rank,
                duration: step.duration,
                usual,
                requests: step.batch.requests,
                cause: explanation.cause,
                cause_rank: explanation.rank,
            });
        }
    }
    slow.sort_by_key(|step| Reverse(step.duration));
    slow
}

/// Whether a rank has a step with prefill that begins and ends with this one, as ranks do that share their experts.
fn ends_prefill_with(rank: &RankSummary, slow: &EngineStep) -> bool {
    let slack = (slow.span.1 - slow.span.0) / 10;
    step_during(rank, slow).is_some_and(|step| {
        matches!(step.batch.kind, BatchKind::Prefill | BatchKind::Mixed)
            && (step.span.1 - slow.span.1).abs() <= slack
            && (step.span.0 - slow.span.0).abs() <= 3 * slack
    })
}

struct Explanation {
    cause: StepCause,
    rank: Option<u32>,
}

impl Explanation {
    fn on(cause: StepCause, rank: Option<u32>) -> Self {
        Self { cause, rank }
    }

    /// The first part that holds more than half of the `extra` time on some rank of the replica.
    fn by_parts(slow: &EngineStep, extra: Time, baselines: &[Baseline]) -> Self {
        for (part, (cause, _)) in PARTS.into_iter().enumerate() {
            let is_late = |baseline: &&Baseline| {
                baseline
                    .excess(slow, part)
                    .is_some_and(|excess| excess > extra / 2)
            };
            let late: Vec<&Baseline> = baselines.iter().filter(is_late).collect();
            // Without the device's data, a rank that waits for another looks slow in these parts too.
            let may_be_victim = cause == StepCause::Communication
                || (slow.device_idle.is_none()
                    && matches!(cause, StepCause::Forward | StepCause::Scheduling));
            match late[..] {
                [] => {}
                [only] if baselines.len() > 1 && !may_be_victim => {
                    return Self::on(cause, Some(only.rank.rank.rank));
                }
                _ => return Self::on(cause, None),
            }
        }
        Self::on(StepCause::Unknown, None)
    }
}
