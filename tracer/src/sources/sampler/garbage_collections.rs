//! Garbage collections, timed by watching the collector's flag.

use anyhow::{Context, Result};
use tracer_analysis::model::{
    Category, Inferred, MICROSECOND, MILLISECOND, Sample, Slice, Time, Track, key, name,
};

use super::source::SampleSource;
use crate::sources::stacks::PythonReader;
use crate::sources::stacks::python::{Collector, CollectorState};
use crate::target::{Maps, Process};

const MIN_INTERVAL: Time = 500 * MICROSECOND;
const MAX_INTERVAL: Time = 2 * MILLISECOND;

/// The source of slices for Python's garbage collections.
pub struct GcSource {
    collector: Collector,
    /// The shortest collection that is kept.
    threshold: Time,
    /// The time between two samples. Each end of a collection is off by up to half of it.
    interval: Time,
    sampled_at: Option<Time>,
    running: Option<RunningCollection>,
}

struct RunningCollection {
    start: Time,
    /// The collector's state during this collection. Any change shows that the collection has ended.
    state: CollectorState,
}

impl GcSource {
    pub fn open(process: &Process, threshold: Time) -> Result<Self> {
        let python = PythonReader::open(process, &Maps::read(process)?)?;
        let collector = python
            .collector()
            .context("the collector of its Python was not found")?;
        Ok(Self {
            collector,
            threshold,
            interval: (threshold / 4).clamp(MIN_INTERVAL, MAX_INTERVAL),
            sampled_at: None,
            running: None,
        })
    }
}

impl SampleSource for GcSource {
    fn interval(&self) -> Time {
        self.interval
    }

    fn sample(&mut self, now: Time) -> Vec<Sample> {
        let Some(state) = self.collector.state() else {
            return Vec::new();
        };
        let previous_time = self.sampled_at.replace(now).unwrap_or(now);
        // A sample that comes late says little of when the state changed, and must not make a collection longer.
        let slack = (now - previous_time).min(self.interval) / 2;
        let ended = self.running.take_if(|running| running.state != state);
        if state.is_collecting {
            self.running.get_or_insert(RunningCollection {
                start: now - slack,
                state,
            });
        }
        let end = previous_time + slack;
        let Some(ended) = ended.filter(|ended| end - ended.start >= self.threshold) else {
            return Vec::new();
        };
        let mut slice = Slice::new(
            Category::Python,
            name!("GC"),
            Track::Other(name!("Python GC")),
            ended.start,
            end,
        );
        slice.inferred = Inferred {
            start: true,
            end: true,
            ..Inferred::default()
        };
        let has_finished =
            |generation: &usize| state.finished[*generation] > ended.state.finished[*generation];
        if let Some(oldest) = (0..state.finished.len()).rfind(has_finished) {
            slice.set(key::GENERATION, oldest as u64);
        }
        vec![Sample::Slice(slice)]
    }
}
