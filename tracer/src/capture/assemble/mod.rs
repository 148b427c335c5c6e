//! Builds sealed units from live events.
//!
//! Work belongs to the step that issued it, however late it runs. A unit is sealed when all its launches have their
//! device records, or when those are no longer to be expected; what has not come by then is counted as missing.

mod agreement;
mod calls;
mod cut;
mod ends;
mod hosts;
mod id_map;
mod intake;
mod launches;
mod losses;
mod markers;
mod naming;
mod order;
mod passes;
mod queue;
mod readiness;
mod seal;
mod steps;
#[cfg(test)]
mod tests;
mod units;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use tracer_analysis::model::event::Source;
use tracer_analysis::model::{MILLISECOND, RangeSet, SECOND, StepData, StepRule, Time, Track, phase};

use self::agreement::SyncPointCollector;
use self::calls::{Call, Calls};
use self::ends::Ends;
use self::launches::Launches;
use self::losses::Losses;
use self::markers::Markers;
use self::order::Order;
pub use self::seal::MissingCounts;
use self::steps::Steps;
pub use self::steps::{StepHints, Substitute};
use self::window::Window;
pub use self::window::{WindowLength, WindowSpec};

/// The sources run this long before anything counts: MSPTI reports no kernel that was launched before it started,
/// and the task queue still holds tasks that were not seen going in.
pub const SETTLE: Time = 50 * MILLISECOND;
const MAX_CALIBRATION_STEPS: usize = 3;

/// How far the sources have got.
#[derive(Clone, Copy, Debug)]
pub struct Watermarks {
    /// Every entry and exit before this time has been pushed.
    pub probes: Time,
    /// So has every host record of MSPTI's that ended before this one.
    pub mspti: Time,
}

/// Where the job is, relative to the window.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct StepPosition {
    /// Steps that have ended since the origin, with one whose end is not yet sure.
    pub steps_ended: u64,
    /// When the newest step ended, before the origin too.
    pub last_step_end: Option<Time>,
    /// The shortest of the last few steps.
    pub step_time: Option<Time>,
    /// The window would have opened, but the ranks have yet to agree where.
    pub is_held_back: bool,
    pub window_start: Option<Time>,
    pub window_end: Option<Time>,
}

pub struct Assembler {
    calls: Calls,
    markers: Markers,
    launches: Launches,
    window: Window,
    /// Finished host slices, by issue time.
    waiting: BTreeMap<(Time, u64), Call>,
    recent_ends: VecDeque<Time>,
    /// How far the probes had got at the last advance.
    now: Time,
    armed_at: Option<Time>,
    /// From when to when the device was recorded.
    device_span: Option<(Time, Time)>,
    device_busy_until: Option<Time>,
    /// When the newest device record arrived, and how many there had been.
    device_progress: (Time, u64),
    /// Set where MSPTI's ids cannot join launches to kernels.
    order: Option<Order>,
    has_probes: bool,
    has_seen_replay: bool,
    silent_units: u64,
    ends: Ends,
    /// Whatever was enqueued before this time was seen to be.
    enqueues_seen_until: Time,
    /// The steps at one of whose edges the task queue held launches that could not be told from the other step's.
    unsure_steps: BTreeSet<u64>,
    losses: Losses,
    doubts: MissingCounts,
    /// Set while the window is held.
    clues: Option<SyncPointCollector>,
}

impl Assembler {
    pub fn new(rule: StepRule, extent: WindowSpec, now: Time) -> Self {
        Self {
            calls: Calls::new(Steps::new(rule)),
            markers: Markers::default(),
            launches: Launches::default(),
            window: Window::new(extent, now),
            waiting: BTreeMap::new(),
            recent_ends: VecDeque::new(),
            now,
            armed_at: None,
            device_span: None,
            device_busy_until: None,
            device_progress: (now, 0),
            order: None,
            has_probes: true,
            has_seen_replay: false,
            silent_units: 0,
            ends: Ends::default(),
            enqueues_seen_until: Time::MAX,
            unsure_steps: BTreeSet::new(),
            losses: Losses::default(),
            doubts: MissingCounts::default(),
            clues: None,
        }
    }

    /// Step 0 is the one under way at `origin`.
    pub fn count_from(&mut self, origin: Time) {
        self.window.count_from(origin);
    }

    /// The job has yet to begin, so step 0 will be whole.
    pub fn count_from_birth(&mut self, origin: Time) {
        self.window.count_from_birth(origin);
    }

    /// See [`Window::count_by_job`].
    pub fn count_by_job(&mut self, time: Time, finished: u64) -> Option<bool> {
        self.window.count_by_job(time, finished)
    }

    /// Whether the job's Python says where steps end, by [`StepRule::TOLD_RANGES`].
    pub fn expect_told_steps(&mut self, is_told: bool) {
        self.calls.steps.is_told = is_told;
    }

    /// If the first step has fewer, they take turns, and the steps must be told from then on.
    pub fn expect_optimizers(&mut self, count: usize) {
        self.calls.steps.optimizers = count.try_into().unwrap_or(u32::MAX);
    }

    pub fn expects_told_steps(&self) -> bool {
        self.calls.steps.is_told
    }

    pub fn track(&self, tid: u32) -> Track {
        self.calls.track(tid)
    }

    /// A library has been probed late, so tasks may have left the queue unseen.
    pub fn probes_came(&mut self) {
        self.calls.queue.events_were_lost();
    }

    /// From `time` on, every source that will run is running.
    pub fn armed(&mut self, time: Time) {
        self.armed_at = Some(time);
    }

    /// Whether the probes that calibrate have seen a step end, with enough of the step before it, and the queue pass it.
    /// An end at which the queue still held tasks from before the probes is of no use, but not many are waited for.
    pub fn can_end_calibration(&self) -> bool {
        let (from, queue) = (
            self.armed_at.map_or(Time::MAX, |armed_at| armed_at + SETTLE),
            &self.calls.queue,
        );
        let passed = self
            .recent_ends
            .iter()
            .filter(|end| **end >= from && queue.has_finished_one_after(**end));
        passed
            .zip(1..)
            .any(|(end, nth)| queue.has_been_in_step_since(*end) || nth == MAX_CALIBRATION_STEPS)
    }

    /// Whether, without those probes, the steps' ends could be recognised and the kernels named.
    pub fn can_do_without_calibration(&self) -> bool {
        self.ends.have_been_alike() && !self.launches.lacks_names
    }

    /// From now on, the entries of the probes that calibrate are ignored.
    pub fn end_calibration(&mut self) {
        let passed = self
            .recent_ends
            .iter()
            .rev()
            .find(|end| self.calls.queue.has_finished_one_after(**end));
        self.enqueues_seen_until = passed.copied().unwrap_or(Time::MIN);
        self.calls.end_calibration(self.now);
    }

    /// Some probes have been taken out, so calls that are open may see no exit.
    pub fn probes_went(&mut self, followed_operators: bool) {
        self.calls.close_calls(self.now);
        if followed_operators {
            self.end_calibration();
        }
        self.hold_finished_calls();
    }

    /// Without them, MSPTI's records stand for the copies that block.
    pub fn expect_probes(&mut self, has_probes: bool) {
        self.has_probes = has_probes;
    }

    /// Launches will come as tasks, and be paired with kernels by order.
    pub fn pair_by_order(&mut self) {
        self.order = Some(Order::default());
    }

    /// Correlation ids up to `last_stale_id` are from earlier captures.
    pub fn device_started(&mut self, time: Time, last_stale_id: u64) {
        self.device_span = Some((time, Time::MAX));
        self.launches.last_stale_id = if self.order.is_some() { 0 } else { last_stale_id };
    }

    /// The device's source broke off, and has said nothing of what came after `time`.
    pub fn device_stopped(&mut self, time: Time) {
        self.device_span = self.device_span.map(|(start, end)| (start, end.min(time)));
    }

    /// Takes note of how far the sources have got, and returns the units that are ready.
    /// Once the window has closed, the rest waits for [`Self::finish`]: stopping MSPTI can bring more records.
    pub fn advance(&mut self, marks: Watermarks) -> Vec<StepData> {
        self.now = marks.probes;
        self.calls.advance(marks.probes);
        self.advance_window();
        if self
            .window
            .deadline()
            .is_some_and(|deadline| deadline <= marks.probes)
        {
            self.calls.steps.confirm();
            self.advance_window();
        }
        self.calls.forget_hosts_before(marks.mspti - SECOND);
        if self.launches.works_seen() != self.device_progress.1 {
            self.device_progress = (marks.probes, self.launches.works_seen());
        }

        self.launches.horizon = self.horizon().or(self.launches.horizon);

        let mut units = Vec::new();
        while self.window.end().is_none() && self.first_span_is_ready(marks) {
            units.extend(self.seal_first_span());
        }
        units
    }

    fn advance_window(&mut self) {
        self.take_boundaries();
        self.window
            .advance(self.calls.steps.tentative().unwrap_or(Time::MAX).min(self.now));
    }

    fn take_boundaries(&mut self) {
        while let Some((boundary, is_skipped)) = self.calls.steps.take() {
            if is_skipped {
                let time = boundary.time - 1;
                self.hold_slices(
                    vec![(time, phase::slice(phase::SKIPPED, time, boundary.time))],
                    false,
                );
            }
            // A step that began before the probes were in may have begun to close, too.
            let began = self.recent_ends.back().copied();
            if began
                .zip(self.armed_at)
                .is_some_and(|(began, armed_at)| began >= armed_at)
                && boundary.time <= self.enqueues_seen_until
                && let Some(closing) = self.calls.queue.passes.closing(boundary.time)
            {
                self.ends.step_closed(closing);
            }
            if self.recent_ends.len() == 8 {
                self.recent_ends.pop_front();
            }
            self.recent_ends.push_back(boundary.time);
            self.clues.iter_mut().for_each(|clues| clues.step_ended(boundary));
            self.window.step_ended(boundary);
        }
    }

    /// Ends the window at `now`, and returns whether that cut it short.
    /// What has been launched is then waited for as usual.
    pub fn abort(&mut self, now: Time) -> bool {
        self.release(0, None);
        self.calls.steps.confirm();
        self.take_boundaries();
        self.window.abort(now)
    }

    /// Closes what is open, once the window has ended and the sources have stopped.
    pub fn finish(&mut self) {
        let Some(end) = self.window.end() else {
            return self.window.spans.clear();
        };
        self.calls.close_all(end);
        self.hold_finished_calls();
        let mut slices = Vec::new();
        self.markers.close_all(
            end,
            |tid| self.calls.track(tid),
            |time, slice| slices.push((time, slice)),
        );
        self.hold_slices(slices, false);
    }

    /// The next of the units that are left after [`Self::finish`]. One at a time, they need not all be in memory twice.
    pub fn take_finished(&mut self) -> Option<StepData> {
        (0..self.window.spans.len()).find_map(|_| self.seal_first_span())
    }

    pub fn position(&self) -> StepPosition {
        let tentative = self.calls.steps.tentative();
        let ends = || self.recent_ends.iter().copied().chain(tentative);
        let counts = tentative
            .zip(self.window.origin())
            .is_some_and(|(time, origin)| time >= origin);
        StepPosition {
            steps_ended: self.window.steps_ended() + u64::from(counts && self.window.counts_next_end()),
            last_step_end: ends().next_back(),
            step_time: ends()
                .zip(ends().skip(1))
                .map(|(earlier, later)| later - earlier)
                .min(),
            is_held_back: self.window.is_held_back(self.now),
            window_start: self.window.start(),
            window_end: self.window.end(),
        }
    }

    pub fn signs(&self) -> StepHints {
        self.calls.steps.signs()
    }

    /// MSPTI's result codes hide most failures. So a step in which it reported nothing at all, or a stretch of time
    /// before its first record, is not taken for idle. This is the number of those.
    pub fn silent_units(&self) -> u64 {
        self.silent_units
    }

    pub fn doubts(&self) -> MissingCounts {
        self.doubts
    }

    pub fn unsure_steps(&self) -> RangeSet {
        self.unsure_steps.iter().copied().collect()
    }

    /// What `source` dropped that bears on the window. A probe's hit before it may have been a step's end.
    pub fn lost(&self, source: Source) -> u64 {
        let start = self.window.start().unwrap_or(Time::MAX);
        match source {
            Source::Probes => self
                .losses
                .count(source, Time::MIN, self.window.end().unwrap_or(Time::MAX)),
            // A later loss shows as launches with no kernel, if it matters. A graph's kernels have no launches.
            Source::Agent => {
                let until = self.launches.horizon.filter(|_| !self.has_seen_replay);
                self.losses.count(source, start, until.unwrap_or(Time::MAX))
            }
        }
    }
}
