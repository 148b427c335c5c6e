//! The gaps between the work on a device.

use crate::model::{MICROSECOND, Slice, Span, StepData, Time};

/// A shorter gap is only the device's own switch from one kernel to the next.
pub(super) const MIN_GAP: Time = 10 * MICROSECOND;

/// A time in which the device runs no kernel and no collective.
#[derive(Clone, Copy)]
pub(super) struct Gap<'a> {
    pub span: Span,
    /// The work of the same step that started last before the gap.
    pub previous: Option<&'a Slice>,
    /// The work that ends the gap. The last gap of a step has none.
    pub next: Option<&'a Slice>,
}

impl<'a> Gap<'a> {
    /// All gaps of a step, in order. `work` is its kernels and collectives, in order of start.
    pub fn all(step: &StepData, work: &[&'a Slice]) -> Vec<Self> {
        let mut busy_until = step.start.max(step.earlier_work_end());
        let mut previous = None;
        let mut gaps = Vec::new();
        for next in work.iter().copied().map(Some).chain([None]) {
            let end = next.map_or(step.end, |slice| slice.start);
            if end > busy_until {
                let span = (busy_until, end);
                gaps.push(Self { span, previous, next });
            }
            busy_until = busy_until.max(next.map_or(end, |slice| slice.end));
            previous = next;
        }
        gaps
    }

    pub fn length(&self) -> Time {
        let (start, end) = self.span;
        end - start
    }
}
