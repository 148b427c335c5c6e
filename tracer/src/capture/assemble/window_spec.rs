//! Says which steps, or how much time, a capture records.

use serde::{Deserialize, Serialize};
use tracer_analysis::model::Time;

/// The window that a capture is asked to record.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct WindowSpec {
    /// The window opens at the start of this step. With 0, it opens at the origin, the time from which steps
    /// are counted.
    pub first_step: u64,
    pub length: WindowLength,
}

/// How long a window stays open.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum WindowLength {
    Steps(u64),
    Time(Time),
}

impl WindowLength {
    /// The window stays open until the job ends.
    pub const WHOLE_JOB: Self = Self::Time(Time::MAX);
}

impl WindowSpec {
    /// The window opens as soon as it may, and does not close by itself.
    pub const OPEN_ENDED: Self = Self {
        first_step: 0,
        length: WindowLength::WHOLE_JOB,
    };

    /// Whether the window opens and closes by the clock, whatever steps there are.
    pub fn is_by_time(self) -> bool {
        self.first_step == 0 && matches!(self.length, WindowLength::Time(_))
    }
}
