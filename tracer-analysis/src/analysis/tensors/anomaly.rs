//! One value that broke a rule: where it was computed, and how it is described.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;

use crate::model::language::{phrase, tr};
use crate::model::text::shorten;
use crate::model::{Name, RangeSet};
use serde::{Serialize, Serializer};

use super::row_kind;

const MAX_RANK_LIST_WIDTH: usize = 40;

/// A statistic of one tensor that broke a rule.
#[derive(Clone, Debug, Serialize)]
pub struct Anomaly {
    /// The rule that it broke.
    #[serde(serialize_with = "as_text")]
    pub rule: AnomalyRule,
    /// The rank on which it was seen.
    pub rank: u32,
    /// The tensor is the result of a reduction or a transfer, so any rank may have made the value.
    pub from_any_rank: bool,
    /// The step, by the number that the user sees.
    pub step: u64,
    /// The micro-batch, if the row is for only one.
    pub micro_step: Option<u32>,
    /// The rank's pipeline stage.
    pub pp_stage: u32,
    /// The index of the tensor's model among the rank's models.
    pub vpp_stage: u32,
    /// The kind of the row.
    pub kind: Name,
    /// The name of the row.
    pub name: Name,
    /// The name with the layer's number in the whole model, which a pipeline stage may number differently.
    pub name_in_model: Name,
    /// When in the step the tensor was computed.
    #[serde(serialize_with = "as_text")]
    pub phase: StepPhase,
    /// The statistic that broke the rule, such as `norm`.
    pub statistic: Name,
    /// JSON has no NaN, so it holds this as text.
    #[serde(serialize_with = "as_text")]
    pub value: f64,
    /// The usual value, if the rule is turbulence.
    pub history: Option<f64>,
    /// The index of the row among its rank's rows of the step.
    pub call_id: usize,
    /// The job is known to have a pipeline.
    #[serde(skip)]
    pub is_in_pipeline: bool,
    /// The ranks of the rank's pipeline, if they are known.
    #[serde(skip)]
    pub pipeline_ranks: Vec<u32>,
    /// Further ranks whose first anomaly is in the same tensor. Nothing shows which of them made it.
    #[serde(skip)]
    pub other_ranks: BTreeSet<u32>,
    #[serde(skip)]
    pub(super) order: ExecutionOrder,
}

/// The rule that an anomaly broke.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum AnomalyRule {
    /// A value is NaN.
    Nan,
    /// A value is infinite.
    Infinity,
    /// A value is above the limit of a rule.
    Limit,
    /// A value is far above its history.
    Turbulence,
}

/// The parts of a training step, in the order in which they run.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum StepPhase {
    /// The forward pass.
    Forward,
    /// The backward pass.
    Backward,
    /// The reduction of the gradients, and the update.
    Optimizer,
}

/// When a tensor was computed within its step, comparable between ranks. The fields are compared in this order.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct ExecutionOrder {
    /// The optimizer runs after all micro-batches, and has the largest number.
    pub micro_batch: u32,
    pub phase: StepPhase,
    /// The stages are negative after the forward pass, because gradients pass through them in reverse.
    pub virtual_stage: i64,
    pub pipeline_stage: i64,
    /// The tensor only came in from elsewhere, so whatever made it is earlier.
    pub is_inherited: bool,
    pub row_index: usize,
}

impl ExecutionOrder {
    /// `stages` are the virtual stage and the pipeline stage.
    pub fn new(
        micro_batch: u32,
        phase: StepPhase,
        stages: (u32, u32),
        is_inherited: bool,
        row_index: usize,
    ) -> Self {
        let direction = if phase == StepPhase::Forward { 1 } else { -1 };
        Self {
            micro_batch: if phase == StepPhase::Optimizer {
                u32::MAX
            } else {
                micro_batch
            },
            phase,
            virtual_stage: direction * i64::from(stages.0),
            pipeline_stage: direction * i64::from(stages.1),
            is_inherited,
            row_index,
        }
    }
}

/// Which of a module's tensors a row is about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ModuleSide {
    Input,
    Output,
}

/// Splits the name of an activation, such as `layers.1.input_0`, into the module's name and the side.
pub(super) fn split_side(name: &str) -> (&str, Option<ModuleSide>) {
    match name.rsplit_once('.') {
        Some((module, side)) if side.starts_with("input") => (module, Some(ModuleSide::Input)),
        Some((module, side)) if side.starts_with("output") => (module, Some(ModuleSide::Output)),
        _ => (name, None),
    }
}

impl Anomaly {
    /// Whether the value is NaN or infinite.
    pub fn is_not_finite(&self) -> bool {
        matches!(self.rule, AnomalyRule::Nan | AnomalyRule::Infinity)
    }

    /// Whether the two are in the same tensor at the same time, on whatever ranks.
    pub(super) fn is_in_same_tensor_as(&self, other: &Self) -> bool {
        self.step == other.step
            && self.micro_step == other.micro_step
            && self.pp_stage == other.pp_stage
            && self.kind == other.kind
            && self.name == other.name
    }

    /// The earliest anomaly has the least key. Of simultaneous ones, the furthest above its history is first.
    pub(super) fn sort_key(&self) -> impl Ord + use<> {
        let thousandths_of_history = self
            .history
            .map_or(0, |history| (1e3 * self.value.abs() / history) as u64);
        (self.step, self.order, Reverse(thousandths_of_history), self.rank)
    }

    /// The module, parameter or collective that one of this anomaly's names stands for.
    fn owner_in<'a>(&self, name: &'a str) -> &'a str {
        if row_kind::is_of_module(&self.kind) {
            split_side(name).0
        } else {
            name
        }
    }

    fn tensor_description(&self) -> &str {
        let (_, side) = split_side(&self.name);
        let is_input = side == Some(ModuleSide::Input);
        match &*self.kind {
            row_kind::ACTIVATION if is_input => phrase("its input"),
            row_kind::ACTIVATION => phrase("its output"),
            row_kind::ACTIVATION_GRADIENT if is_input => phrase("its input's gradient"),
            row_kind::ACTIVATION_GRADIENT => phrase("its output's gradient"),
            row_kind::BACKWARD_CHECK => phrase("a gradient that it made"),
            row_kind::LOSS_CHECK => phrase("what backward starts from"),
            row_kind::UNREDUCED_GRADIENT => phrase("gradient before reduction"),
            row_kind::REDUCED_GRADIENT => phrase("gradient after reduction"),
            row_kind::WEIGHT_BEFORE_UPDATE => phrase("weight before the update"),
            row_kind::WEIGHT_AFTER_UPDATE => phrase("weight after the update"),
            row_kind::COLLECTIVE_INPUT => phrase("collective's input"),
            row_kind::COLLECTIVE_OUTPUT => phrase("collective's output"),
            kind => kind,
        }
    }

    fn rank_list(&self) -> String {
        let ranks = self.other_ranks.iter().chain([&self.rank]);
        let ranks: RangeSet = ranks.map(|rank| u64::from(*rank)).collect();
        shorten(&ranks.labelled("rank"), MAX_RANK_LIST_WIDTH)
    }
}

impl fmt::Display for Anomaly {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = self.rank_list();
        let origin = if self.from_any_rank {
            phrase("rank unknown")
        } else {
            &ranks
        };
        let owner = match self.owner_in(&self.name_in_model) {
            // msprobe gives the model no name.
            "" => phrase("the model"),
            owner => owner,
        };
        formatter.write_str(&tr!(
            "{origin}, step {step}, {owner}, {phase}",
            origin,
            step = self.step,
            owner,
            phase = self.phase
        ))?;

        write!(formatter, " ({}", self.tensor_description())?;
        if let Some(micro_batch @ 1..) = self.micro_step {
            formatter.write_str(&tr!(", micro-batch {micro_batch}", micro_batch))?;
        }
        if self.value.is_finite() {
            write!(formatter, ": {} {}", self.statistic, short_number(self.value))?;
        }
        if let Some(history) = self.history {
            formatter.write_str(&tr!(", usually {value}", value = short_number(history)))?;
        }
        if self.from_any_rank {
            formatter.write_str(&tr!("; seen on {ranks}", ranks))?;
        }
        if self.is_in_pipeline {
            formatter.write_str(&tr!("; pipeline stage {pp_stage}", pp_stage = self.pp_stage))?;
        }
        if self.name != self.name_in_model {
            formatter.write_str(&tr!(", which calls it {name}", name = self.owner_in(&self.name)))?;
        }
        write!(formatter, ")")
    }
}

/// JSON holds these names too.
impl fmt::Display for AnomalyRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Nan => "NaN",
            Self::Infinity => phrase("infinity"),
            Self::Limit => phrase("limit"),
            Self::Turbulence => phrase("turbulence"),
        })
    }
}

/// JSON holds these names too.
impl fmt::Display for StepPhase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Forward => phrase("forward"),
            Self::Backward => phrase("backward"),
            Self::Optimizer => phrase("optimizer"),
        })
    }
}

fn as_text<S: Serializer>(value: &impl fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

/// A number with three decimals, and an exponent if it is very small or large.
pub fn short_number(number: f64) -> String {
    if (1e-3..1e6).contains(&number.abs()) {
        format!("{number:.3}")
    } else {
        format!("{number:.3e}")
    }
}
