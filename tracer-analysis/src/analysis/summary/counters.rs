//! What is kept of a rank's counters.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::{Name, StepData, counter};

const MAX_COUNTERS: usize = 256;
/// The clock of an AI Core that has no work.
const IDLE_MEGAHERTZ: f64 = 800.0;

#[derive(Debug, Default, Serialize)]
pub struct Counters(BTreeMap<Name, Spread>);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub min: f64,
    pub max: f64,
    /// The time over which the mean is.
    #[serde(skip)]
    weight: f64,
}

impl Counters {
    /// A counter's readings stand together, and each holds until the next.
    pub fn add(&mut self, unit: &StepData) {
        for readings in unit.counter_values.chunk_by(|a, b| a.counter == b.counter) {
            let ends = readings[1..].iter().map(|it| it.time).chain([unit.end]);
            for (it, end) in readings.iter().zip(ends).filter(|(it, _)| it.value.is_finite()) {
                let is_full = self.0.len() >= MAX_COUNTERS && !self.0.contains_key(&it.counter);
                if is_full || (it.counter == counter::CLOCK && it.value == IDLE_MEGAHERTZ) {
                    continue;
                }
                let (value, weight) = (it.value, (end - it.time).max(1) as f64);
                let sum = self.0.entry(it.counter.clone()).or_insert(Spread {
                    mean: value,
                    min: value,
                    max: value,
                    weight: 0.0,
                });
                let mean = sum.mean + (value - sum.mean) * weight / (sum.weight + weight);
                *sum = Spread {
                    mean,
                    min: sum.min.min(value),
                    max: sum.max.max(value),
                    weight: sum.weight + weight,
                };
            }
        }
    }

    pub fn get(&self, name: &Name) -> Option<Spread> {
        self.0.get(name).copied()
    }

    /// The launching thread that waits longest for a core, and for which share of the time.
    pub fn run_queue(&self) -> Option<(&str, f64)> {
        let threads = self
            .0
            .iter()
            .filter_map(|(name, it)| Some((name.strip_prefix(counter::RUN_QUEUE)?, it.mean / 100.0)));
        threads.max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The kernel sums it over the cores, so it can be more than all the time.
    pub fn throttled(&self) -> Option<f64> {
        self.get(&counter::THROTTLED).map(|it| (it.mean / 100.0).min(1.0))
    }
}
