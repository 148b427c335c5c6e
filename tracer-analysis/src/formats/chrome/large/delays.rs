//! Measures how long work waits after it was asked for, from the arrows of a file. Either end of an arrow may come first.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::model::Time;

/// One arrow in this many is measured. Work waits in a queue, so the delays of neighbours are alike.
const SAMPLING: u64 = 16;
/// Arrows that have only one end cannot fill the memory.
const MAX_OPEN_ARROWS: usize = 1 << 21;
/// These arrows lead from a forward operator to its backward operator, and no reader follows them.
const BACKWARD_CATEGORIES: [&[u8]; 2] = [b"fwdbwd", b"forward_backward"];

/// The longest delay so far, and the arrows of which only one end has been seen.
#[derive(Default)]
pub struct DelayMeter {
    pub longest: Time,
    /// By a hash of the category and the id.
    open: HashMap<u64, OpenArrow>,
}

#[derive(Clone, Copy)]
enum OpenArrow {
    Start(Time),
    End(Time),
    /// Several arrows have this id, so it is not known which ends belong together.
    Ambiguous,
}

/// The start or the end of an arrow that is measured.
pub struct ArrowEnd {
    /// A hash of the arrow's category and id.
    hash: u64,
    is_start: bool,
    time: Time,
}

impl ArrowEnd {
    /// Returns `None` if the arrow is not among those that are measured.
    pub fn sampled(category: &[u8], id: &[u8], is_start: bool, time: Time) -> Option<Self> {
        let hash = FixedState::default().hash_one((category, id));
        let is_measured = hash.is_multiple_of(SAMPLING) && !BACKWARD_CATEGORIES.contains(&category);
        is_measured.then_some(Self { hash, is_start, time })
    }
}

impl DelayMeter {
    /// The ends must come in the order of the file.
    pub fn add_ends(&mut self, ends: impl IntoIterator<Item = ArrowEnd>) {
        for end in ends {
            self.add_end(end);
        }
    }

    fn add_end(&mut self, ArrowEnd { hash, is_start, time }: ArrowEnd) {
        let has_room = self.open.len() < MAX_OPEN_ARROWS;
        match self.open.entry(hash) {
            Entry::Occupied(mut open) => match (*open.get(), is_start) {
                (OpenArrow::Start(other), false) | (OpenArrow::End(other), true) => {
                    self.longest = self.longest.max((time - other).abs());
                    open.remove();
                }
                _ => *open.get_mut() = OpenArrow::Ambiguous,
            },
            Entry::Vacant(vacant) if has_room => {
                vacant.insert(if is_start {
                    OpenArrow::Start(time)
                } else {
                    OpenArrow::End(time)
                });
            }
            Entry::Vacant(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_that_are_used_again_give_no_delay() {
        let mut meter = DelayMeter::default();
        for (is_start, offset) in [(true, 0), (false, 7)] {
            for number in 0..1000 {
                let time = 1000 * number + offset;
                for (category, id) in [("unique", number), ("repeating", number % 200)] {
                    let id = id.to_string();
                    meter.add_ends(ArrowEnd::sampled(
                        category.as_bytes(),
                        id.as_bytes(),
                        is_start,
                        time,
                    ));
                }
            }
        }
        assert_eq!(meter.longest, 7);
    }
}
