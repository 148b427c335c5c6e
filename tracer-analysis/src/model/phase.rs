//! The parts of a step in which a job evaluates or saves, and the updates that it skips.
//!
//! Each is a slice on a track of its own. A step may have none of them.

use super::name::{Name, name};
use super::slice::{Category, Slice, Track};
use super::spans::Spans;
use super::step_data::StepData;
use super::time::Time;

const TRACK: Name = name!("Phases");
/// The phase in which the job evaluates its model.
pub const EVALUATION: Name = name!("evaluation");
/// The phase in which the job saves a checkpoint.
pub const CHECKPOINT: Name = name!("checkpoint");
/// The slice at the end of a step whose update the job skipped.
pub const SKIPPED: Name = name!("update skipped");

/// Makes the slice of a phase.
pub fn slice(name: Name, start: Time, end: Time) -> Slice {
    Slice::new(Category::Derived, name, Track::Other(TRACK), start, end)
}

/// The times at which a step is in any of the named phases.
pub fn spans(step: &StepData, names: &[Name]) -> Spans {
    step.slices
        .iter()
        .filter(|slice| slice.category == Category::Derived)
        .filter(|slice| names.contains(&slice.name) && slice.track == Track::Other(TRACK))
        .map(Slice::span)
        .collect()
}

/// The times at which a step evaluates or saves a checkpoint.
pub fn evaluation_and_checkpoints(step: &StepData) -> Spans {
    spans(step, &[EVALUATION, CHECKPOINT])
}

/// Whether the job was seen to skip a step's update. This is false for a job that never updates anything.
pub fn is_skipped(step: &StepData) -> bool {
    spans(step, &[SKIPPED]).length() > 0
}
