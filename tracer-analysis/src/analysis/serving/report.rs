//! The numbers that describe a server's capture.

use serde::Serialize;

use super::experts::ExpertLoad;
use super::replica::Replica;
use super::slow_steps::{SlowDecodeStep, slow_decode_steps};
use super::tables::{self, PhaseRow, ReplicaLoad, StepGroup};
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::saturating_sum;
use crate::analysis::summary::{EngineStep, EngineSteps, RankSummary};
use crate::model::Time;
use crate::model::language::tr;
use crate::model::quantity::{percent, time};
use crate::model::serving::BatchKind;
use crate::model::text::counted;

/// What a capture shows of an inference server.
#[derive(Clone, Debug, Serialize)]
pub struct Serving {
    /// The engine's name.
    pub engine: String,
    /// The server made no step, because it had no request.
    #[serde(rename = "idle")]
    pub is_idle: bool,
    /// How long the mean replica was recorded.
    #[serde(rename = "recorded_us", serialize_with = "microseconds")]
    pub recorded: Time,
    /// How much of that time it waited for work.
    #[serde(rename = "waiting_us", serialize_with = "microseconds")]
    pub waiting: Time,
    /// The steps of each kind.
    pub kinds: Vec<StepGroup>,
    /// The decode steps by the number of their requests, and by whether they replay a graph.
    pub decode_sizes: Vec<StepGroup>,
    /// The kind of step that `phases` describes. That is decoding, or else the kind that takes most time.
    pub phases_of: Option<BatchKind>,
    /// The phases of the mean step of that kind.
    pub phases: Vec<PhaseRow>,
    /// The decode steps that took much longer than the median one, with the slowest first.
    pub slow_decode_steps: Vec<SlowDecodeStep>,
    /// The load of each data-parallel rank.
    pub replicas: Vec<ReplicaLoad>,
    /// The load of the experts, if the model has any.
    pub experts: Option<ExpertLoad>,
}

/// The ranks in the same pipeline stage as the first. Those of other stages have other layers, at other times.
fn in_first_stage<'a>(ranks: &[&'a RankSummary]) -> Vec<&'a RankSummary> {
    let stage = |rank: &RankSummary| rank.rank.role.as_ref()?.position.get("pp").copied();
    ranks
        .iter()
        .copied()
        .filter(|rank| stage(rank) == stage(ranks[0]))
        .collect()
}

impl Serving {
    /// Returns `None` if there is no replica.
    pub(in crate::analysis) fn of(replicas: &[Replica]) -> Option<Self> {
        let engine = replicas.first()?.leader().rank.serving_engine.clone()?;
        let steps: Vec<&EngineStep> = replicas.iter().flat_map(|replica| replica.steps()).collect();
        let of_kind = |kind| -> Vec<&EngineStep> {
            steps
                .iter()
                .copied()
                .filter(|step| step.batch.kind == kind)
                .collect()
        };
        let mean_time = |time_of: fn(&EngineSteps) -> Time| {
            let times = replicas
                .iter()
                .map(|replica| time_of(&replica.leader().summary.engine));
            saturating_sum(times) / replicas.len() as Time
        };
        let ranks: Vec<&RankSummary> = replicas.iter().flat_map(|replica| replica.ranks).collect();
        let only_waits = |rank: &&RankSummary| {
            let engine = &rank.summary.engine;
            engine.steps.is_empty() && engine.waiting > engine.recorded / 2
        };
        let kinds = tables::by_kind(&steps);
        let main_kind = kinds
            .iter()
            .max_by_key(|group| (group.kind == BatchKind::Decode, group.total));
        let phases_of = main_kind.map(|group| group.kind);
        Some(Self {
            engine,
            is_idle: ranks.iter().all(only_waits),
            recorded: mean_time(|engine| engine.recorded),
            waiting: mean_time(|engine| engine.waiting),
            decode_sizes: tables::by_size(&of_kind(BatchKind::Decode)),
            phases: phases_of.map_or_else(Vec::new, |kind| tables::phases(&of_kind(kind))),
            phases_of,
            kinds,
            slow_decode_steps: slow_decode_steps(replicas),
            replicas: replicas.iter().copied().map(ReplicaLoad::of).collect(),
            experts: ExpertLoad::of(&in_first_stage(&ranks)),
        })
    }

    /// The steps of one kind, if there are any.
    pub fn kind(&self, kind: BatchKind) -> Option<&StepGroup> {
        self.kinds.iter().find(|group| group.kind == kind)
    }

    /// The steps that `phases` describes.
    pub fn main_steps(&self) -> Option<&StepGroup> {
        self.kind(self.phases_of?)
    }

    /// The share of the capture in which the mean replica waited for work.
    pub fn waiting_share(&self) -> f64 {
        self.waiting as f64 / self.recorded.max(1) as f64
    }

    /// Says in a sentence or two how the server is doing.
    pub(in crate::analysis) fn describe(&self) -> String {
        const MIN_MENTIONED_WAITING_SHARE: f64 = 0.1;

        let recorded = time(self.recorded);
        let Some(main) = self.main_steps() else {
            return if self.is_idle {
                tr!("The server is idle: it had no request in {recorded}.", recorded)
            } else {
                tr!(
                    "The server finished no step in {recorded}. `npu-trace hang` says whether it is stuck.",
                    recorded
                )
            };
        };
        let noun = match main.kind {
            BatchKind::Unknown => "step".into(),
            kind => format!("{kind} step"),
        };
        let mut text = tr!(
            "A {noun} takes {time} (p99 {other_time}, over {steps}).",
            noun,
            time = time(main.median),
            other_time = time(main.p99),
            steps = counted(main.steps, "step")
        );
        if self.waiting_share() >= MIN_MENTIONED_WAITING_SHARE {
            text += &tr!(
                " The server waits for work {percent} of the time.",
                percent = percent(self.waiting_share())
            );
        }
        text
    }
}
