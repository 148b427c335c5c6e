//! The interface through which sealed steps leave a capture.

use tracer_analysis::model::{Rank, StepData};

/// The destination of one rank's sealed steps.
pub trait StepSink {
    /// Says which rank the steps are of. It is called once, before the first step.
    fn introduce(&mut self, rank: &Rank);
    /// Takes the next step. It may wait, and the sources then drop and count what does not fit in their
    /// buffers.
    fn record(&mut self, step: StepData);
    /// Whether the sink takes no more steps. The capture then ends.
    fn is_full(&self) -> bool;
}
