//! Gathers what belongs to the oldest span, and makes a unit of it unless it lies before the window.

use tracer_analysis::model::event::Source;
use tracer_analysis::model::{DeviceCoverage, StepData, Time};

use super::Assembler;
use super::calls::Call;
use super::ends::QueueAtEnd;
use super::launches::{Launched, Unlinked};
use super::seal::Sealer;
use super::window::{Span, SpanUse};

/// A capture that is left on names no more than this.
const MAX_UNSURE_STEPS: usize = 1024;

impl Assembler {
    pub(super) fn seal_first_span(&mut self) -> Option<StepData> {
        let span = self.window.spans.pop_front()?;
        let next_end = self.window.spans.front().map(|next| next.end);
        let queue = QueueAtEnd {
            next_end: next_end
                .or(self.calls.queue.passes.end_after(span.end))
                .unwrap_or(Time::MAX),
            passed_by: self.queue_passed_by(&span),
            pass: self
                .calls
                .queue
                .consumer()
                .zip(self.calls.queue.passes.pass(span.end)),
            was_followed: self
                .armed_at
                .is_some_and(|armed_at| (armed_at..=self.enqueues_seen_until).contains(&span.end))
                && self.calls.queue.has_been_in_step_since(span.end),
        };
        let is_sure = self
            .ends
            .place(&span, queue, self.window.spans.iter(), &mut self.launches);
        self.calls.queue.passes.forget_before(span.end);
        if !is_sure && self.unsure_steps.len() < MAX_UNSURE_STEPS {
            let steps = [Some(&span), self.window.spans.front()]
                .into_iter()
                .flatten()
                .filter_map(|it| match it.use_ {
                    SpanUse::Step { number, .. } => Some(number),
                    SpanUse::Skip | SpanUse::Time => None,
                });
            self.unsure_steps.extend(steps);
        }
        let host_calls: Vec<Call> = self
            .waiting
            .extract_if(..(span.end, 0), |_, _| true)
            .map(|(_, call)| call)
            .collect();
        let has_replay = host_calls.iter().any(|call| call.is_replay);
        let launched = self.launches.take_before(span.end);

        // Work with no launch is this span's until the device turns to a later one's.
        let works = launched
            .iter()
            .flat_map(|launched| launched.own.iter().chain(&launched.companions));
        let linked_until = works.map(|work| work.end).max();
        let next_work = has_replay.then(|| {
            let next_replay = self
                .waiting
                .values()
                .find(|call| call.is_replay)
                .map(|call| call.slice.start);
            next_replay
                .into_iter()
                .chain(self.launches.next_linked_start())
                .min()
                .unwrap_or(Time::MAX)
        });
        let mut unlinked = self
            .launches
            .take_unlinked_before(linked_until.max(next_work).unwrap_or(0).max(span.end));
        unlinked.extend(
            self.launches
                .take_mislabelled(unanswered_at_end(&launched, &unlinked)),
        );
        let busy_until = self.device_busy_until;
        self.device_busy_until = busy_until
            .max(linked_until)
            .max(unlinked.iter().map(|it| it.work.end).max());
        let (step, whole) = match span.use_ {
            SpanUse::Skip => return None,
            SpanUse::Step { number, whole } => (Some(number), whole),
            SpanUse::Time => (None, true),
        };

        let was_running = self
            .device_span
            .is_some_and(|(from, to)| from <= span.start && span.end <= to);
        let is_empty = launched.is_empty() && unlinked.is_empty() && !has_replay;
        let was_silent =
            was_running && is_empty && ((step.is_some() && whole) || self.launches.is_untouched());
        self.silent_units += u64::from(was_silent);

        let host_calls = host_calls
            .into_iter()
            .filter_map(|call| self.trim(call, &span))
            .collect();
        let mut sealer = Sealer::new(&self.calls, &mut self.doubts, host_calls, self.order.is_some());
        sealer.add_launches(launched);
        sealer.add_unlinked(unlinked);
        let (mut slices, unanswered) = sealer.finish(was_running);
        slices.extend(self.losses.slices(span.start, span.end));
        let missing = unanswered + self.losses.count(Source::Agent, span.start, span.end);
        Some(StepData {
            step,
            start: span.start,
            end: span.end,
            partial: !whole || self.armed_at.is_none_or(|armed_at| armed_at > span.start),
            is_inferred: false,
            device: (was_running && !was_silent).then_some(DeviceCoverage { missing, busy_until }),
            slices,
            counter_values: Vec::new(),
        })
    }

    /// A call from before the window is kept, from the window's start on, only if it fills much of this span.
    /// Otherwise the range round every step would leave a sliver of the step before.
    fn trim(&self, mut call: Call, span: &Span) -> Option<Call> {
        let start = self.window.start()?;
        if call.issued < start {
            if call.issued != call.slice.start || call.slice.end < span.start + (span.end - span.start) / 2 {
                return None;
            }
            (call.slice.start, call.slice.inferred.start) = (start.min(call.slice.end), true);
        }
        Some(call)
    }
}

/// How many of a span's last kernels have not been accounted for, even by mislabelled ones.
fn unanswered_at_end(launched: &[Launched], unlinked: &[Unlinked]) -> usize {
    let kernels = || launched.iter().rev().filter(|it| !it.launch.is_collective);
    let unanswered: usize = kernels()
        .take_while(|it| it.own.is_empty())
        .map(|it| it.lost.len() + 1)
        .sum();
    let last_linked = kernels()
        .find_map(|it| it.own.first())
        .map_or(Time::MIN, |work| work.start);
    unanswered.saturating_sub(
        unlinked
            .iter()
            .filter(|it| it.is_mislabelled && it.work.start > last_linked)
            .count(),
    )
}
