//! Turns the numbers that are read from counters into samples.

use foldhash::HashMap;
use tracer_analysis::model::{CounterValue, Name, SECOND, Sample, Time};

/// A running total as it was last read.
struct Total {
    time: Time,
    value: f64,
}

/// Collects one round of samples, and remembers running totals between rounds. A value of `None` gives no sample.
#[derive(Default)]
pub struct CounterRecorder {
    now: Time,
    totals: HashMap<Name, Total>,
    samples: Vec<Sample>,
}

impl CounterRecorder {
    pub fn start_round(&mut self, now: Time) {
        self.now = now;
    }

    pub fn take_samples(&mut self) -> Vec<Sample> {
        std::mem::take(&mut self.samples)
    }

    /// Records a value as it is.
    pub fn level(&mut self, counter: impl Into<Name>, value: Option<f64>) {
        if let Some(value) = value {
            self.samples.push(reading(counter.into(), self.now, value));
        }
    }

    /// Records how much a total has grown per second since the last round. A total that has gone down has been reset.
    pub fn rate(&mut self, counter: impl Into<Name>, total: Option<f64>) {
        let Some(value) = total else { return };
        let counter = counter.into();
        let Some(before) = self.totals.insert(
            counter.clone(),
            Total {
                time: self.now,
                value,
            },
        ) else {
            return;
        };
        let rate = (value - before.value) * SECOND as f64 / (self.now - before.time) as f64;
        if rate >= 0.0 && rate.is_finite() {
            self.samples.push(reading(counter, before.time, rate));
        }
    }

    /// Records the growth of a total of nanoseconds, as a percentage of the time that has passed.
    pub fn share(&mut self, counter: impl Into<Name>, total: Option<Time>) {
        self.rate(counter, total.map(|total| 100.0 * total as f64 / SECOND as f64));
    }
}

/// A sample with its value rounded to three decimals.
fn reading(counter: Name, time: Time, value: f64) -> Sample {
    Sample::Reading(CounterValue {
        counter,
        time,
        value: (value * 1e3).round() / 1e3,
    })
}
