//! The device's memory, as the allocator was seen to hold it.

use serde::Serialize;

use crate::model::{Slice, StepData, Time, Track, Value, counter, key, memory};

/// In bytes. The peaks are of samples, so only the job's own is exact.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Memory {
    #[serde(rename = "allocated_before_bytes")]
    pub before: Option<u64>,
    #[serde(rename = "peak_allocated_bytes")]
    pub peak_allocated: Option<u64>,
    #[serde(rename = "peak_reserved_bytes")]
    pub peak_reserved: Option<u64>,
    /// Since the job started, or last reset it.
    #[serde(rename = "jobs_own_peak_bytes")]
    pub most_ever: Option<u64>,
    /// The share of the reserved memory that was free, in blocks that cannot be given back, when most was allocated.
    pub fragmentation: Option<f64>,
    /// At that time, or near it.
    pub largest: Vec<Block>,
    #[serde(skip)]
    listed_at: Time,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Block {
    pub bytes: u64,
    /// It was there when recording began.
    pub earlier: bool,
}

impl Memory {
    pub fn add(&mut self, unit: &StepData) {
        for (_, [allocated, reserved, split, most_ever]) in samples(unit) {
            if allocated > self.peak_allocated {
                self.fragmentation = split
                    .zip(reserved)
                    .map(|(split, reserved)| split as f64 / reserved.max(1) as f64);
            }
            (self.peak_allocated, self.peak_reserved) = (
                self.peak_allocated.max(allocated),
                self.peak_reserved.max(reserved),
            );
            self.most_ever = self.most_ever.max(most_ever);
        }
    }

    pub fn add_landmark(&mut self, slice: &Slice) {
        let Some(bytes) = slice
            .number(key::BYTES)
            .filter(|_| slice.track == Track::Other(memory::TRACK))
        else {
            return;
        };
        if slice.name == memory::BEFORE {
            self.before = Some(bytes as u64);
        } else if slice.start >= self.listed_at && self.largest.len() < 1024 {
            self.largest.retain(|_| slice.start == self.listed_at);
            self.listed_at = slice.start;
            self.largest.push(Block {
                bytes: bytes as u64,
                earlier: slice.arg(key::EARLIER) == Some(&Value::Flag(true)),
            });
            self.largest.sort_by_key(|it| std::cmp::Reverse(it.bytes));
        }
    }
}

/// Each sample's time, and its bytes: allocated, reserved, free in split blocks, and the job's own peak.
pub fn samples(unit: &StepData) -> impl Iterator<Item = (Time, [Option<u64>; 4])> {
    let mut series = [
        counter::ALLOCATED,
        counter::RESERVED,
        counter::SPLIT,
        counter::MAX_EVER,
    ]
    .map(|name| unit.counter_values.iter().filter(move |it| it.counter == name));
    std::iter::from_fn(move || {
        let readings = series.each_mut().map(Iterator::next);
        Some((
            readings[0]?.time,
            readings.map(|it| Some((it?.value * memory::MEBIBYTE) as u64)),
        ))
    })
}
