//! Garbage collections, timed by watching the collector's flag.

use anyhow::{Context, Result};
use tracer_analysis::model::{
    Category, Inferred, MICROSECOND, MILLISECOND, Sample, Slice, Time, Track, key, name,
};

use crate::sources::stacks::Python;
use crate::sources::stacks::python::{Collector, State};
use crate::target::{Maps, Process};

pub struct Collections {
    collector: Collector,
    threshold: Time,
    /// Either end is off by up to half of it.
    pub interval: Time,
    last_look: Option<Time>,
    /// The start of the one under way, and the collector's state in it.
    open: Option<(Time, State)>,
}

impl Collections {
    pub fn open(process: &Process, threshold: Time) -> Result<Self> {
        let python = Python::open(process, &Maps::read(process)?)?;
        let collector = python
            .collector()
            .context("the collector of its Python was not found")?;
        let interval = (threshold / 4).clamp(500 * MICROSECOND, 2 * MILLISECOND);
        Ok(Self {
            collector,
            threshold,
            interval,
            last_look: None,
            open: None,
        })
    }

    pub fn look(&mut self, now: Time) -> Vec<Sample> {
        let Some(state) = self.collector.state() else {
            return Vec::new();
        };
        let then = self.last_look.replace(now).unwrap_or(now);
        // A look that comes late says little of when the state changed, and must not make a collection longer.
        let slack = (now - then).min(self.interval) / 2;
        let ended = self.open.take_if(|(_, during)| *during != state);
        if state.is_collecting {
            self.open.get_or_insert((now - slack, state));
        }
        let Some((start, during)) = ended.filter(|(start, _)| then + slack - start >= self.threshold) else {
            return Vec::new();
        };
        let mut slice = Slice::new(
            Category::Python,
            name!("GC"),
            Track::Other(name!("Python GC")),
            start,
            then + slack,
        );
        slice.inferred = Inferred {
            start: true,
            end: true,
            ..Inferred::default()
        };
        let generation = (0..3).rfind(|it| state.finished[*it] > during.finished[*it]);
        generation
            .into_iter()
            .for_each(|it| slice.set(key::GENERATION, it as u64));
        vec![Sample::Slice(slice)]
    }
}
