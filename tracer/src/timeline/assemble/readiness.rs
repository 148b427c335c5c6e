//! When a span has all the records that it is going to get.

use super::ends::QUEUE_LAG;
use super::window::{Span, SpanUse};
use super::{Assembler, Watermarks};
use crate::timeline::{MILLISECOND, SECOND, Time};

/// No unit is sealed sooner than this after its end, so that later steps can help to place that end.
const HOLD: Time = 500 * MILLISECOND;
/// With this many launches waiting, memory matters more than the device's late answers.
const MAX_PENDING_LAUNCHES: usize = 200_000;

impl Assembler {
    pub(super) fn first_span_is_ready(&self, marks: Watermarks) -> bool {
        let Some(first) = self.window.spans.front() else { return false };
        if marks.probes < first.end + HOLD {
            return false;
        }
        // The window's start is placed with the help of the end of its first step.
        let opens_window =
            first.ended_by.is_some() && first.use_ == SpanUse::Skip && Some(first.end) == self.window.start();
        let Some(span) = self.window.spans.get(usize::from(opens_window)) else { return false };
        let patience = self.patience(span);
        self.is_settled(span, marks)
            || self.launches.newest_answered > span.end + patience
            || marks.probes > span.end + patience.max(5 * SECOND)
            || self.launches.pending() > MAX_PENDING_LAUNCHES
    }

    fn is_settled(&self, span: &Span, marks: Watermarks) -> bool {
        let until = span.end + QUEUE_LAG;
        marks.mspti.min(marks.probes) > until
            && self.calls.queue.has_passed(span.end)
            && self.launches.are_answered_before(until)
            // A graph's kernels have no launches to wait for, so the device must be seen to have moved on.
            && (!self.has_seen_replay || self.device_span.is_none() || self.launches.newest_work > until)
    }

    /// The device can be a whole step behind the host, and the driver reports later still.
    fn patience(&self, span: &Span) -> Time {
        SECOND + 2 * self.position().step_time.unwrap_or(0).max(span.end - span.start)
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
