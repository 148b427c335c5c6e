//! What is kept of a rank's counters.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Serialize;

use super::competitors::{self, CoreUse};
use crate::model::{CounterValue, Name, StepData, Time, counter};

const MAX_COUNTERS: usize = 256;
/// The frequency of an AI Core that has no work. Such a value is ignored.
const IDLE_MEGAHERTZ: f64 = 800.0;

/// The statistics of each of a rank's counters.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default, Serialize)]
pub struct Counters(BTreeMap<Name, CounterStatistics>);

/// The mean and the extremes of one counter.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Serialize)]
pub(in crate::analysis) struct CounterStatistics {
    /// The mean, in which each value is weighted by how long it held.
    pub mean: f64,
    pub min: f64,
    pub max: f64,
    /// The total time of the values.
    #[serde(skip)]
    weight: f64,
}

/// How long a thread waits for a CPU core.
pub(in crate::analysis) struct RunQueueWait<'a> {
    pub thread: &'a str,
    /// The share of the time in which it waits.
    pub share: f64,
}

impl Counters {
    pub(super) fn add(&mut self, step: &StepData) {
        for readings in step
            .counter_values
            .chunk_by(|one, next| one.counter == next.counter)
        {
            let ends = readings[1..].iter().map(|next| next.time).chain([step.end]);
            for (reading, end) in readings.iter().zip(ends) {
                self.add_reading(reading, end);
            }
        }
    }

    /// Adds a value that holds until `end`.
    fn add_reading(&mut self, reading: &CounterValue, end: Time) {
        let value = reading.value;
        let is_full = self.0.len() >= MAX_COUNTERS && !self.0.contains_key(&reading.counter);
        let is_idle_clock = reading.counter == counter::CLOCK && value == IDLE_MEGAHERTZ;
        if is_full || is_idle_clock || !value.is_finite() {
            return;
        }
        let empty = CounterStatistics {
            mean: value,
            min: value,
            max: value,
            weight: 0.0,
        };
        let statistics = self.0.entry(reading.counter.clone()).or_insert(empty);
        let weight = (end - reading.time).max(1) as f64;
        statistics.weight += weight;
        statistics.mean += (value - statistics.mean) * weight / statistics.weight;
        statistics.min = statistics.min.min(value);
        statistics.max = statistics.max.max(value);
    }

    pub(in crate::analysis) fn get(&self, name: &Name) -> Option<CounterStatistics> {
        self.0.get(name).copied()
    }

    /// The wait for a core of each launching thread.
    pub(in crate::analysis) fn run_queue_waits(&self) -> impl Iterator<Item = RunQueueWait<'_>> {
        self.0.iter().filter_map(|(name, statistics)| {
            let thread = name.strip_prefix(counter::RUN_QUEUE)?;
            Some(RunQueueWait {
                thread,
                share: statistics.mean / 100.0,
            })
        })
    }

    /// The wait of the launching thread that waits longest for a core.
    pub(in crate::analysis) fn worst_run_queue_wait(&self) -> Option<RunQueueWait<'_>> {
        self.run_queue_waits()
            .max_by(|one, other| one.share.total_cmp(&other.share))
    }

    /// A sentence that names the processes that use the core for which a launching thread waits, if any were found.
    pub(in crate::analysis) fn describe_competitors(&self) -> Option<String> {
        // A competitor's counter exists only while it is watched, so totals are compared, and not means.
        let totals = |prefix| {
            self.0.iter().filter_map(move |(name, statistics)| {
                Some((name.strip_prefix(prefix)?, statistics.mean * statistics.weight))
            })
        };
        let waited = totals(counter::RUN_QUEUE)
            .map(|(_, total)| total)
            .reduce(f64::max)?;
        let uses = totals(counter::COMPETITOR).filter_map(|(process, total)| {
            let (pid, name) = process.split_once(' ')?;
            Some(CoreUse {
                pid,
                name,
                share_of_wait: total / waited.max(1.0),
            })
        });
        competitors::describe(uses.collect())
    }

    /// The share of the time in which the job's cgroup is throttled.
    pub(in crate::analysis) fn throttled_share(&self) -> Option<f64> {
        // The kernel sums the time over all cores, so the counter can exceed 100%.
        Some((self.get(&counter::THROTTLED)?.mean / 100.0).min(1.0))
    }
}
