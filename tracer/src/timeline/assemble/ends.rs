//! Applies [`super::cut`] to the launches that wait to be sealed.

use super::cut::{self, Fingerprint, TAIL, UNKNOWN};
use super::launches::{Launch, Launches};
use super::window::Span;
use crate::timeline::{MILLISECOND, Time};

/// How long after a step's end its queue thread may still be launching its kernels.
pub const QUEUE_LAG: Time = 100 * MILLISECOND;
/// How many launches are remembered before an end: more than an optimizer makes.
const HISTORY: usize = 8192;
/// With no known end, this many later steps are asked where they ended.
const LOOKAHEAD: usize = 8;

pub struct Ends {
    /// The last launches that were sealed.
    sealed: Vec<Fingerprint>,
    /// The launches that led up to the last step's end that probes saw exactly.
    known: Vec<Fingerprint>,
    /// The launches that closed the last sealed step.
    closing_tail: Vec<Fingerprint>,
    /// How many launches that step had, or as many of them as were seen.
    step_length: usize,
    /// Whatever was enqueued before this time was seen to be.
    pub enqueues_seen_until: Time,
}

impl Ends {
    pub fn new() -> Self {
        Self {
            sealed: Vec::new(),
            known: Vec::new(),
            closing_tail: Vec::new(),
            step_length: 0,
            enqueues_seen_until: Time::MAX,
        }
    }

    /// Moves into `span` the launches that its step's queue made after the step had ended.
    /// Returns whether its end is sure.
    pub fn place<'a>(
        &mut self,
        span: &Span,
        later: impl Iterator<Item = &'a Span> + Clone,
        launches: &mut Launches,
    ) -> bool {
        let kernels = |from, to| launches.issued_in(from, to).filter(|launch| !launch.is_collective);
        let fingerprint = |launch| launches.fingerprint(launch).unwrap_or(UNKNOWN);
        let mut sequence = std::mem::take(&mut self.sealed);
        let first = sequence.len();
        sequence.extend(kernels(Time::MIN, span.end).map(fingerprint));
        let by_time = sequence.len();

        let last = kernels(Time::MIN, span.end).next_back();
        let is_queued =
            |launch: &Launch| Some(launch.record.tid) != span.ended_by && launch.is_placed_by_time();
        // A step that ends unlike the others must not be taken to reach to the end of the next.
        let next_end = later.clone().next().map_or(Time::MAX, |next| next.end);
        let reach = (first + self.step_length + self.step_length / 2).saturating_sub(by_time);
        let queued =
            kernels(span.end, span.end + QUEUE_LAG).take_while(|launch| is_queued(launch)).enumerate();
        let after: Vec<&Launch> = queued
            .take_while(|(nth, launch)| launch.issued < next_end || *nth < reach)
            .map(|it| it.1)
            .collect();
        let (mut end, mut is_sure) = (by_time, true);
        if span.ended_by.is_some()
            && after.is_empty()
            && span.end <= self.enqueues_seen_until
            && last.is_some_and(|it| !it.is_placed_by_time())
        {
            self.known = sequence[by_time.saturating_sub((by_time - first).clamp(TAIL, HISTORY))..].to_vec();
        } else if span.ended_by.is_some() && (!after.is_empty() || last.is_some_and(is_queued)) {
            sequence.extend(after.iter().copied().map(fingerprint));
            let before_next_end = after.partition_point(|launch| launch.issued < next_end);
            let half_a_step = self.step_length.max(by_time - first) / 2;
            let found = cut::end_like(&sequence, by_time.max(first + 1), &self.known, half_a_step);
            is_sure = found.map_or(after.is_empty() && self.known.is_empty(), |(_, is_clear)| is_clear);
            end = found.map(|(end, _)| end).unwrap_or_else(|| {
                let tail_of = |step: &Span| {
                    let mut tail: Vec<_> =
                        kernels(Time::MIN, step.end).rev().take(TAIL).map(fingerprint).collect();
                    tail.reverse();
                    tail
                };
                let later_tails = later.filter(|span| span.ended_by.is_some()).take(LOOKAHEAD).map(tail_of);
                let tails: Vec<_> = later_tails.chain([self.closing_tail.clone()]).collect();
                // A span before the window may be a fragment, so the next one can be the better measure of a step.
                let limit = before_next_end.min((by_time - first).max(before_next_end) / 3);
                by_time + cut::overhang(&sequence, by_time, limit, &tails)
            });
        }

        if let Some(until) = after[..end - by_time].last().map(|launch| launch.issued) {
            let moved = launches.issued_in(span.end, until + 1).filter(|launch| launch.is_placed_by_time());
            for id in moved.map(|launch| launch.record.id).collect::<Vec<_>>() {
                launches.move_to(id, span.end - 1);
            }
        }
        if span.ended_by.is_some() {
            self.step_length = end - first;
            self.closing_tail = sequence[end.saturating_sub(TAIL)..end].to_vec();
        }
        sequence.truncate(end);
        sequence.drain(..end.saturating_sub(self.known.len().max(16 * TAIL)));
        self.sealed = sequence;
        is_sure
    }
}
