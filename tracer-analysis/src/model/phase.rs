//! What a job does besides training, and the steps that it skips. They are slices on a track of their own.

use super::{Category, Name, Slice, Spans, StepData, Time, Track, name};

const TRACK: Name = name!("Phases");
pub const EVALUATION: Name = name!("evaluation");
pub const CHECKPOINT: Name = name!("checkpoint");
/// At the end of a step in which the optimizer did not run.
pub const SKIPPED: Name = name!("update skipped");

pub fn slice(name: Name, start: Time, end: Time) -> Slice {
    Slice::new(Category::Derived, name, Track::Other(TRACK), start, end)
}

/// The times in which a unit has any of these.
pub fn spans(unit: &StepData, names: &[Name]) -> Spans {
    let is_wanted = |it: &&Slice| {
        it.category == Category::Derived && names.contains(&it.name) && it.track == Track::Other(TRACK)
    };
    unit.slices
        .iter()
        .filter(is_wanted)
        .map(|it| (it.start, it.end))
        .collect()
}

/// Evaluation and checkpoints.
pub fn interludes(unit: &StepData) -> Spans {
    spans(unit, &[EVALUATION, CHECKPOINT])
}

pub fn is_skipped(unit: &StepData) -> bool {
    spans(unit, &[SKIPPED]).length() > 0
}
