//! What the monitor's unit tests share.

use tracer_analysis::model::{SECOND, StepData, Time};

/// A whole step. Its times are in seconds.
pub fn step(start: Time, end: Time) -> StepData {
    StepData {
        step: Some(0),
        start: start * SECOND,
        end: end * SECOND,
        ..StepData::default()
    }
}

/// The first step of a capture, which began before the capture did.
pub fn partial_step(start: Time, end: Time) -> StepData {
    StepData {
        partial: true,
        ..step(start, end)
    }
}
