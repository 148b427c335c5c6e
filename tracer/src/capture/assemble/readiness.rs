//! Decides when a segment has all the records that it will get.
//!
//! A segment is *complete* when the sources and the task queue are past its end, and each of its launches has
//! its work. Some work never comes. So a segment is also ready once the device has moved far beyond it, once
//! a time-out has passed, or once too many launches are held. Its launches without work are then counted as
//! missing.

use tracer_analysis::model::{MICROSECOND, MILLISECOND, SECOND, Time};

use super::end_placer::LOOKAHEAD_STEPS;
use super::event_store::EventStore;
use super::window::{Segment, SegmentKind, Window};

/// A segment waits this long after its end for the later steps that can help to place that end.
const LOOKAHEAD_TIME: Time = 500 * MILLISECOND;
/// Records up to this long after a segment's end are waited for, since a call can begin before the end and
/// finish after it.
const RECORD_MARGIN: Time = 100 * MILLISECOND;
/// If the task queue is not seen to pass a step's end, it is given this long, and twice its longest delay.
const QUEUE_TIMEOUT: Time = SECOND;
/// How late the driver may report work.
const DRIVER_DELAY: Time = SECOND;
/// While the window is open, a silent device is waited for at least this long.
const MIN_SILENT_DEVICE_TIMEOUT: Time = 5 * SECOND;
/// After the window, work that keeps coming prolongs the wait by at most this many time-outs.
const MAX_DRAIN_EXTENSIONS: Time = 4;
/// By how much the times of launches and of probes may disagree.
const CLOCK_SLACK: Time = 50 * MICROSECOND;
/// With this many launches held, memory matters more than the device's late records.
const MAX_HELD_LAUNCHES: usize = 200_000;

/// How far the sources have got.
#[derive(Clone, Copy, Debug)]
pub struct Watermarks {
    /// Every entry and exit before this time has been pushed.
    pub probes: Time,
    /// Every host record of MSPTI that ended before this time has been pushed.
    pub mspti: Time,
}

/// A view of the assembler's state that answers whether segments can be sealed.
pub struct Readiness<'a> {
    pub store: &'a EventStore,
    pub window: &'a Window,
    pub watermarks: Watermarks,
    /// How long a step takes, or 0 if that is not known.
    pub step_time: Time,
}

/// The time after which the task queue launches nothing more that was asked for in `segment`.
pub fn queue_passed_by(store: &EventStore, segment: &Segment) -> Time {
    if !segment.ends_step() || store.launches.has_seen_nothing() {
        return segment.end;
    }
    let queue = &store.calls.queue;
    match queue.progress.passage(segment.end) {
        Some(passage) => passage.at + CLOCK_SLACK,
        None => segment.end + QUEUE_TIMEOUT + 2 * queue.max_delay,
    }
}

/// Launches up to this time may matter to `segment`.
fn relevant_until(store: &EventStore, segment: &Segment) -> Time {
    queue_passed_by(store, segment).max(segment.end + RECORD_MARGIN)
}

/// The time after which no launch matters to the window. It is known once the window has closed, and the task
/// queue has been seen to pass its end.
pub fn horizon(store: &EventStore, window: &Window) -> Option<Time> {
    let last = window.final_segment()?;
    let queue = &store.calls.queue;
    let has_passed_step_end = !last.ends_step() || queue.progress.passage(last.end).is_some();
    (has_passed_step_end && queue.has_passed(last.end)).then(|| relevant_until(store, last))
}

impl Readiness<'_> {
    pub fn can_seal_first_segment(&self) -> bool {
        let segments = &self.window.segments;
        let Some(first) = segments.front() else {
            return false;
        };
        let has_lookahead =
            self.watermarks.probes >= first.end + LOOKAHEAD_TIME || segments.len() > LOOKAHEAD_STEPS + 1;
        if !has_lookahead {
            return false;
        }
        // The window's start is placed with the help of the end of its first step, so that step must be ready
        // too.
        let opens_window = first.ends_step()
            && first.kind == SegmentKind::BeforeWindow
            && Some(first.end) == self.window.start();
        let Some(awaited) = segments.get(if opens_window { 1 } else { 0 }) else {
            return false;
        };
        let timeout = self.work_timeout(awaited);
        self.is_complete(awaited)
            || self.has_device_moved_past(awaited.end + timeout)
            || self.watermarks.probes > awaited.end + timeout.max(MIN_SILENT_DEVICE_TIMEOUT)
            || self.store.launches.size() > MAX_HELD_LAUNCHES
    }

    /// Whether the window has closed and there is nothing more to wait for. The newest work came at
    /// `last_work_arrival`.
    pub fn is_window_drained(&self, last_work_arrival: Time) -> bool {
        let Some(last) = self.window.final_segment() else {
            return false;
        };
        let timeout = self.work_timeout(last);
        let quiet_since = last_work_arrival
            .min(last.end + MAX_DRAIN_EXTENSIONS * timeout)
            .max(last.end);
        self.is_complete(last)
            || self.has_device_moved_past(last.end + timeout)
            || self.watermarks.probes > quiet_since + timeout
    }

    fn is_complete(&self, segment: &Segment) -> bool {
        let store = self.store;
        let until = relevant_until(store, segment);
        // A graph's kernels have no launches to wait for, so the device must be seen to have moved on.
        let awaits_graph_kernels = store.held_calls.has_seen_replay()
            && store.device_recording.is_some()
            && store.launches.newest_work_start <= until;
        self.watermarks.mspti.min(self.watermarks.probes) > until
            && store.calls.queue.has_passed(segment.end)
            && store.launches.all_have_work_before(until)
            && !awaits_graph_kernels
    }

    /// Whether the device has run a launch that was issued after `time`.
    fn has_device_moved_past(&self, time: Time) -> bool {
        self.store.launches.newest_issue_with_work > time
    }

    /// How long after a segment's end its work is waited for. The device can be a whole step behind the
    /// queue, and the driver reports later still.
    fn work_timeout(&self, segment: &Segment) -> Time {
        let queue_lag = queue_passed_by(self.store, segment) - segment.end;
        let step_time = self.step_time.max(segment.end - segment.start);
        queue_lag + DRIVER_DELAY + 2 * step_time
    }
}
