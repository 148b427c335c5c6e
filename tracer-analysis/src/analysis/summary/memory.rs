//! What the samples of the framework's allocator show about the device's memory.

use std::cmp::Reverse;

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Serialize;

use super::kept_memory::KeptMemory;
use crate::model::{Slice, StepData, Time, Track, Value, counter, key, memory};

const MAX_BLOCKS: usize = 1024;

/// The use of one rank's device memory, in bytes. The peaks come from samples, so only the job's own peak is exact.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default, Serialize)]
pub struct DeviceMemory {
    /// The memory that was already allocated when recording began.
    #[serde(rename = "allocated_before_bytes")]
    pub before: Option<u64>,
    /// The most memory that tensors were seen to use.
    #[serde(rename = "peak_allocated_bytes")]
    pub peak_allocated: Option<u64>,
    /// The most memory that the allocator was seen to hold.
    #[serde(rename = "peak_reserved_bytes")]
    pub peak_reserved: Option<u64>,
    /// The allocator's own record of its peak, since the job started or last reset it.
    #[serde(rename = "jobs_own_peak_bytes")]
    pub job_peak: Option<u64>,
    /// At the peak of allocated memory, the share of the reserved memory that was free but could not be returned.
    pub fragmentation: Option<f64>,
    /// The largest blocks at that peak or near it, with the largest first.
    pub largest: Vec<Block>,
    /// The lines whose allocations stay from step to step.
    #[serde(flatten)]
    pub kept: KeptMemory,
    /// The time at which these blocks were listed.
    #[serde(skip)]
    listed_at: Time,
}

/// One allocated block of device memory.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Serialize)]
pub struct Block {
    /// The size of the block.
    pub bytes: u64,
    /// The block was allocated before recording began.
    pub earlier: bool,
}

impl DeviceMemory {
    /// Adds the memory counters of a step.
    pub fn add(&mut self, step: &StepData) {
        for (_, [allocated, reserved, split, own_peak]) in samples(step) {
            if allocated > self.peak_allocated {
                self.peak_allocated = allocated;
                self.fragmentation = split
                    .zip(reserved)
                    .map(|(split, reserved)| split as f64 / reserved.max(1) as f64);
            }
            self.peak_reserved = self.peak_reserved.max(reserved);
            self.job_peak = self.job_peak.max(own_peak);
        }
    }

    /// Adds a slice if it is on the memory track. A newer list of blocks replaces an older one.
    pub fn add_slice(&mut self, slice: &Slice) {
        if slice.track != Track::Other(memory::TRACK) {
            return;
        }
        self.kept.add_slice(slice);
        let Some(bytes) = slice.number(key::BYTES) else {
            return;
        };
        if slice.name == memory::BEFORE {
            self.before = Some(bytes as u64);
        } else if slice.name == memory::BLOCK
            && slice.start >= self.listed_at
            && self.largest.len() < MAX_BLOCKS
        {
            if slice.start > self.listed_at {
                self.largest.clear();
                self.listed_at = slice.start;
            }
            let earlier = slice.arg(key::EARLIER) == Some(&Value::Flag(true));
            self.largest.push(Block {
                bytes: bytes as u64,
                earlier,
            });
            self.largest.sort_by_key(|block| Reverse(block.bytes));
        }
    }
}

/// The samples of the allocator in a step, each as `(time, [allocated, reserved, free in split blocks, job's peak])`.
///
/// The values are in bytes.
pub fn samples(step: &StepData) -> impl Iterator<Item = (Time, [Option<u64>; 4])> {
    let counters = [
        counter::ALLOCATED,
        counter::RESERVED,
        counter::SPLIT,
        counter::JOB_PEAK,
    ];
    let mut series = counters.map(|name| {
        step.counter_values
            .iter()
            .filter(move |value| value.counter == name)
    });
    std::iter::from_fn(move || {
        let readings = series.each_mut().map(Iterator::next);
        let time = readings[0]?.time;
        let bytes = readings.map(|reading| Some((reading?.value * memory::MEBIBYTE) as u64));
        Some((time, bytes))
    })
}
