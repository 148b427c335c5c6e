//! What the sources dropped, and when.

use tracer_analysis::model::event::{Loss, Source};
use tracer_analysis::model::{Category, Slice, Time, Track, key};

/// Beyond this many, the oldest become one.
const MAX_APART: usize = 4096;

#[derive(Default)]
pub struct Losses(Vec<Loss>);

impl Losses {
    /// Losses of one source that touch become one.
    pub fn add(&mut self, loss: Loss) {
        match self
            .0
            .iter_mut()
            .rev()
            .find(|earlier| earlier.source == loss.source)
        {
            Some(earlier) if earlier.to >= loss.from => {
                (earlier.count, earlier.to) = (earlier.count + loss.count, loss.to)
            }
            _ => self.0.push(loss),
        }
        if self.0.len() > MAX_APART {
            let oldest = self.0.remove(0);
            match self.0.iter_mut().find(|next| next.source == oldest.source) {
                Some(next) => (next.count, next.from) = (next.count + oldest.count, oldest.from),
                None => self.0.insert(MAX_APART / 2, oldest),
            }
        }
    }

    fn during(&self, start: Time, end: Time) -> impl Iterator<Item = &Loss> {
        self.0
            .iter()
            .filter(move |loss| loss.from < end && loss.to >= start)
    }

    /// How many events `source` may have dropped between two times.
    pub fn count(&self, source: Source, start: Time, end: Time) -> u64 {
        self.during(start, end)
            .filter(|loss| loss.source == source)
            .map(|loss| loss.count)
            .sum()
    }

    pub fn slices(&self, start: Time, end: Time) -> impl Iterator<Item = Slice> {
        self.during(start, end).map(move |loss| {
            let name = match loss.source {
                Source::Probes => "probe events lost",
                Source::Agent => "MSPTI records lost",
            };
            let mut slice = Slice::new(
                Category::Health,
                name.into(),
                Track::Health,
                loss.from.max(start),
                loss.to.min(end),
            );
            slice.set(key::COUNT, loss.count);
            slice
        })
    }
}
