//! What one pass over a large file of trace events has found out about it.

use std::ops::Range;

use crate::model::Time;

/// Where a file has the events of each time.
#[derive(Default)]
pub struct FileIndex {
    /// The members of the outermost object except the events, as JSON. A comma follows each.
    pub fields: String,
    /// The events that name processes and threads, in the same form.
    pub labels: String,
    /// The events that stand for steps, in order of time.
    pub steps: Vec<StepEvent>,
    /// The other events, in the order of the file.
    pub blocks: Vec<Block>,
    /// About the longest time from a request on the host to its work on the device.
    pub longest_delay: Time,
    /// How many of all the events are slices.
    pub slice_count: u64,
    /// The file ends before its list of events does.
    pub is_cut_off: bool,
}

/// Whole events that follow each other in the file.
pub struct Block {
    pub bytes: Range<u64>,
    pub earliest: Time,
    pub latest: Time,
}

/// An event that stands for a step.
pub struct StepEvent {
    pub start: Time,
    pub json: String,
}

impl Block {
    pub fn length(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    pub fn may_have_events_in(&self, times: &Range<Time>) -> bool {
        self.earliest < times.end && self.latest >= times.start
    }
}
