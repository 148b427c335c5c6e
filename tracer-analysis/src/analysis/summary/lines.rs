//! Finds which Python lines the host was at during given times, such as the gaps on the device.

use std::cmp::Reverse;

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashMap;

use crate::analysis::statistics::CountAndTime;
use crate::model::{Category, Name, Slice, Spans, StepData, Time, key, vocabulary};

const MAX_LINES: usize = 1 << 12;

/// How often and how long the host was at each Python line. Time counts for the innermost line of the job's own code.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct LineTotals(HashMap<Name, CountAndTime>);

impl LineTotals {
    /// Adds the lines that the step's main thread was at during `times`.
    pub fn add(&mut self, step: &StepData, times: &Spans) {
        let frames = main_thread_frames(step);
        for (frame, time) in frames.iter().zip(self_times(&frames, times)) {
            if time > 0 && (self.0.len() < MAX_LINES || self.0.contains_key(&frame.name)) {
                self.0.entry(frame.name.clone()).or_default().add_one(time);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &CountAndTime)> {
        self.0.iter()
    }

    pub fn time_at(&self, line: &Name) -> Option<Time> {
        self.0.get(line).map(|total| total.time)
    }

    /// The entry with the most time.
    pub fn costliest(&self) -> Option<(&Name, &CountAndTime)> {
        self.iter().max_by_key(|&(line, total)| (total.time, line))
    }
}

/// The file of a Python frame. Our frames have it as an argument, and other profilers write `train.py(12): main`.
fn python_file(slice: &Slice) -> Option<&str> {
    if slice.category != Category::Python {
        return None;
    }
    match slice.text(key::FILE) {
        Some(file) => Some(file),
        None => slice.name.split_once(".py(").map(|(file, _)| file),
    }
}

/// The main thread's Python frames, with callers first. If any are in the job's own code, only those are returned.
fn main_thread_frames(step: &StepData) -> Vec<&Slice> {
    let mut frames: Vec<&Slice> = step
        .slices
        .iter()
        .filter(|slice| python_file(slice).is_some())
        .collect();
    let Some(thread) = main_thread(step, &frames) else {
        return Vec::new();
    };
    frames.retain(|frame| frame.thread_id() == Some(thread));
    let is_user_code = |frame: &&Slice| python_file(frame).is_some_and(|file| !vocabulary::is_library(file));
    if frames.iter().any(is_user_code) {
        frames.retain(is_user_code);
    }
    // The sort is stable, and frames of equal length already have their callers first.
    frames.sort_by_key(|frame| (frame.start, Reverse(frame.end)));
    frames
}

/// The thread whose frames cover the most time. Threads that have ranges of the framework are preferred.
fn main_thread(step: &StepData, frames: &[&Slice]) -> Option<u32> {
    let mut threads: Vec<u32> = frames.iter().filter_map(|frame| frame.thread_id()).collect();
    threads.sort_unstable();
    threads.dedup();
    threads.into_iter().max_by_key(|&thread| {
        let is_on_thread = |slice: &&Slice| slice.thread_id() == Some(thread);
        let has_ranges = step
            .slices
            .iter()
            .filter(is_on_thread)
            .any(|slice| slice.category == Category::Framework);
        let covered: Spans = frames
            .iter()
            .copied()
            .filter(is_on_thread)
            .map(Slice::span)
            .collect();
        (has_ranges, covered.length(), Reverse(thread))
    })
}

/// For each frame, how much of `times` lies in it but not in a frame that it calls.
fn self_times(frames: &[&Slice], times: &Spans) -> Vec<Time> {
    let mut self_times: Vec<Time> = Vec::with_capacity(frames.len());
    let mut callers: Vec<usize> = Vec::new();
    for (index, frame) in frames.iter().enumerate() {
        callers.truncate(callers.partition_point(|&caller| frames[caller].end > frame.start));
        let time = times.length_within(frame.span());
        self_times.push(time);
        if let Some(&caller) = callers.last() {
            self_times[caller] -= time;
        }
        callers.push(index);
    }
    self_times
}
