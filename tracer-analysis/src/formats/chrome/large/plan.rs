//! Divides the time of a large file into parts that each fit in memory. A part begins where a step does, if there are steps.

use std::ops::Range;

use super::index::FileIndex;
use crate::model::{MILLISECOND, Time};

/// A graph's kernels have no arrows by which their delay could be measured.
const MIN_MARGIN: Time = 100 * MILLISECOND;
/// A part lasts at least as long as this many margins, which limits how much of the file is read twice.
const MIN_MARGINS_IN_PART: Time = 2;

/// One part of a file. Its times are as the events have them.
#[derive(Clone, Debug, PartialEq)]
pub struct PartPlan {
    /// The part has the steps that start at these times.
    pub own: Range<Time>,
    /// The times of the events that are read for it. Work runs later than it was asked for, so there is a margin on
    /// either side.
    pub read: Range<Time>,
    /// The size of the blocks with those events.
    pub bytes: u64,
}

/// Returns at least one part. The first has no start, and the last no end.
pub fn plan_parts(index: &FileIndex, part_bytes: u64) -> Vec<PartPlan> {
    let margin = index.longest_delay.saturating_mul(2).saturating_add(MIN_MARGIN);
    let mut blocks: Vec<(Time, u64)> = index
        .blocks
        .iter()
        .map(|block| (block.earliest, block.length()))
        .collect();
    blocks.sort_unstable();
    let possible_starts: Vec<Time> = if index.steps.is_empty() {
        blocks.iter().map(|(earliest, _)| *earliest).collect()
    } else {
        index.steps.iter().map(|step| step.start).collect()
    };

    let mut edges = vec![Time::MIN];
    let mut part_start = possible_starts[0];
    let mut bytes_in_part = 0;
    let mut blocks = blocks.into_iter().peekable();
    for start in possible_starts {
        while let Some((_, length)) = blocks.next_if(|(earliest, _)| *earliest < start) {
            bytes_in_part += length;
        }
        if bytes_in_part >= part_bytes && start - part_start >= margin.saturating_mul(MIN_MARGINS_IN_PART) {
            edges.push(start);
            part_start = start;
            bytes_in_part = 0;
        }
    }
    edges.push(Time::MAX);

    let plan = |&[start, end]: &[Time; 2]| {
        let read = start.saturating_sub(margin)..end.saturating_add(margin);
        let blocks = index
            .blocks
            .iter()
            .filter(|block| block.may_have_events_in(&read));
        PartPlan {
            own: start..end,
            bytes: blocks.map(|block| block.length()).sum(),
            read,
        }
    };
    edges.array_windows().map(plan).collect()
}
