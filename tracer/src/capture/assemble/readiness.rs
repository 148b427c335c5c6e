//! When a span has all the records that it is going to get.

use tracer_analysis::model::{MICROSECOND, MILLISECOND, SECOND, Time};

use super::ends::LOOKAHEAD;
use super::window::{Span, SpanUse};
use super::{Assembler, Watermarks};

/// A unit waits this long after its end for the later steps that can help to place that end.
const HOLD: Time = 500 * MILLISECOND;
/// Records are waited for this long after a span's end, since a call can begin before it and end after it.
const MARGIN: Time = 100 * MILLISECOND;
/// With no sign that the task queue has passed a step's end, it is given this long, and twice its longest delay.
const QUEUE_PATIENCE: Time = SECOND;
/// By how much the times of launches and of probes may disagree.
const CLOCK_SLACK: Time = 50 * MICROSECOND;
/// With this many launches waiting, memory matters more than the device's late answers.
const MAX_PENDING_LAUNCHES: usize = 200_000;

impl Assembler {
    pub(super) fn first_span_is_ready(&self, marks: Watermarks) -> bool {
        let Some(first) = self.window.spans.front() else {
            return false;
        };
        if marks.probes < first.end + HOLD && self.window.spans.len() <= LOOKAHEAD + 1 {
            return false;
        }
        // The window's start is placed with the help of the end of its first step.
        let opens_window =
            first.ended_by.is_some() && first.use_ == SpanUse::Skip && Some(first.end) == self.window.start();
        let Some(span) = self.window.spans.get(usize::from(opens_window)) else {
            return false;
        };
        let patience = self.patience(span);
        self.is_settled(span, marks)
            || self.launches.newest_answered > span.end + patience
            || marks.probes > span.end + patience.max(5 * SECOND)
            || self.launches.pending() > MAX_PENDING_LAUNCHES
    }

    /// The time after which the task queue launches nothing more that was asked for in `span`.
    pub(super) fn queue_passed_by(&self, span: &Span) -> Time {
        let queue = &self.calls.queue;
        match queue.passes.passed_at(span.end) {
            _ if span.ended_by.is_none() || self.launches.is_untouched() => span.end,
            Some(passed_at) => passed_at + CLOCK_SLACK,
            None => span.end + QUEUE_PATIENCE + 2 * queue.longest_delay,
        }
    }

    /// Launches up to this time bear on `span`.
    fn reach(&self, span: &Span) -> Time {
        self.queue_passed_by(span).max(span.end + MARGIN)
    }

    /// The reach of a window that has closed, once the task queue has been seen to pass its end.
    pub(super) fn horizon(&self) -> Option<Time> {
        let last = self.window.spans.back().filter(|_| self.window.end().is_some())?;
        let queue = &self.calls.queue;
        let has_passed = last.ended_by.is_none() || queue.passes.passed_at(last.end).is_some();
        (has_passed && queue.has_passed(last.end)).then(|| self.reach(last))
    }

    fn is_settled(&self, span: &Span, marks: Watermarks) -> bool {
        let until = self.reach(span);
        marks.mspti.min(marks.probes) > until
            && self.calls.queue.has_passed(span.end)
            && self.launches.are_answered_before(until)
            // A graph's kernels have no launches to wait for, so the device must be seen to have moved on.
            && (!self.has_seen_replay || self.device_span.is_none() || self.launches.newest_work > until)
    }

    /// The device can be a whole step behind the queue, and the driver reports later still.
    fn patience(&self, span: &Span) -> Time {
        let step_time = self.position().step_time.unwrap_or(0).max(span.end - span.start);
        self.queue_passed_by(span) - span.end + SECOND + 2 * step_time
    }

    /// Whether the window has closed and there is nothing more to wait for.
    pub fn is_drained(&self, marks: Watermarks) -> bool {
        let Some(last) = self.window.spans.back().filter(|_| self.window.end().is_some()) else {
            return false;
        };
        let patience = self.patience(last);
        self.is_settled(last, marks)
            || self.launches.newest_answered > last.end + patience
            || marks.probes > last.end.max(self.device_progress.0.min(last.end + 4 * patience)) + patience
    }
}
