//! The phases of reinforcement learning (RL), as slices.
//!
//! A rank has its own phases on one track. A process that is no rank, such as the driver, has its phases on a further
//! track of one rank on its host. Evaluation and checkpoints are those of [`phase`], as in any other job.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::name::{Name, name};
use super::phase;
use super::slice::{Category, Slice, Track};
use super::step_data::StepData;
use super::time::Span;

const TRACK: Name = name!("RL phases");

/// What a process of an RL job is doing. JSON and the engine catalogue hold these names, so a variant is never renamed.
///
/// Where phases overlap, the time counts for the one that comes first here.
#[derive(
    BorshDeserialize,
    BorshSerialize,
    Clone,
    Copy,
    Debug,
    Deserialize,
    Eq,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    strum::Display,
    strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RlPhase {
    /// The job generates and scores answers to measure the model, and does not train on them.
    Evaluation,
    /// The job saves a checkpoint.
    Checkpoint,
    /// The policy trains on the batch, in one or more optimizer steps.
    Update,
    /// The critic trains on the batch.
    CriticUpdate,
    /// The policy computes the log-probabilities of the answers.
    LogProbabilities,
    /// The reference model computes them.
    Reference,
    /// The critic computes the values of the answers.
    Values,
    /// The policy's new weights go to the engine that generates.
    WeightTransfer,
    /// Answers are generated.
    Generation,
    /// Inside its call of generation, a rank has finished, and waits for the other ranks.
    Waiting,
    /// The answers are scored.
    Reward,
    /// The advantages are computed from the rewards.
    Advantages,
    /// The driver or the controller runs code that belongs to no other phase.
    Controller,
}

/// A time that one process spent in one phase.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, PartialEq)]
pub struct PhaseSpan {
    /// The phase.
    pub phase: RlPhase,
    /// Its start and its end.
    pub span: Span,
    /// The process is the step's rank, and not a controller.
    pub is_own: bool,
}

impl RlPhase {
    /// The name of the phase in traces and in text.
    pub fn name(self) -> Name {
        match self {
            Self::Evaluation => phase::EVALUATION,
            Self::Checkpoint => phase::CHECKPOINT,
            Self::Update => name!("update"),
            Self::CriticUpdate => name!("critic update"),
            Self::LogProbabilities => name!("log-probabilities"),
            Self::Reference => name!("reference log-probabilities"),
            Self::Values => name!("values"),
            Self::WeightTransfer => name!("weight transfer"),
            Self::Generation => name!("generation"),
            Self::Waiting => name!("waiting for other ranks"),
            Self::Reward => name!("reward"),
            Self::Advantages => name!("advantages"),
            Self::Controller => name!("controller"),
        }
    }

    /// Whether the phase interrupts the training, and so comes in some steps only.
    pub fn is_interruption(self) -> bool {
        matches!(self, Self::Evaluation | Self::Checkpoint)
    }

    /// Makes the slice of a rank's own phase, or of the phase of the controller with this description.
    pub fn slice(self, (start, end): Span, controller: Option<&str>) -> Slice {
        if self.is_interruption() {
            return phase::slice(self.name(), start, end);
        }
        let track = controller.map_or(TRACK, |controller| format!("{TRACK} of {controller}").into());
        Slice::new(Category::Derived, self.name(), Track::Other(track), start, end)
    }
}

/// The phases on the tracks of RL phases in a step, in order of their starts.
pub fn phases(step: &StepData) -> Vec<PhaseSpan> {
    let derived = step
        .slices
        .iter()
        .filter(|slice| slice.category == Category::Derived);
    let phase_of = |slice: &Slice| match &slice.track {
        Track::Other(track) if track.starts_with(&*TRACK) => Some(PhaseSpan {
            phase: RlPhase::iter().find(|phase| phase.name() == slice.name)?,
            span: slice.span(),
            is_own: *track == TRACK,
        }),
        _ => None,
    };
    let mut found: Vec<PhaseSpan> = derived.filter_map(phase_of).collect();
    found.sort_by_key(|found| found.span);
    found
}
