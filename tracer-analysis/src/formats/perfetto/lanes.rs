//! Lays a track's slices out so that Perfetto loses none.
//!
//! Perfetto pairs begins and ends like brackets, so slices that overlap without nesting swap their ends, with no
//! error. Such a slice goes to another lane: a sibling track of the same name, which the UI draws as one row.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::model::Time;

/// So many lanes are tried for a place inside another slice. Trying all would take a time that grows with their square.
const NESTING_LANES: usize = 32;

#[derive(Default)]
pub struct Lanes {
    nesting: Vec<Lane>,
    /// The other lanes hold one slice at a time. Each is here with the time from which it is free.
    plain: BinaryHeap<Reverse<(Time, usize)>>,
}

#[derive(Default)]
struct Lane {
    last_start: Time,
    /// The ends of the slices that contain `last_start`, outermost first.
    open_until: Vec<Time>,
}

impl Lanes {
    /// The lane and the depth for a slice. Slices should come by start, and the longer first; one that comes
    /// after its turn is placed correctly too, in a lane that has not got so far.
    pub fn place(&mut self, start: Time, end: Time) -> (usize, usize) {
        let index = self
            .nesting
            .iter()
            .position(|lane| lane.fits(start, end))
            .unwrap_or(self.nesting.len());
        if index == NESTING_LANES {
            return (self.place_alone(start, end), 0);
        } else if index == self.nesting.len() {
            self.nesting.push(Lane::default());
        }
        let lane = &mut self.nesting[index];
        lane.last_start = start;
        while lane
            .open_until
            .pop_if(|open_until| *open_until <= start)
            .is_some()
        {}
        lane.open_until.push(end);
        (index, lane.open_until.len() - 1)
    }

    fn place_alone(&mut self, start: Time, end: Time) -> usize {
        let is_free = self
            .plain
            .peek()
            .is_some_and(|Reverse((free_from, _))| *free_from <= start);
        let free = if is_free { self.plain.pop() } else { None };
        let index = free.map_or(NESTING_LANES + self.plain.len(), |Reverse((_, index))| index);
        self.plain.push(Reverse((end, index)));
        index
    }
}

impl Lane {
    /// Perfetto's viewer stacks no deeper than this with any use.
    const MAX_DEPTH: usize = 128;

    fn fits(&self, start: Time, end: Time) -> bool {
        let parent = self.open_until.iter().rposition(|open_until| *open_until > start);
        start >= self.last_start
            && parent.is_none_or(|depth| end <= self.open_until[depth] && depth < Self::MAX_DEPTH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_that_all_overlap_get_a_lane_each_and_the_lanes_are_used_again() {
        const COUNT: Time = 200_000;
        let mut lanes = Lanes::default();
        for first in [0, 2 * COUNT] {
            assert!((0..COUNT).all(|nth| lanes.place(first + nth, first + nth + COUNT) == (nth as usize, 0)));
        }
    }
}
