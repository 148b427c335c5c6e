//! Remembers how long a rank's recent steps took, to say what is usual for the next one.
//!
//! A server's step is compared only with those whose batches are like its own.

use std::collections::{BTreeMap, VecDeque};

use tracer_analysis::model::Time;
use tracer_analysis::model::serving::{Batch, BatchClass};

/// The median is taken over this many of the newest steps of a class.
const MAX_STEPS: usize = 64;
const MIN_STEPS: usize = 4;

/// The times of the newest steps. A training step has no batch, so all of them are in one class.
#[derive(Default)]
pub(super) struct UsualTimes {
    by_class: BTreeMap<Option<BatchClass>, VecDeque<TimedStep>>,
}

#[derive(Clone, Copy)]
struct TimedStep {
    time: Time,
    size: Option<u32>,
}

impl UsualTimes {
    pub fn add(&mut self, batch: Option<Batch>, time: Time) {
        let steps = self.by_class.entry(batch.map(Batch::class)).or_default();
        if steps.len() == MAX_STEPS {
            steps.pop_front();
        }
        let size = batch.and_then(Batch::size);
        steps.push_back(TimedStep { time, size });
    }

    /// The median time of the steps like this one. Returns `None` until there are enough of them.
    ///
    /// If the batch is larger than that of the median step, the time is scaled up with it.
    pub fn median_for(&self, batch: Option<Batch>) -> Option<Time> {
        let steps = self.by_class.get(&batch.map(Batch::class))?;
        if steps.len() < MIN_STEPS {
            return None;
        }
        let mut steps = Vec::from(steps.clone());
        let middle = (steps.len() - 1) / 2;
        let (_, median, _) = steps.select_nth_unstable_by_key(middle, |step| step.time);
        Some(match batch.and_then(Batch::size).zip(median.size) {
            Some((size, usual_size)) if size > usual_size => {
                (median.time as f64 * f64::from(size) / f64::from(usual_size.max(1))) as Time
            }
            _ => median.time,
        })
    }
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::serving::BatchKind;

    use super::*;

    #[test]
    fn a_step_is_compared_with_those_of_its_kind_and_size() {
        let batch = |kind, size| {
            Some(Batch {
                kind,
                requests: Some(size),
                tokens: Some(size),
            })
        };
        let mut times = UsualTimes::default();
        for _ in 0..MIN_STEPS {
            times.add(batch(BatchKind::Decode, 300), 10);
            times.add(batch(BatchKind::Prefill, 300), 60);
        }

        assert_eq!(times.median_for(batch(BatchKind::Decode, 290)), Some(10));
        assert_eq!(times.median_for(batch(BatchKind::Prefill, 300)), Some(60));
        assert_eq!(times.median_for(batch(BatchKind::Prefill, 500)), Some(100));
        assert_eq!(times.median_for(batch(BatchKind::Prefill, 4000)), None);
        assert_eq!(times.median_for(batch(BatchKind::Mixed, 300)), None);
    }
}
