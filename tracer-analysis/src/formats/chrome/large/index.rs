//! What one pass over a large file of trace events has found out about it.

use std::ops::Range;

use crate::model::Time;

/// Where a file has the events of each time.
#[derive(Default)]
pub struct FileIndex {
    /// The members of the outermost object except the events, as JSON. A comma follows each.
    pub fields: Vec<u8>,
    /// The events that name processes and threads, in the same form.
    pub labels: Vec<u8>,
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
    pub json: Vec<u8>,
}

impl FileIndex {
    /// Adds what has been found out about the next events of the file.
    pub fn append(&mut self, later: Self) {
        self.labels.extend(later.labels);
        self.steps.extend(later.steps);
        self.blocks.extend(later.blocks);
        self.slice_count += later.slice_count;
        self.is_cut_off |= later.is_cut_off;
    }
}

impl Block {
    pub fn length(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    pub fn may_have_events_in(&self, times: &Range<Time>) -> bool {
        self.earliest < times.end && self.latest >= times.start
    }
}
