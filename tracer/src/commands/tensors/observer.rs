//! How `tensors` keeps the user informed while it runs.

use tracer_analysis::model::{Notice, Time};

use super::sampler::TensorSampler;

/// The user's side of a run of `tensors`.
pub trait TensorObserver {
    /// Called many times a second, with the time since any rank last reported a step.
    fn progress(&mut self, sampler: &TensorSampler, time_without_step: Time);
    /// Called for each notice about an edit of msprobe's file.
    fn config_notice(&mut self, notice: &Notice);
    /// How often the user has asked to stop.
    fn interruptions(&self) -> usize;
}
