//! The lines of Python whose allocations on the device stay from step to step.
//!
//! At the end of each step, the capture says how much more each line holds than before. A line whose tensors are
//! replaced holds the same number of blocks, whatever their sizes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::model::{Name, Slice, Time, key, memory, vocabulary};

/// A line must grow in each of this many parts of the capture, so that filling a buffer once does not count.
const PARTS: usize = 3;
/// With two comparisons, each is a part.
const MIN_COMPARISONS: usize = 2;

/// The changes of each line's memory, by the time of the comparison.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub struct KeptMemory {
    /// The number of steps that each comparison covers.
    comparisons: BTreeMap<Time, i64>,
    changes: BTreeMap<Place, Vec<Change>>,
}

/// Where memory was allocated. A thread with no Python, such as that of the backward pass, has none of the three.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
struct Place {
    file: Option<Name>,
    line: Option<i64>,
    function: Option<Name>,
}

#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug)]
struct Change {
    time: Time,
    bytes: i64,
    blocks: i64,
}

/// A line that holds more memory after each step.
#[derive(Clone, Debug, Serialize)]
pub struct KeptLine {
    #[serde(flatten)]
    place: Place,
    /// How much more it holds after each step.
    pub bytes_per_step: u64,
    /// How many more tensors that is. It is 0 for one tensor that grows.
    pub blocks_per_step: f64,
}

impl KeptLine {
    /// The function, the file and the line, for people.
    pub fn name(&self) -> String {
        match &self.place {
            Place {
                file: Some(file),
                line: Some(line),
                function: Some(function),
            } => format!("{function} ({}:{line})", vocabulary::short_path(file)),
            _ => "code with no Python line, such as the backward pass".into(),
        }
    }
}

impl KeptMemory {
    /// Adds a slice of the memory track, if it belongs to a comparison.
    pub fn add_slice(&mut self, slice: &Slice) {
        if slice.name == memory::COMPARED {
            let steps = slice.number(key::STEPS).unwrap_or(1);
            self.comparisons
                .insert(slice.start, steps.clamp(1, i32::MAX.into()));
        } else if slice.name == memory::KEPT {
            let place = Place {
                file: slice.text(key::FILE).cloned(),
                line: slice.number(key::LINE),
                function: slice.text(key::FUNCTION).cloned(),
            };
            self.changes.entry(place).or_default().push(Change {
                time: slice.start,
                bytes: slice.number(key::BYTES).unwrap_or(0),
                blocks: slice.number(key::BLOCKS).unwrap_or(0),
            });
        }
    }

    /// The number of steps whose changes are known.
    pub fn steps(&self) -> usize {
        self.comparisons.values().sum::<i64>() as usize
    }

    /// The lines that keep memory, with the largest first. Returns `None` if too few steps were compared.
    pub fn lines(&self) -> Option<Vec<KeptLine>> {
        if self.comparisons.len() < MIN_COMPARISONS {
            return None;
        }
        let times: Vec<Time> = self.comparisons.keys().copied().collect();
        let mut lines = Vec::new();
        for (place, changes) in &self.changes {
            // In the first comparison no freed block has a line, so some may have been taken off the wrong one.
            let spans = [&times[1..], &times[..]];
            let growing_span = spans.into_iter().find(|times| {
                times.len() >= MIN_COMPARISONS && (adds_blocks(changes, times) || self.grows_evenly(changes))
            });
            if let Some(&[first, ..]) = growing_span {
                let total = sum(changes.iter().filter(|change| change.time >= first));
                let steps: i64 = self.comparisons.range(first..).map(|(_, steps)| steps).sum();
                lines.push(KeptLine {
                    place: place.clone(),
                    bytes_per_step: (total.bytes / steps) as u64,
                    blocks_per_step: total.blocks as f64 / steps as f64,
                });
            }
        }
        lines.sort_by_key(|line| Reverse(line.bytes_per_step));
        Some(lines)
    }

    /// Whether a line grows by the same size in every step, as `all = torch.cat([all, new])` does. The tensors of
    /// batches that differ in size can also grow for some steps, but not evenly.
    fn grows_evenly(&self, changes: &[Change]) -> bool {
        let rate = |change: &Change| Some(change.bytes / self.comparisons.get(&change.time)?);
        let first_time = self.comparisons.keys().next();
        let later = changes.iter().filter(|change| Some(&change.time) != first_time);
        let rates: Vec<Option<i64>> = later.map(rate).collect();
        rates.len() + 1 == self.comparisons.len()
            && rates.len() >= MIN_COMPARISONS
            && rates.iter().all(|rate| *rate > Some(0) && *rate == rates[0])
    }
}

/// Whether a line has more blocks and more bytes after each part of the capture.
fn adds_blocks(changes: &[Change], times: &[Time]) -> bool {
    let parts = PARTS.min(times.len());
    (0..parts).all(|part| {
        let span = times[part * times.len() / parts]..=times[(part + 1) * times.len() / parts - 1];
        let total = sum(changes.iter().filter(|change| span.contains(&change.time)));
        total.blocks > 0 && total.bytes > 0
    })
}

fn sum<'a>(changes: impl Iterator<Item = &'a Change>) -> Change {
    let mut total = Change {
        time: 0,
        bytes: 0,
        blocks: 0,
    };
    for change in changes {
        total.bytes = total.bytes.saturating_add(change.bytes);
        total.blocks = total.blocks.saturating_add(change.blocks);
    }
    total
}

impl Serialize for KeptMemory {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("compared_steps", &self.steps())?;
        map.serialize_entry("kept", &self.lines())?;
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Category, Track};

    /// The bytes a step for which a line is named, given its change in bytes and in blocks after each step.
    fn kept(changes: &[(i64, i64)]) -> Option<Vec<u64>> {
        let mut memory = KeptMemory::default();
        for (time, &(bytes, blocks)) in (0..).zip(changes) {
            let instant = |name| Slice::new(Category::Derived, name, Track::Other(memory::TRACK), time, time);
            memory.add_slice(&instant(memory::COMPARED));
            if bytes != 0 {
                let mut change = instant(memory::KEPT);
                change.set(key::BYTES, bytes);
                change.set(key::BLOCKS, blocks);
                memory.add_slice(&change);
            }
        }
        Some(memory.lines()?.iter().map(|line| line.bytes_per_step).collect())
    }

    #[test]
    fn a_line_is_named_if_it_adds_tensors_or_grows_one_evenly() {
        assert_eq!(kept(&[(10, 1), (30, 1)]), Some(vec![20]));
        assert_eq!(kept(&[(8, 0), (8, 0), (8, 0)]), Some(vec![8]));
        assert_eq!(kept(&[(10, 1), (0, 0)].repeat(3)), Some(vec![5]));
        assert_eq!(kept(&[(-3, 0), (10, 1), (20, 1)]), Some(vec![15]));
    }

    #[test]
    fn tensors_that_are_replaced_or_cleared_or_made_once_are_not_named() {
        for changes in [
            [(5, 0), (90, 0), (17, 0), (3, 0)],
            [(8, 1), (8, 1), (0, 0), (0, 0)],
            [(8, 1), (8, 1), (-16, -2), (8, 1)],
            [(8, 1), (-8, -1), (8, 1), (-8, -1)],
        ] {
            assert_eq!(kept(&changes), Some(Vec::new()), "{changes:?}");
        }
    }

    #[test]
    fn one_step_decides_nothing() {
        assert_eq!(kept(&[(10, 1)]), None);
    }
}
