//! Counters of the host and of the device.

mod dcmi;
pub mod device;
pub mod host;

use foldhash::HashMap;
use tracer_analysis::model::{CounterValue, Name, SECOND, Sample, Time};

/// Turns levels and running totals into readings.
#[derive(Default)]
struct Meter {
    now: Time,
    totals: HashMap<Name, (Time, f64)>,
    samples: Vec<Sample>,
}

impl Meter {
    fn level(&mut self, counter: impl Into<Name>, value: Option<f64>) {
        self.samples
            .extend(value.map(|value| reading(counter.into(), self.now, value)));
    }

    /// A total's growth in a second. One that has gone down has been reset.
    fn rate(&mut self, counter: impl Into<Name>, total: Option<f64>) {
        let (Some(total), counter) = (total, counter.into()) else {
            return;
        };
        if let Some((then, before)) = self.totals.insert(counter.clone(), (self.now, total)) {
            let rate = (total - before) * SECOND as f64 / (self.now - then) as f64;
            self.samples
                .extend((rate >= 0.0 && rate.is_finite()).then(|| reading(counter, then, rate)));
        }
    }

    /// The percentage of the time that a total of nanoseconds grows by.
    fn share(&mut self, counter: impl Into<Name>, total: Option<Time>) {
        self.rate(counter, total.map(|total| 100.0 * total as f64 / SECOND as f64));
    }
}

fn reading(counter: Name, time: Time, value: f64) -> Sample {
    Sample::Reading(CounterValue {
        counter,
        time,
        value: (value * 1e3).round() / 1e3,
    })
}
