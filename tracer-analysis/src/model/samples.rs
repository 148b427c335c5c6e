//! What is sampled beside the events: stacks, which become slices, and counters.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Category, Inferred, Name, Slice, StepData, Time, Track, key, vocabulary};

#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Frame {
    pub function: Name,
    /// A source file's path, or a library's name.
    pub file: Name,
    /// Only a Python frame has one.
    pub line: Option<u32>,
}

/// A counter's value. A rate holds from its time until the next.
#[derive(Clone, Debug, PartialEq)]
pub struct CounterValue {
    pub counter: Name,
    pub time: Time,
    pub value: f64,
}

/// The counters that code, and not only people, reads.
pub mod counter {
    use crate::model::{Name, name};

    /// The thread follows it.
    pub const RUN_QUEUE: &str = "run-queue delay (%) of ";
    pub const THROTTLED: Name = name!("cgroup throttled (%)");
    pub const MAJOR_FAULTS: Name = name!("process major faults (/s)");
    pub const DISK_READ: Name = name!("process disk read (MB/s)");
    pub const CLOCK: Name = name!("NPU clock (MHz)");
    pub const TEMPERATURE: Name = name!("NPU temperature (C)");
    pub const UTILISATION: Name = name!("NPU AI Core utilisation (%)");
    pub const ALLOCATED: Name = name!("NPU memory allocated (MiB)");
    pub const RESERVED: Name = name!("NPU memory reserved (MiB)");
    pub const SPLIT: Name = name!("NPU memory free in split blocks (MiB)");
    pub const MAX_EVER: Name = name!("NPU memory, the job's own peak (MiB)");
    pub const RETRIES: Name = name!("NPU RoCE retries (/s)");
}

/// Instants on the track of the device's memory, each with its bytes.
pub mod memory {
    use crate::model::{Name, name};

    pub const TRACK: Name = name!("NPU memory");
    pub const BEFORE: Name = name!("allocated when recording began");
    /// Those of one instant are the largest at a new high.
    pub const BLOCK: Name = name!("large block");
    pub const MEBIBYTE: f64 = 1048576.0;
}

#[derive(Clone, Debug)]
pub enum Sample {
    /// A thread had this stack, the outermost frame first, from one time to another.
    Stack {
        track: Track,
        category: Category,
        span: (Time, Time),
        frames: Vec<Frame>,
    },
    /// The stacks of this category could not be looked at from one time to another.
    Gap(Category, (Time, Time)),
    Slice(Slice),
    Reading(CounterValue),
}

/// Holds samples until their unit is sealed.
#[derive(Default)]
pub struct Samples {
    stacks: BTreeMap<(Track, Category), VecDeque<Stay>>,
    /// These are kept to the end.
    gaps: BTreeMap<Category, Vec<(Time, Time)>>,
    slices: VecDeque<Slice>,
    readings: BTreeMap<Name, VecDeque<(Time, f64)>>,
}

struct Stay {
    start: Time,
    end: Time,
    frames: Vec<Frame>,
}

impl Frame {
    /// From Python 3.11 on, a method's name starts with that of its class.
    pub fn bare_function(&self) -> &str {
        self.function.rsplit('.').next().unwrap_or_default()
    }

    /// Whether it is of a job's own code, and not of Python's or the framework's.
    pub fn is_users(&self) -> bool {
        self.line.is_some() && !vocabulary::is_library(&self.file)
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => {
                write!(
                    formatter,
                    "{} ({}:{line})",
                    self.function,
                    vocabulary::short_path(&self.file)
                )
            }
            None if self.file.is_empty() => formatter.write_str(&self.function),
            None => write!(formatter, "{} ({})", self.function, self.file),
        }
    }
}

impl Samples {
    pub fn add(&mut self, sample: Sample) {
        match sample {
            Sample::Stack {
                track,
                category,
                span: (start, end),
                frames,
            } => {
                let stays = self.stacks.entry((track, category)).or_default();
                match stays.back_mut() {
                    Some(last) if last.end == start && last.frames == frames => last.end = end,
                    _ => stays.push_back(Stay { start, end, frames }),
                }
            }
            Sample::Gap(category, span) => self.gaps.entry(category).or_default().push(span),
            Sample::Slice(slice) => self.slices.push_back(slice),
            Sample::Reading(it) => self
                .readings
                .entry(it.counter)
                .or_default()
                .push_back((it.time, it.value)),
        }
    }

    /// The share of this time in which stacks could not be looked at, for the category that fared worst.
    pub fn missed_share(&self, (from, to): (Time, Time)) -> f64 {
        let inside = |(start, end): &(Time, Time)| (to.min(*end) - from.max(*start)).max(0);
        let missed = self
            .gaps
            .values()
            .map(|gaps| gaps.iter().map(inside).sum::<Time>())
            .max();
        missed.unwrap_or(0) as f64 / (to - from).max(1) as f64
    }

    /// Each counter keeps the value that holds at this time.
    pub fn forget_before(&mut self, time: Time) {
        for stays in self.stacks.values_mut() {
            stays.drain(..stays.partition_point(|stay| stay.end <= time));
        }
        self.stacks.retain(|_, stays| !stays.is_empty());
        self.slices.retain(|slice| slice.end > time);
        for readings in self.readings.values_mut() {
            readings.drain(..readings.partition_point(|(at, _)| *at <= time).saturating_sub(1));
        }
    }

    /// Gives a unit those of its time. A counter that is slow to read may have its first value only after the last.
    pub fn give_to(&mut self, unit: &mut StepData, is_last: bool) {
        self.forget_before(unit.start);
        for ((track, category), stays) in &self.stacks {
            flame(stays, (unit.start, unit.end), |frame, start, end| {
                let mut slice = Slice::new(*category, frame.to_string().into(), track.clone(), start, end);
                slice.inferred = Inferred {
                    start: true,
                    end: true,
                    ..Inferred::default()
                };
                if let Some(line) = frame.line {
                    slice.set(key::FILE, frame.file.clone());
                    slice.set(key::LINE, line);
                }
                unit.slices.push(slice);
            });
        }
        unit.slices.extend(
            self.slices
                .drain(..self.slices.partition_point(|slice| slice.start < unit.end)),
        );
        for (counter, readings) in &mut self.readings {
            let count = readings
                .partition_point(|(at, _)| *at < unit.end)
                .max(is_last.into())
                .min(readings.len());
            let reading = |(time, value): (Time, f64)| CounterValue {
                counter: counter.clone(),
                time: time.max(unit.start),
                value,
            };
            unit.counter_values.extend(readings.drain(..count).map(reading));
        }
    }
}

/// Draws each frame for as long as it and all its callers stay the same, callers first.
fn flame(stays: &VecDeque<Stay>, (from, to): (Time, Time), mut draw: impl FnMut(&Frame, Time, Time)) {
    let (mut drawn, mut open): (Vec<(&Frame, Time, Time)>, Vec<usize>) = Default::default();
    for stay in stays.iter().take_while(|stay| stay.start < to) {
        let (start, end) = (stay.start.max(from), stay.end.min(to));
        let continues = |(at, frame): &(&usize, &Frame)| drawn[**at].0 == *frame && drawn[**at].2 == start;
        open.truncate(open.iter().zip(&stay.frames).take_while(continues).count());
        open.iter().for_each(|at| drawn[*at].2 = end);
        for frame in &stay.frames[open.len()..] {
            open.push(drawn.len());
            drawn.push((frame, start, end));
        }
    }
    drawn
        .into_iter()
        .for_each(|(frame, start, end)| draw(frame, start, end));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_lasts_while_its_callers_do_and_is_cut_at_its_units_edges() {
        let mut samples = Samples::default();
        for (span, names) in [
            ((0, 10), "ab"),
            ((10, 20), "ab"),
            ((20, 30), "ac"),
            ((30, 40), "dc"),
            ((45, 60), "dc"),
        ] {
            let frame = |name: char| Frame {
                function: name.to_string().into(),
                file: Name::default(),
                line: None,
            };
            let frames = names.chars().map(frame).collect();
            samples.add(Sample::Stack {
                track: Track::Health,
                category: Category::Python,
                span,
                frames,
            });
        }
        let mut drawn = |start, end| {
            let mut unit = StepData {
                start,
                end,
                ..StepData::default()
            };
            samples.give_to(&mut unit, false);
            unit.slices
                .iter()
                .map(|it| format!("{} {}-{}", it.name, it.start, it.end))
                .collect::<Vec<_>>()
                .join(", ")
        };
        assert_eq!(drawn(5, 35), "a 5-30, b 5-20, c 20-30, d 30-35, c 30-35");
        assert_eq!(drawn(35, 50), "d 35-40, c 35-40, d 45-50, c 45-50");
    }

    #[test]
    fn only_the_gaps_inside_a_window_count_and_categories_do_not_add_up() {
        let mut samples = Samples::default();
        for span in [(0, 50), (90, 110), (150, 160), (195, 300)] {
            samples.add(Sample::Gap(Category::Python, span));
        }
        samples.add(Sample::Gap(Category::System, (120, 140)));
        assert_eq!(samples.missed_share((100, 200)), 0.25);
        assert_eq!(samples.missed_share((60, 80)), 0.0);
    }
}
