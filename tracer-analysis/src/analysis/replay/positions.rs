//! Finds the calls that correspond to each other, on all peers and in all steps.

use foldhash::HashMap;

use super::graph::{Call, StepGraph};
use crate::model::Name;

/// What corresponding calls have in common.
#[derive(Eq, Hash, PartialEq)]
struct Position {
    peer_group: usize,
    /// How many other communicators the lane used before the first call in this one.
    communicator: usize,
    operation: Name,
    nth: u32,
}

/// Sets the position of every call.
pub(super) fn number_positions(steps: &mut [StepGraph], group_of_lane: &[usize]) {
    let mut numbers: HashMap<Position, u32> = HashMap::default();
    let mut communicators: HashMap<Name, usize> = HashMap::default();
    let mut counts: HashMap<(usize, Name), u32> = HashMap::default();
    for StepGraph { lanes, calls, .. } in steps {
        for (lane, &peer_group) in lanes.iter().zip(group_of_lane) {
            communicators.clear();
            counts.clear();
            for call in &mut calls[lane.calls.clone()] {
                let used_before = communicators.len();
                let communicator = *communicators
                    .entry(call.what.communicator.clone())
                    .or_insert(used_before);
                let operation = call.what.operation.clone();
                let count = counts.entry((communicator, operation.clone())).or_default();
                let position = Position {
                    peer_group,
                    communicator,
                    operation,
                    nth: *count,
                };
                *count += 1;
                let next_number = numbers.len() as u32;
                call.position = *numbers.entry(position).or_insert(next_number);
            }
        }
    }
}

/// The earliest point of the work at which each position's call was seen to start.
///
/// A call that was queued behind another does not show when it was issued. Its launch does, or else a peer on which it was
/// not queued.
pub(super) struct EarliestIssues(HashMap<(u32, usize), u32>);

impl EarliestIssues {
    pub fn of(steps: &[StepGraph]) -> Self {
        let mut earliest: HashMap<(u32, usize), u32> = HashMap::default();
        for graph in steps {
            for call in &graph.calls {
                let key = (call.position, graph.lanes[call.lane()].kernel_count);
                let known = earliest.entry(key).or_insert(call.kernels_launched);
                *known = call.kernels_launched.min(*known);
            }
        }
        Self(earliest)
    }

    /// The fewest kernels that ran before such a call, on the lanes that have `kernel_count` kernels.
    pub fn kernels_before(&self, call: &Call, kernel_count: usize) -> u32 {
        self.0[&(call.position, kernel_count)]
    }
}
