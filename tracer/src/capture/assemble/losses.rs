//! Remembers how many events the sources dropped, and when.
//!
//! No count is ever forgotten. When the list is full, its oldest entries are merged, so only their times
//! become vague.

use tracer_analysis::model::event::{Loss, LossSource};
use tracer_analysis::model::{Category, Slice, Time, Track, key};

const MAX_LOSSES: usize = 4096;

/// The losses of one capture, oldest first.
#[derive(Default)]
pub struct LossLog {
    losses: Vec<Loss>,
}

impl LossLog {
    /// Losses of one source that touch in time become one.
    pub fn add(&mut self, loss: Loss) {
        let previous = self
            .losses
            .iter_mut()
            .rev()
            .find(|earlier| earlier.source == loss.source);
        match previous {
            Some(previous) if previous.to >= loss.from => {
                previous.count += loss.count;
                previous.to = loss.to;
            }
            _ => self.losses.push(loss),
        }
        if self.losses.len() > MAX_LOSSES {
            self.merge_oldest();
        }
    }

    fn merge_oldest(&mut self) {
        let oldest = self.losses.remove(0);
        match self.losses.iter_mut().find(|next| next.source == oldest.source) {
            Some(next) => {
                next.count += oldest.count;
                next.from = oldest.from;
            }
            // It is the only loss of its source. It moves back in the list, so that others are merged next
            // time.
            None => self.losses.insert(MAX_LOSSES / 2, oldest),
        }
    }

    fn during(&self, start: Time, end: Time) -> impl Iterator<Item = &Loss> {
        self.losses
            .iter()
            .filter(move |loss| loss.from < end && loss.to >= start)
    }

    /// How many events `source` may have dropped between two times.
    pub fn count(&self, source: LossSource, start: Time, end: Time) -> u64 {
        self.during(start, end)
            .filter(|loss| loss.source == source)
            .map(|loss| loss.count)
            .sum()
    }

    /// The slices that show the losses between two times in the trace.
    pub fn slices(&self, start: Time, end: Time) -> impl Iterator<Item = Slice> {
        self.during(start, end).map(move |loss| {
            let name = match loss.source {
                LossSource::Probes => "probe events lost",
                LossSource::Agent => "MSPTI records lost",
            };
            let from = loss.from.max(start);
            let to = loss.to.min(end);
            let mut slice = Slice::new(Category::Health, name.into(), Track::Health, from, to);
            slice.set(key::COUNT, loss.count);
            slice
        })
    }
}
