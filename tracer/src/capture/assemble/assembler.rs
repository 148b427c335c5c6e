//! Joins the stages of assembly, and is all that the rest of a capture sees of them.
//!
//! The caller pushes events. After each poll of the sources, it calls [`Assembler::advance`] and takes the steps
//! that are ready. When the window has closed and [`Assembler::is_drained`] holds, it stops the sources, calls
//! [`Assembler::finish`], and takes the steps that are left. To end early, it calls [`Assembler::abort`] first.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tracer_analysis::align::SyncPoint;
use tracer_analysis::model::event::{Event, LossSource};
use tracer_analysis::model::{MILLISECOND, RangeSet, SECOND, StepData, StepRule, Time, Track, phase};

use super::event_store::EventStore;
use super::markers::IssuedSlice;
use super::order_pairing::OrderPairing;
use super::readiness::{self, Readiness, Watermarks};
use super::sealer::{ProbeCoverage, Sealer};
use super::slice_builder::MissingCounts;
use super::step_finder::{ConfirmedEnd, EndKind, StepHints};
use super::sync_points::{CountingState, SyncPointCollector};
use super::window::Window;
use super::window_spec::WindowSpec;

/// The sources run this long before anything counts. MSPTI reports no kernel that was launched before it
/// started, and the task queue still holds tasks that were not seen going in.
pub const SETTLING_TIME: Time = 50 * MILLISECOND;
/// Calibration waits for at most this many steps to find an end that it can use.
const MAX_CALIBRATION_STEPS: usize = 3;
/// How many ends of steps are remembered, to measure the time of a step.
const MAX_RECENT_ENDS: usize = 8;
/// A call is kept this long after MSPTI has reported past it, in case a record of a launch in it still comes.
const ENCLOSING_CALL_LIFETIME: Time = SECOND;

/// Where the job is, relative to the window.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct StepPosition {
    /// How many steps have ended since the origin, including one whose end is still tentative.
    pub steps_ended: u64,
    /// When the newest step ended, even if that was before the origin.
    pub last_step_end: Option<Time>,
    /// The shortest of the last few steps.
    pub step_time: Option<Time>,
    /// The window would have opened, but the ranks have not yet agreed where.
    pub is_held_back: bool,
    pub window_start: Option<Time>,
    pub window_end: Option<Time>,
}

/// Turns the events of one process into the sealed steps of its window.
pub struct Assembler {
    store: EventStore,
    window: Window,
    sealer: Sealer,
    coverage: ProbeCoverage,
    /// The last confirmed ends of steps, oldest first.
    recent_ends: VecDeque<Time>,
    /// How far the probes had got at the last advance.
    now: Time,
    /// How much device work had come by the last advance.
    arrived_work_count: u64,
    /// When that count last rose.
    last_work_arrival: Time,
}

/// Setting up, and changes in the sources.
impl Assembler {
    pub fn new(rule: StepRule, window: WindowSpec, now: Time) -> Self {
        let sealer = Sealer::new(matches!(rule, StepRule::Engine(_)));
        Self {
            store: EventStore::new(rule),
            window: Window::new(window, now),
            sealer,
            coverage: ProbeCoverage {
                armed_at: None,
                enqueues_seen_until: Time::MAX,
            },
            recent_ends: VecDeque::new(),
            now,
            arrived_work_count: 0,
            last_work_arrival: now,
        }
    }

    /// Says whether there are probes. Without them, MSPTI's records stand for the copies that block.
    pub fn set_has_probes(&mut self, has_probes: bool) {
        self.store.has_probes = has_probes;
    }

    /// Launches will come as tasks, and are to be paired with kernels by order.
    pub fn pair_by_order(&mut self) {
        self.store.order_pairing = Some(OrderPairing::default());
    }

    /// From `time` on, every source that will run is running.
    pub fn on_armed(&mut self, time: Time) {
        self.coverage.armed_at = Some(time);
    }

    /// A library has been probed late, so tasks may have left the queue unseen.
    pub fn on_probes_added(&mut self) {
        self.store.calls.queue.reset();
    }

    /// Some probes have been removed, so calls that are open may see no exit.
    pub fn on_probes_removed(&mut self, followed_operators: bool) {
        self.store.calls.close_calls(self.now);
        if followed_operators {
            self.end_calibration();
        }
        self.store.hold_finished_calls();
    }

    /// The device is recorded from `time` on. Correlation ids up to `last_stale_id` are from earlier
    /// captures.
    pub fn device_started(&mut self, time: Time, last_stale_id: u64) {
        self.store.device_recording = Some(time..Time::MAX);
        let has_own_ids = self.store.order_pairing.is_some();
        self.store.launches.last_stale_id = if has_own_ids { 0 } else { last_stale_id };
    }

    /// The recording of the device broke off, and nothing is known about the time after `time`.
    pub fn device_stopped(&mut self, time: Time) {
        if let Some(recording) = &mut self.store.device_recording {
            recording.end = recording.end.min(time);
        }
    }
}

/// Counting steps, and opening the window.
impl Assembler {
    /// Step 0 is the one under way at `origin`.
    pub fn count_from(&mut self, origin: Time) {
        self.window.count_from(origin);
    }

    /// The job has not begun yet, so step 0 will be whole.
    pub fn count_from_job_start(&mut self, origin: Time) {
        self.window.count_from_job_start(origin);
    }

    /// Takes the job's own count: with the first step that ends after `time`, `finished` steps have finished.
    ///
    /// Returns whether our count is the same, or could be made the same. It returns `None` until that step
    /// has ended.
    pub fn count_by_job(&mut self, time: Time, finished: u64) -> Option<bool> {
        self.window.count_by_job(time, finished)
    }

    /// Says whether the job's Python reports where steps end.
    pub fn set_python_reports_steps(&mut self, reports_steps: bool) {
        self.store.calls.steps.python_reports_steps = reports_steps;
    }

    /// Says whether an engine waits for work, so that the time since the last end is in no step.
    pub fn set_engine_waiting(&mut self, is_waiting: bool) {
        self.window.is_engine_waiting = is_waiting;
    }

    /// Whether only the job's Python can end steps now.
    pub fn needs_steps_from_python(&self) -> bool {
        self.store.calls.steps.python_reports_steps
    }

    /// Says how many optimizers the job holds. If fewer follow the first backward pass, they take
    /// turns, and [`Self::needs_steps_from_python`] becomes true.
    pub fn expect_optimizers(&mut self, count: usize) {
        self.store.calls.steps.expected_optimizers = count.try_into().unwrap_or(u32::MAX);
    }

    /// Keeps the window from opening until [`Self::release`], and collects sync points in the meantime.
    pub fn hold(&mut self) {
        self.window.hold();
        self.store.sync_points = Some(SyncPointCollector::default());
    }

    pub fn is_held(&self) -> bool {
        self.store.sync_points.is_some()
    }

    /// Lets a held window open, `shift` steps later than asked and no earlier than `not_before`.
    pub fn release(&mut self, shift: i64, not_before: Option<Time>) {
        if self.store.sync_points.take().is_some() {
            self.window.release(shift, not_before);
        }
    }

    /// Records between these times, in place of the window that was asked for. Either may not be known yet.
    pub fn follow(&mut self, from: Option<Time>, until: Option<Time>) {
        self.store.sync_points = None;
        self.window.follow(from, until);
    }

    /// The sync points that have been found since the last call. There are none unless the window is held.
    pub fn take_sync_points(&mut self) -> Vec<SyncPoint> {
        let (Some(collector), Some(origin)) = (&mut self.store.sync_points, self.window.origin()) else {
            return Vec::new();
        };
        let counting = CountingState {
            origin,
            steps_known_until: self.store.calls.steps_known_until(self.now),
            is_armed: self.coverage.armed_at.is_some(),
        };
        collector.take(counting, &self.store.launches, &self.store.held_calls)
    }
}

/// Calibration, in which probes follow each operator through the task queue to learn exactly where a step
/// ends.
impl Assembler {
    /// Whether the probes have seen a step end, with enough of the step before it, and have seen the queue
    /// pass that end.
    ///
    /// An end is of no use if the queue still held tasks from before the probes. But only a few ends are
    /// waited for.
    pub fn has_calibrated_end(&self) -> bool {
        let Some(armed_at) = self.coverage.armed_at else {
            return false;
        };
        let queue = &self.store.calls.queue;
        let passed_ends = self
            .recent_ends
            .iter()
            .filter(|end| **end >= armed_at + SETTLING_TIME && queue.has_finished_task_after(**end));
        passed_ends
            .zip(1..)
            .any(|(end, count)| queue.has_matched_all_since(*end) || count == MAX_CALIBRATION_STEPS)
    }

    /// Whether the ends of steps could be recognised, and the kernels named, without the calibration probes.
    pub fn can_do_without_calibration(&self) -> bool {
        self.sealer.end_placer.steps_close_alike() && !self.store.launches.lacks_names
    }

    /// From now on, the entries of the calibration probes are ignored.
    pub fn end_calibration(&mut self) {
        let queue = &self.store.calls.queue;
        let last_passed_end = self
            .recent_ends
            .iter()
            .rev()
            .find(|end| queue.has_finished_task_after(**end));
        self.coverage.enqueues_seen_until = last_passed_end.copied().unwrap_or(Time::MIN);
        self.store.calls.end_calibration(self.now);
    }
}

/// From events to sealed steps.
impl Assembler {
    pub fn push(&mut self, event: Event) {
        self.store.push(event, self.now);
    }

    /// Takes note of how far the sources have got.
    pub fn advance(&mut self, watermarks: Watermarks) {
        self.now = watermarks.probes;
        self.store.calls.advance(self.now);
        self.advance_window();
        // A tentative end must not keep a timed window open.
        if self
            .window
            .deadline()
            .is_some_and(|deadline| deadline <= self.now)
        {
            self.store.calls.steps.confirm();
            self.advance_window();
        }
        self.store
            .calls
            .forget_enclosing_calls_before(watermarks.mspti - ENCLOSING_CALL_LIFETIME);
        if self.store.launches.arrived_work_count != self.arrived_work_count {
            self.arrived_work_count = self.store.launches.arrived_work_count;
            self.last_work_arrival = self.now;
        }
        if let Some(horizon) = readiness::horizon(&self.store, &self.window) {
            self.store.launches.horizon = Some(horizon);
        }
    }

    /// Seals the next step, if it is ready. Steps come one at a time, because a sealed step takes more memory.
    ///
    /// Once the window has closed, the rest waits for [`Self::finish`], because stopping MSPTI can bring more
    /// records.
    pub fn take_ready(&mut self, watermarks: Watermarks) -> Option<StepData> {
        while self.window.end().is_none() && self.readiness(watermarks).can_seal_first_segment() {
            if let Some(step) = self.seal_first_segment() {
                return Some(step);
            }
        }
        None
    }

    fn advance_window(&mut self) {
        self.take_confirmed_ends();
        self.window.advance(self.store.calls.steps_known_until(self.now));
    }

    fn take_confirmed_ends(&mut self) {
        while let Some(ConfirmedEnd { end, kind }) = self.store.calls.steps.take_confirmed() {
            if kind == EndKind::Wait && !self.is_step_0_a_wait(end.time) {
                self.window.on_wait_ended(end.time);
                continue;
            }
            if kind == EndKind::SkippedStep {
                let issued = end.time - 1;
                let slice = phase::slice(phase::SKIPPED, issued, end.time);
                self.store.hold_slices([IssuedSlice { issued, slice }]);
            }
            if self.were_all_enqueues_seen(end.time)
                && let Some(closing_hash) = self.store.calls.queue.progress.closing_hash(end.time)
            {
                self.sealer.end_placer.on_followed_step(closing_hash);
            }
            if self.recent_ends.len() == MAX_RECENT_ENDS {
                self.recent_ends.pop_front();
            }
            self.recent_ends.push_back(end.time);
            if let Some(sync_points) = &mut self.store.sync_points {
                sync_points.on_step_ended(end.time);
            }
            self.window.on_step_ended(end);
        }
    }

    /// Whether an engine has waited for work from the origin until `time`. That wait then counts as the step that was
    /// under way, so that a window which opens with step 1 has the first request's prefill.
    fn is_step_0_a_wait(&self, time: Time) -> bool {
        let has_waited_since =
            |origin| time >= origin && self.recent_ends.back().is_none_or(|end| *end < origin);
        self.window.opens_at_a_step() && self.window.origin().is_some_and(has_waited_since)
    }

    /// Whether the probes were in place for the whole of the step that ends at `step_end`. A step that began
    /// earlier may also have begun to close earlier.
    fn were_all_enqueues_seen(&self, step_end: Time) -> bool {
        let (Some(step_start), Some(armed_at)) = (self.recent_ends.back(), self.coverage.armed_at) else {
            return false;
        };
        *step_start >= armed_at && step_end <= self.coverage.enqueues_seen_until
    }

    fn readiness(&self, watermarks: Watermarks) -> Readiness<'_> {
        Readiness {
            store: &self.store,
            window: &self.window,
            watermarks,
            step_time: self.position().step_time.unwrap_or(0),
        }
    }

    fn seal_first_segment(&mut self) -> Option<StepData> {
        self.sealer
            .seal_first_segment(&mut self.window, &mut self.store, self.coverage)
    }

    /// Whether the window has closed and there is nothing more to wait for.
    pub fn is_drained(&self, watermarks: Watermarks) -> bool {
        self.readiness(watermarks)
            .is_window_drained(self.last_work_arrival)
    }

    /// Closes the window at `now`, and returns whether that is before its planned end. What has been launched
    /// is then waited for as usual.
    pub fn abort(&mut self, now: Time) -> bool {
        self.release(0, None);
        self.store.calls.steps.confirm();
        self.take_confirmed_ends();
        self.window.abort(now)
    }

    /// Closes what is open, once the window has closed and the sources have stopped.
    pub fn finish(&mut self) {
        match self.window.end() {
            Some(end) => self.store.close_all(end),
            None => self.window.segments.clear(),
        }
    }

    /// Seals the next of the steps that are left after [`Self::finish`].
    pub fn take_finished(&mut self) -> Option<StepData> {
        while !self.window.segments.is_empty() {
            if let Some(step) = self.seal_first_segment() {
                return Some(step);
            }
        }
        None
    }
}

/// Standing in for an assembler that is given its events later.
impl Assembler {
    /// Whether only the probes' events decide where the window ends from now on.
    pub fn can_be_followed(&self) -> bool {
        let is_window_open = self.window.start().is_some() && self.window.end().is_none();
        is_window_open && !self.is_held() && self.store.has_probes && self.store.order_pairing.is_none()
    }

    /// A copy that holds no launches. Given only the probes' events, it finds the same steps and the same window.
    pub fn follower(&self) -> Self {
        Self {
            store: self.store.without_records(),
            window: self.window.clone(),
            sealer: Sealer::default(),
            recent_ends: self.recent_ends.clone(),
            ..*self
        }
    }
}

/// What has been seen so far.
impl Assembler {
    pub fn position(&self) -> StepPosition {
        let tentative_end = self.store.calls.steps.tentative_end();
        let ends = || self.recent_ends.iter().copied().chain(tentative_end);
        let step_times = ends().zip(ends().skip(1)).map(|(earlier, later)| later - earlier);
        let counts_tentative_end = match (tentative_end, self.window.origin()) {
            (Some(end), Some(origin)) => end >= origin && self.window.counts_next_end(),
            _ => false,
        };
        StepPosition {
            steps_ended: self.window.steps_ended() + u64::from(counts_tentative_end),
            last_step_end: ends().next_back(),
            step_time: step_times.min(),
            is_held_back: self.window.is_held_back(self.now),
            window_start: self.window.start(),
            window_end: self.window.end(),
        }
    }

    /// The track of a host thread.
    pub fn track(&self, tid: u32) -> Track {
        self.store.calls.track(tid)
    }

    pub fn hints(&self) -> StepHints {
        self.store.calls.steps.hints()
    }

    /// In how many segments MSPTI ran but reported nothing. They are not taken for segments with an idle
    /// device.
    pub fn silent_segments(&self) -> u64 {
        self.sealer.silent_segments
    }

    pub fn missing_counts(&self) -> MissingCounts {
        self.sealer.missing_counts
    }

    /// The steps at whose start or end some launches may have been put in the wrong step.
    pub fn unsure_steps(&self) -> RangeSet {
        self.sealer.unsure_steps.iter().copied().collect()
    }

    /// How many events `source` dropped that matter to the window.
    pub fn lost_events(&self, source: LossSource) -> u64 {
        let losses = &self.store.losses;
        match source {
            // A probe's event from before the window matters too, as it may have been a step's end.
            LossSource::Probes => losses.count(source, Time::MIN, self.window.end().unwrap_or(Time::MAX)),
            LossSource::Agent => {
                // If a loss after the horizon matters, it shows as launches with no kernel. But a graph's
                // kernels have no launches.
                let has_graphs = self.store.held_calls.has_seen_replay();
                let until = self.store.launches.horizon.filter(|_| !has_graphs);
                let start = self.window.start().unwrap_or(Time::MAX);
                losses.count(source, start, until.unwrap_or(Time::MAX))
            }
        }
    }
}
