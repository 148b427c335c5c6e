//! Data that is sampled, and not traced: stacks, which become slices, and counters.

use std::collections::{BTreeMap, VecDeque};

use super::frame::Frame;
use super::key;
use super::name::Name;
use super::slice::{Category, Inferred, Slice, Track};
use super::step_data::{CounterValue, StepData};
use super::time::{Span, Time};

/// One thing that a sampler reports.
#[derive(Clone, Debug)]
pub enum Sample {
    /// A thread had one stack for some time.
    Stack {
        /// The track that the frames are drawn on.
        track: Track,
        /// The category of the frames' slices.
        category: Category,
        /// The time that the sample stands for.
        span: Span,
        /// The stack, with the outermost frame first.
        frames: Vec<Frame>,
    },
    /// The stacks of this category could not be sampled during this time.
    Gap(Category, Span),
    /// A finished slice, such as a garbage collection.
    Slice(Slice),
    /// A value of a counter.
    Reading(CounterValue),
}

/// A buffer that holds samples until the step that they belong to is complete.
#[derive(Default)]
pub struct Samples {
    stacks: BTreeMap<(Track, Category), VecDeque<StackInterval>>,
    /// The gaps are kept until the end of the capture.
    gaps: BTreeMap<Category, Vec<Span>>,
    slices: VecDeque<Slice>,
    readings: BTreeMap<Name, VecDeque<Reading>>,
}

/// A time in which a thread's stack did not change.
struct StackInterval {
    start: Time,
    end: Time,
    frames: Vec<Frame>,
}

/// A value of a counter.
struct Reading {
    time: Time,
    value: f64,
}

/// A time in which a frame and all its callers did not change: one bar of a flame chart.
struct FrameInterval<'a> {
    frame: &'a Frame,
    start: Time,
    end: Time,
}

impl Samples {
    /// Adds a sample. The samples of one thread or counter must come in order of time.
    pub fn add(&mut self, sample: Sample) {
        match sample {
            Sample::Stack {
                track,
                category,
                span: (start, end),
                frames,
            } => {
                let stacks = self.stacks.entry((track, category)).or_default();
                match stacks.back_mut() {
                    Some(last) if last.end == start && last.frames == frames => last.end = end,
                    _ => stacks.push_back(StackInterval { start, end, frames }),
                }
            }
            Sample::Gap(category, span) => self.gaps.entry(category).or_default().push(span),
            Sample::Slice(slice) => self.slices.push_back(slice),
            Sample::Reading(CounterValue { counter, time, value }) => {
                let readings = self.readings.entry(counter).or_default();
                readings.push_back(Reading { time, value });
            }
        }
    }

    /// The share of a span in which stacks could not be sampled, for the category that missed most.
    pub fn missed_share(&self, (from, to): Span) -> f64 {
        let overlap = |&(start, end): &Span| (to.min(end) - from.max(start)).max(0);
        let missed = self
            .gaps
            .values()
            .map(|gaps| gaps.iter().map(overlap).sum::<Time>())
            .max();
        missed.unwrap_or(0) as f64 / (to - from).max(1) as f64
    }

    /// Drops the samples that end before `time`. Each counter keeps the value that holds at that time.
    pub fn forget_before(&mut self, time: Time) {
        for stacks in self.stacks.values_mut() {
            stacks.drain(..stacks.partition_point(|stack| stack.end <= time));
        }
        self.stacks.retain(|_, stacks| !stacks.is_empty());
        self.slices.retain(|slice| slice.end > time);
        for readings in self.readings.values_mut() {
            let earlier_count = readings.partition_point(|reading| reading.time <= time);
            readings.drain(..earlier_count.saturating_sub(1));
        }
    }

    /// Adds to a step the samples of its time.
    ///
    /// A counter that is slow to read may have its first value only after the last step. So the last step gets one
    /// value of each counter, whatever its time.
    pub fn give_to(&mut self, step: &mut StepData, is_last: bool) {
        self.forget_before(step.start);
        for ((track, category), stacks) in &self.stacks {
            for interval in flame_chart(stacks, (step.start, step.end)) {
                step.slices.push(interval.to_slice(*category, track));
            }
        }

        let slice_count = self.slices.partition_point(|slice| slice.start < step.end);
        step.slices.extend(self.slices.drain(..slice_count));

        for (counter, readings) in &mut self.readings {
            let count = readings
                .partition_point(|reading| reading.time < step.end)
                .max(usize::from(is_last))
                .min(readings.len());
            let values = readings.drain(..count).map(|reading| CounterValue {
                counter: counter.clone(),
                time: reading.time.max(step.start),
                value: reading.value,
            });
            step.counter_values.extend(values);
        }
    }
}

impl FrameInterval<'_> {
    fn to_slice(&self, category: Category, track: &Track) -> Slice {
        let name = self.frame.to_string().into();
        let mut slice = Slice::new(category, name, track.clone(), self.start, self.end);
        slice.inferred = Inferred {
            start: true,
            end: true,
            ..Inferred::default()
        };
        if let Some(line) = self.frame.line {
            slice.set(key::FILE, self.frame.file.clone());
            slice.set(key::LINE, line);
        }
        slice
    }
}

/// Turns the stacks of a span into one interval for each frame. A caller comes before the frames that it calls.
fn flame_chart(stacks: &VecDeque<StackInterval>, (from, to): Span) -> Vec<FrameInterval<'_>> {
    let mut intervals: Vec<FrameInterval> = Vec::new();
    // The indices of the intervals of the previous stack, with the outermost first.
    let mut open: Vec<usize> = Vec::new();
    for stack in stacks.iter().take_while(|stack| stack.start < to) {
        let start = stack.start.max(from);
        let end = stack.end.min(to);
        let unchanged_depth = open
            .iter()
            .zip(&stack.frames)
            .take_while(|&(&index, frame)| intervals[index].frame == frame && intervals[index].end == start)
            .count();
        open.truncate(unchanged_depth);
        for &index in &open {
            intervals[index].end = end;
        }
        for frame in &stack.frames[unchanged_depth..] {
            open.push(intervals.len());
            intervals.push(FrameInterval { frame, start, end });
        }
    }
    intervals
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_lasts_while_its_callers_do_and_is_cut_at_the_edges_of_its_step() {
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
            let mut step = StepData {
                start,
                end,
                ..StepData::default()
            };
            samples.give_to(&mut step, false);
            step.slices
                .iter()
                .map(|slice| format!("{} {}-{}", slice.name, slice.start, slice.end))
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
