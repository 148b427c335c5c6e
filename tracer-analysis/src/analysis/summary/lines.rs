//! Which Python lines the host was at while the device ran nothing.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::model::{Category, Name, Slice, Spans, StepData, Time, Track, key, vocabulary};

const MAX_LINES: usize = 1 << 12;

/// By the innermost frame that is the job's own: in how many stretches, and for how long.
#[derive(Debug, Default)]
pub struct Lines(pub HashMap<Name, (u64, Time)>);

fn thread_of(slice: &Slice) -> Option<u32> {
    if let Track::Thread { id, .. } = slice.track {
        Some(id)
    } else {
        None
    }
}

/// Our sampled frames say their file. Those of other profilers are named like `train.py(12): main`.
fn file_of(slice: &Slice) -> Option<&str> {
    let named = || Some(slice.name.split_once(".py(")?.0);
    slice
        .text(key::FILE)
        .map(|it| &**it)
        .or_else(named)
        .filter(|_| slice.category == Category::Python)
}

impl Lines {
    pub fn add(&mut self, unit: &StepData, gaps: &Spans) {
        let mut frames: Vec<&Slice> = unit.slices.iter().filter(|it| file_of(it).is_some()).collect();
        let Some(thread) = training_thread(unit, &frames) else {
            return;
        };
        frames.retain(|it| thread_of(it) == Some(thread));
        if frames
            .iter()
            .filter_map(|it| file_of(it))
            .any(|it| !vocabulary::is_library(it))
        {
            frames.retain(|it| file_of(it).is_some_and(|it| !vocabulary::is_library(it)));
        }
        // Frames of equal length are in the order of their calls already.
        frames.sort_by_key(|it| (it.start, Reverse(it.end)));
        let (mut callers, mut own): (Vec<usize>, Vec<Time>) = Default::default();
        for (index, frame) in frames.iter().enumerate() {
            callers.truncate(callers.partition_point(|it| frames[*it].end > frame.start));
            own.push(
                gaps.within((frame.start, frame.end))
                    .map(|(start, end)| end - start)
                    .sum(),
            );
            callers
                .last()
                .into_iter()
                .for_each(|caller| own[*caller] -= own[index]);
            callers.push(index);
        }
        for (frame, idle) in frames.iter().zip(own).filter(|(_, idle)| *idle > 0) {
            if self.0.len() < MAX_LINES || self.0.contains_key(&frame.name) {
                let sum = self.0.entry(frame.name.clone()).or_default();
                *sum = (sum.0 + 1, sum.1 + idle);
            }
        }
    }

    pub fn worst(&self) -> Option<(&Name, Time)> {
        self.0
            .iter()
            .map(|(name, (_, time))| (name, *time))
            .max_by_key(|(name, time)| (*time, *name))
    }
}

/// Of the threads that are in the framework's ranges, if any are, the one whose frames cover most.
fn training_thread(unit: &StepData, frames: &[&Slice]) -> Option<u32> {
    let mut threads: Vec<u32> = frames.iter().filter_map(|it| thread_of(it)).collect();
    threads.sort_unstable();
    threads.dedup();
    threads.into_iter().max_by_key(|thread| {
        let is_own = |it: &&Slice| thread_of(it) == Some(*thread);
        let covered: Spans = frames
            .iter()
            .copied()
            .filter(is_own)
            .map(|it| (it.start, it.end))
            .collect();
        (
            unit.slices
                .iter()
                .filter(is_own)
                .any(|it| it.category == Category::Framework),
            covered.length(),
            Reverse(*thread),
        )
    })
}
