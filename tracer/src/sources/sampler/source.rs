//! What the sampler needs of each source.

use tracer_analysis::model::{Sample, Time};

/// Something that is read at regular intervals, on a thread of its own.
pub trait SampleSource: Send {
    /// The time between two samples.
    fn interval(&self) -> Time;

    /// Reads the source once.
    fn sample(&mut self, now: Time) -> Vec<Sample>;
}
