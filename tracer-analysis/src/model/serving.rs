//! The steps of an inference engine: the batch that each runs, its phases, and the waits for work between them.
//!
//! They are slices on a track of their own. A step has one slice that is named by the kind of its batch, with one for
//! each phase inside it. The time in which the engine has no request belongs to no step.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::name::{Name, name};
use super::slice::{Category, Slice, Track};
use super::spans::Spans;
use super::step_data::StepData;
use super::time::{Span, Time};

const TRACK: Name = name!("Engine");
const WAITING: Name = name!("waiting for work");
const REQUESTS: Name = name!("requests");
const TOKENS: Name = name!("tokens");

/// What the requests of a batch need. JSON and traces hold these names, so a variant is never renamed.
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
    strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BatchKind {
    /// Every request is still reading its prompt.
    Prefill,
    /// Some requests read their prompts, and others generate.
    Mixed,
    /// Every request generates.
    Decode,
    /// It has no request. A data-parallel rank runs it only to take part in the collectives of the others.
    Dummy,
    /// The engine's batches cannot be read.
    Unknown,
}

/// The work of one step of an engine. A size is `None` if it cannot be read.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Batch {
    /// What its requests need.
    pub kind: BatchKind,
    /// The number of its requests.
    pub requests: Option<u32>,
    /// The number of tokens that the model is given.
    pub tokens: Option<u32>,
}

/// The parts of an engine's step on the host, in the order in which they run.
#[derive(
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
pub enum EnginePhase {
    /// From the end of the previous step, until the worker has the next batch.
    Scheduling,
    /// The worker builds the model's inputs.
    Preparing,
    /// The worker launches the model's kernels or graphs.
    Forward,
    /// The worker chooses the next tokens, and usually waits for the device to have them.
    Sampling,
}

impl Batch {
    /// Makes the slice of a step that runs this batch.
    pub fn slice(self, (start, end): Span) -> Slice {
        let mut slice = engine_slice(self.kind.to_string().into(), start, end);
        for (key, size) in [(REQUESTS, self.requests), (TOKENS, self.tokens)] {
            if let Some(size) = size {
                slice.set(key, size);
            }
        }
        slice
    }

    /// The batch of a step, if it is an engine's.
    pub fn of(step: &StepData) -> Option<Self> {
        engine_slices(step).find_map(|slice| {
            let size = |key| slice.number(key)?.try_into().ok();
            Some(Self {
                kind: slice.name.parse().ok()?,
                requests: size(REQUESTS),
                tokens: size(TOKENS),
            })
        })
    }

    /// What the time of the batch depends on most: its requests if it decodes, and otherwise its tokens.
    pub fn size(self) -> Option<u32> {
        match self.kind {
            BatchKind::Decode => self.requests,
            _ => self.tokens,
        }
    }

    /// Batches of one class take about the same time. They have the same kind, and sizes within a factor of two.
    pub fn class(self) -> BatchClass {
        BatchClass {
            kind: self.kind,
            max_size: self.size().and_then(u32::checked_next_power_of_two),
        }
    }
}

/// The batches that [`Batch::class`] takes to be alike.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct BatchClass {
    kind: BatchKind,
    max_size: Option<u32>,
}

impl EnginePhase {
    /// The number of phases.
    pub const COUNT: usize = 4;

    /// The name of the phase in traces and in text.
    pub fn name(self) -> Name {
        match self {
            Self::Scheduling => name!("scheduling"),
            Self::Preparing => name!("preparing inputs"),
            Self::Forward => name!("forward pass"),
            Self::Sampling => name!("sampling"),
        }
    }

    /// Makes the slices of a step's phases, from the start of each and the end of the last. Empty phases have none.
    pub fn slices(edges: [Time; Self::COUNT + 1]) -> impl Iterator<Item = Slice> {
        Self::iter()
            .map(move |phase| engine_slice(phase.name(), edges[phase as usize], edges[phase as usize + 1]))
            .filter(|slice| slice.duration() > 0)
    }

    /// The times at which a step is in this phase.
    pub fn spans(self, step: &StepData) -> Spans {
        spans_named(step, self.name())
    }
}

/// Makes the slice of a time in which the engine has no request.
pub fn waiting_slice((start, end): Span) -> Slice {
    engine_slice(WAITING, start, end)
}

/// How long the engine waits for work in a stretch of time.
pub fn waiting_time(stretch: &StepData) -> Time {
    spans_named(stretch, WAITING).length()
}

/// Whether a stretch of time is a wait for work, in which the device ran nothing.
pub fn only_waits(stretch: &StepData) -> bool {
    stretch.step.is_none()
        && waiting_time(stretch) > 0
        && !stretch.slices.iter().any(|slice| slice.category.is_work())
}

fn engine_slice(name: Name, start: Time, end: Time) -> Slice {
    Slice::new(Category::Derived, name, Track::Other(TRACK), start, end)
}

fn engine_slices(step: &StepData) -> impl Iterator<Item = &Slice> {
    let is_of_engine =
        |slice: &&Slice| slice.category == Category::Derived && slice.track == Track::Other(TRACK);
    step.slices.iter().filter(is_of_engine)
}

fn spans_named(step: &StepData, name: Name) -> Spans {
    let named = engine_slices(step).filter(|slice| slice.name == name);
    named.map(Slice::span).collect()
}
