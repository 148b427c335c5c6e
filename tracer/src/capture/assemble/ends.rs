//! Places a step's end among the launches that wait to be sealed: by what probes saw of the queue, or by [`super::cut`].

use tracer_analysis::model::Time;

use super::cut::{self, Fingerprint, TAIL, UNKNOWN};
use super::launches::{Launch, Launches};
use super::passes::Pass;
use super::window::Span;

/// How many launches are remembered before an end: more than an optimizer makes.
const HISTORY: usize = 8192;
/// With no known end, this many later steps are asked where they ended.
pub const LOOKAHEAD: usize = 8;
/// After this many steps that closed alike, the next is expected to.
const FEWEST_ALIKE: usize = 3;

#[derive(Default)]
pub struct Ends {
    /// The last launches that were sealed.
    sealed: Vec<Fingerprint>,
    /// The launches that led up to the last step's end that probes saw exactly.
    known: Vec<Fingerprint>,
    /// The launches that closed the last sealed step.
    closing_tail: Vec<Fingerprint>,
    /// How many launches that step had, or as many of them as were seen.
    step_length: usize,
    /// The first launches of the last step whose start was sure, and whether the next one's is.
    opening: Vec<Fingerprint>,
    was_sure: bool,
    /// The operators that closed the last step that was followed, and how many such steps there have been.
    closing: Option<u64>,
    followed: usize,
    /// Not all of those closed alike.
    pub differ: bool,
}

/// What the probes tell of the task queue at a span's end.
pub struct QueueAtEnd {
    /// It had launched all of the span's kernels by this time, as far as can be known.
    pub passed_by: Time,
    /// Each operator was followed through it.
    pub was_followed: bool,
    /// The one thread that runs it, and how that passed the end.
    pub pass: Option<(u32, Pass)>,
    /// When the step after it ended.
    pub next_end: Time,
}

/// The launches round a span's end, in order.
struct Run {
    fingerprints: Vec<Fingerprint>,
    /// Where the span's own begin, and where they end if time alone decides.
    first: usize,
    by_time: usize,
    /// The times of those that follow, which the queue may have held at the end.
    later: Vec<Time>,
    /// How many of those come before the next step's end.
    before_next_end: usize,
}

fn kernels(launches: &Launches, from: Time, to: Time) -> impl DoubleEndedIterator<Item = &Launch> {
    launches
        .issued_in(from, to)
        .filter(|launch| !launch.is_collective)
}

fn fingerprint(launches: &Launches, launch: &Launch) -> Fingerprint {
    launches.fingerprint(launch).unwrap_or(UNKNOWN)
}

/// Whether it may have been asked for earlier than its time says.
fn is_queued(launch: &Launch, span: &Span) -> bool {
    Some(launch.record.tid) != span.ended_by && launch.is_placed_by_time()
}

/// Moves back the late launches of operators that no probe saw leave the queue. Those of the others are in their steps
/// already. Returns whether it is sure which these are.
fn place_unseen(span: &Span, consumer: u32, pass: Pass, launches: &mut Launches) -> bool {
    let is_unseen = |launch: &Launch| launch.record.tid == consumer && is_queued(launch, span);
    let unseen: Vec<Time> = kernels(launches, pass.since, pass.at)
        .filter(|it| is_unseen(it))
        .map(|it| it.issued)
        .collect();
    let next_steps = match (pass.unseen_before, pass.unseen_after) {
        (0, 1..) => unseen.len(),
        (_, after) => after.min(unseen.len()),
    };
    let until = unseen.get(unseen.len() - next_steps).copied().unwrap_or(pass.at);
    launches.move_back(span.end, until, is_unseen);
    pass.unseen_before == 0
        || pass.unseen_after == 0
        || unseen.len() == pass.unseen_before + pass.unseen_after
}

impl Ends {
    /// A step has ended, all of whose closing operators were seen to be enqueued.
    pub fn step_closed(&mut self, closing: u64) {
        self.differ |= self
            .closing
            .replace(closing)
            .is_some_and(|before| before != closing);
        self.followed += 1;
    }

    pub fn have_been_alike(&self) -> bool {
        self.followed >= FEWEST_ALIKE && !self.differ
    }

    /// Moves into `span` the launches that its step's queue made after the step had ended.
    /// Returns whether its end is sure.
    pub fn place<'a>(
        &mut self,
        span: &Span,
        queue: QueueAtEnd,
        later_spans: impl Iterator<Item = &'a Span>,
        launches: &mut Launches,
    ) -> bool {
        let pass = queue
            .pass
            .filter(|_| queue.was_followed && span.ended_by.is_some());
        let seen = pass.map(|(consumer, pass)| place_unseen(span, consumer, pass, launches));
        let run = self.gather(
            span,
            if seen.is_some() { span.end } else { queue.passed_by },
            queue.next_end,
            launches,
        );
        let last = kernels(launches, Time::MIN, span.end).next_back();
        let (end, is_sure) = if span.ended_by.is_none() {
            (run.by_time, true)
        } else if seen.is_none() && (!run.later.is_empty() || last.is_some_and(|last| is_queued(last, span)))
        {
            self.recognise(&run, span, launches).unwrap_or_else(|| {
                (
                    self.guess(&run, later_spans, launches),
                    run.later.is_empty() && self.known.is_empty(),
                )
            })
        } else {
            if queue.was_followed && (seen.is_some() || last.is_some_and(|last| !last.is_placed_by_time())) {
                let length = (run.by_time - run.first).clamp(TAIL, HISTORY);
                self.known = run.fingerprints[run.by_time.saturating_sub(length)..].to_vec();
            }
            (run.by_time, seen.unwrap_or(true))
        };

        if let Some(until) = run.later[..end - run.by_time].last() {
            launches.move_back(span.end, until + 1, |_| true);
        }
        if std::mem::replace(&mut self.was_sure, is_sure && span.ended_by.is_some()) && end > run.first {
            self.opening = run.fingerprints[run.first..end.min(run.first + TAIL)].to_vec();
        }
        self.remember(span, run, end);
        is_sure
    }

    fn gather(&mut self, span: &Span, passed_by: Time, next_end: Time, launches: &Launches) -> Run {
        let mut fingerprints = std::mem::take(&mut self.sealed);
        let first = fingerprints.len();
        // Some have the times of their enqueues and some their own, so only the ids are in the order of launch.
        let mut own: Vec<_> = kernels(launches, Time::MIN, span.end)
            .map(|it| (it.record.id, fingerprint(launches, it)))
            .collect();
        own.sort_unstable();
        fingerprints.extend(own.into_iter().map(|(_, fingerprint)| fingerprint));
        let by_time = fingerprints.len();

        // A step that ends unlike the others must not be taken to reach to the end of the next.
        let reach = first + self.step_length + self.step_length / 2;
        let mut later = Vec::new();
        for launch in kernels(launches, span.end, passed_by).take_while(|launch| is_queued(launch, span)) {
            if launch.issued >= next_end && fingerprints.len() >= reach {
                break;
            }
            fingerprints.push(fingerprint(launches, launch));
            later.push(launch.issued);
        }
        let before_next_end = later.partition_point(|issued| *issued < next_end);
        Run {
            fingerprints,
            first,
            by_time,
            later,
            before_next_end,
        }
    }

    /// Where the run closes as the known step did, or opens as it did, and whether that is clear.
    fn recognise(&self, run: &Run, span: &Span, launches: &Launches) -> Option<(usize, bool)> {
        let half_a_step = self.step_length.max(run.by_time - run.first) / 2;
        let from = run.by_time.max(run.first + 1);
        let by_closing = cut::end_nearly_like(&run.fingerprints, from, &self.known, half_a_step);
        if self.known.is_empty() || (!self.differ && by_closing.is_some_and(|(_, is_clear)| is_clear)) {
            return by_closing;
        }
        let after = kernels(launches, span.end, Time::MAX).take(run.later.len() + TAIL);
        let after: Vec<_> = after.map(|launch| fingerprint(launches, launch)).collect();
        let by_opening = cut::start_like(&after, 0..=run.later.len(), &self.opening);
        by_opening
            .map(|start| (run.by_time + start, true))
            .or(by_closing.map(|(end, _)| (end, run.later.is_empty())))
    }

    /// Where it closes as the neighbouring step did whose queue lagged least.
    fn guess<'a>(
        &self,
        run: &Run,
        later_spans: impl Iterator<Item = &'a Span>,
        launches: &Launches,
    ) -> usize {
        let tail_of = |step: &Span| {
            let backwards = kernels(launches, Time::MIN, step.end).rev().take(TAIL);
            let mut tail: Vec<_> = backwards.map(|launch| fingerprint(launches, launch)).collect();
            tail.reverse();
            tail
        };
        let later_tails = later_spans
            .filter(|span| span.ended_by.is_some())
            .take(LOOKAHEAD)
            .map(tail_of);
        let tails: Vec<_> = later_tails.chain([self.closing_tail.clone()]).collect();
        // A span before the window may be a fragment, so the next one can be the better measure of a step.
        let step_length = (run.by_time - run.first)
            .max(run.before_next_end)
            .max(self.step_length);
        let limit = run.before_next_end.min(step_length / 3);
        run.by_time + cut::overhang(&run.fingerprints, run.by_time, limit, &tails)
    }

    fn remember(
        &mut self,
        span: &Span,
        Run {
            mut fingerprints,
            first,
            ..
        }: Run,
        end: usize,
    ) {
        if span.ended_by.is_some() {
            self.step_length = end - first;
            self.closing_tail = fingerprints[end.saturating_sub(TAIL)..end].to_vec();
        }
        fingerprints.truncate(end);
        fingerprints.drain(..end.saturating_sub(self.known.len().max(16 * TAIL)));
        self.sealed = fingerprints;
    }
}
