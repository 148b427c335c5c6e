//! Lays a track's slices out so that Perfetto loses none.
//!
//! Perfetto pairs begins and ends like brackets, so slices that overlap without nesting swap their ends, with no
//! error. Such a slice goes to another lane: a sibling track of the same name, which the UI draws as one row.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::model::Time;

/// Slices nest only in this many lanes. Trying every lane would take a time that grows with the square of their number.
const MAX_NESTING_LANES: usize = 32;
/// Perfetto's viewer is of no use for deeper stacks.
const MAX_DEPTH: usize = 128;

/// The lanes of one track.
#[derive(Default)]
pub struct Lanes {
    nesting: Vec<NestingLane>,
    /// The other lanes hold one slice at a time. The one that is free first is on top.
    flat: BinaryHeap<Reverse<FlatLane>>,
    /// The id that each lane has in the file. The writer adds one when a slice is placed in a new lane.
    pub ids: Vec<u64>,
}

/// Where a slice is drawn.
#[derive(Debug, PartialEq)]
pub struct Placement {
    pub lane: usize,
    /// How many slices of the lane contain it.
    pub depth: usize,
}

#[derive(Default)]
struct NestingLane {
    last_start: Time,
    /// The ends of the slices that contain `last_start`, outermost first.
    open_ends: Vec<Time>,
}

#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct FlatLane {
    free_from: Time,
    index: usize,
}

impl Lanes {
    /// Chooses the lane for a slice. Slices should come in order of start, and the longer first. One that comes
    /// late is placed correctly too, in a lane that has not reached its start.
    pub fn place(&mut self, start: Time, end: Time) -> Placement {
        let first_fitting = self.nesting.iter().position(|lane| lane.fits(start, end));
        let lane = first_fitting.unwrap_or(self.nesting.len());
        if lane == MAX_NESTING_LANES {
            return Placement {
                lane: self.place_in_flat_lane(start, end),
                depth: 0,
            };
        }
        if lane == self.nesting.len() {
            self.nesting.push(NestingLane::default());
        }
        let depth = self.nesting[lane].add(start, end);
        Placement { lane, depth }
    }

    fn place_in_flat_lane(&mut self, start: Time, end: Time) -> usize {
        let index = match self.flat.peek() {
            Some(&Reverse(FlatLane { free_from, index })) if free_from <= start => {
                self.flat.pop();
                index
            }
            _ => MAX_NESTING_LANES + self.flat.len(),
        };
        self.flat.push(Reverse(FlatLane {
            free_from: end,
            index,
        }));
        index
    }
}

impl NestingLane {
    fn fits(&self, start: Time, end: Time) -> bool {
        let parent = self.open_ends.iter().rposition(|open_end| *open_end > start);
        start >= self.last_start
            && parent.is_none_or(|depth| end <= self.open_ends[depth] && depth < MAX_DEPTH)
    }

    /// Returns the slice's depth.
    fn add(&mut self, start: Time, end: Time) -> usize {
        self.last_start = start;
        while self.open_ends.last().is_some_and(|open_end| *open_end <= start) {
            self.open_ends.pop();
        }
        self.open_ends.push(end);
        self.open_ends.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_that_all_overlap_get_a_lane_each_and_the_lanes_are_used_again() {
        const COUNT: Time = 200_000;
        let mut lanes = Lanes::default();
        for first_start in [0, 2 * COUNT] {
            for lane in 0..COUNT as usize {
                let start = first_start + lane as Time;
                assert_eq!(lanes.place(start, start + COUNT), Placement { lane, depth: 0 });
            }
        }
    }
}
