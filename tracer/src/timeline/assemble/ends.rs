//! Applies [`super::cut`] to the launches that wait to be sealed.

use super::cut::{self, Fingerprint, TAIL};
use super::launches::{Launch, Launches};
use super::window::Span;
use crate::timeline::{MILLISECOND, Time};

/// How long after a step's end its queue thread may still be launching its kernels.
pub const QUEUE_LAG: Time = 100 * MILLISECOND;
/// How many later steps are asked where they ended.
const LOOKAHEAD: usize = 8;

#[derive(Default)]
pub struct Ends {
    /// The last launches that were sealed.
    sealed: Vec<Fingerprint>,
    /// The launches that closed the last sealed step.
    closing_tail: Vec<Fingerprint>,
}

impl Ends {
    /// Moves into `span` the launches that its step's queue made after the step had ended.
    pub fn place<'a>(
        &mut self,
        span: &Span,
        later: impl Iterator<Item = &'a Span> + Clone,
        launches: &mut Launches,
    ) {
        let by_time = |from, to| launches.issued_in(from, to).filter(|launch| launch.is_placed_by_time());
        let fingerprint = |launch| launches.fingerprint(launch).unwrap_or(0);
        let mut sequence = std::mem::take(&mut self.sealed);
        let first = sequence.len();
        sequence.extend(by_time(Time::MIN, span.end).map(fingerprint));
        let mut end = sequence.len();

        if let Some(stepping_thread) = span.ended_by {
            let next_end = later.clone().next().map(|next| next.end);
            let is_queued = |launch: &&Launch| launch.record.tid != stepping_thread;
            let until = next_end.unwrap_or(Time::MAX).min(span.end + QUEUE_LAG);
            let after: Vec<&Launch> = by_time(span.end, until).take_while(is_queued).collect();
            sequence.extend(after.iter().copied().map(fingerprint));

            let tail_of = |step: &Span| {
                let mut tail: Vec<_> =
                    by_time(Time::MIN, step.end).rev().take(TAIL).map(fingerprint).collect();
                tail.reverse();
                tail
            };
            let later_tails = later.filter(|span| span.ended_by.is_some()).take(LOOKAHEAD).map(tail_of);
            let tails: Vec<_> = later_tails.chain([self.closing_tail.clone()]).collect();
            // A span before the window may be a fragment, so the next one can be the better measure of a step.
            let step_length =
                (end - first).max(next_end.map_or(0, |next_end| by_time(span.end, next_end).count()));
            let overhang = cut::overhang(&sequence, end, after.len().min(step_length / 3), &tails);

            let moved: Vec<u64> = after[..overhang].iter().map(|launch| launch.record.id).collect();
            moved.into_iter().for_each(|id| launches.move_to(id, span.end - 1));
            end += overhang;
            self.closing_tail = sequence[end.saturating_sub(TAIL)..end].to_vec();
        }
        self.sealed = sequence[end.saturating_sub(16 * TAIL)..end].to_vec();
    }
}
