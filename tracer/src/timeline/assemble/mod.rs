//! Builds sealed units from live events.
//!
//! Work belongs to the step that issued it, however late it runs. A unit is sealed when all its launches have their
//! device records, or when those are no longer to be expected; what has not come by then is counted as missing.

mod calls;
mod cut;
mod ends;
mod launches;
mod losses;
mod markers;
mod order;
mod queue;
mod seal;
mod steps;
#[cfg(test)]
mod tests;
mod window;

use std::collections::{BTreeMap, VecDeque};

pub use seal::Doubts;
pub use steps::{Signs, StepRule};
pub use window::{Extent, Length};

use self::calls::{Call, Calls};
use self::ends::{Ends, QUEUE_LAG};
use self::launches::Launches;
use self::losses::Losses;
use self::markers::Markers;
use self::order::Order;
use self::seal::Sealer;
use self::steps::Steps;
use self::window::{Span, SpanUse, Window};
use super::event::{Api, Event, Loss, Role, Source};
use super::{Category, DeviceCoverage, MILLISECOND, SECOND, Slice, Time, Unit};

/// The sources run this long before anything counts: MSPTI reports no kernel that was launched before it started,
/// and the task queue still holds tasks that were not seen going in.
pub const SETTLE: Time = 50 * MILLISECOND;
/// No unit is sealed sooner than this after its end, so that later steps can help to place that end.
const HOLD: Time = 500 * MILLISECOND;
/// With this many launches waiting, memory matters more than the device's late answers.
const MAX_PENDING_LAUNCHES: usize = 200_000;

/// One step cannot hold more than this. It bounds our memory, whatever the job sends.
const MAX_HELD: usize = 4_000_000;

/// How far the sources have got.
#[derive(Clone, Copy, Debug)]
pub struct Watermarks {
    /// Every entry and exit before this time has been pushed.
    pub probes: Time,
    /// So has every host record of MSPTI's that ended before this one.
    pub mspti: Time,
}

/// Where the job is, relative to the window.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    /// Steps that have ended since the origin, with one whose end is not yet sure.
    pub steps_ended: u64,
    /// When the newest step ended, before the origin too.
    pub last_step_end: Option<Time>,
    /// The shortest of the last few steps.
    pub step_time: Option<Time>,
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
    has_seen_replay: bool,
    silent_units: u64,
    ends: Ends,
    losses: Losses,
    doubts: Doubts,
}

impl Assembler {
    pub fn new(rule: StepRule, extent: Extent, now: Time) -> Self {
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
            has_seen_replay: false,
            silent_units: 0,
            ends: Ends::new(),
            losses: Losses::default(),
            doubts: Doubts::default(),
        }
    }

    /// Step 0 is the one under way at `origin`.
    pub fn count_from(&mut self, origin: Time) {
        self.window.count_from(origin);
    }

    /// From `time` on, every source that will run is running.
    pub fn armed(&mut self, time: Time) {
        self.armed_at = Some(time);
    }

    /// Whether the probes that calibrate have seen a step end, with enough of the step before it, and the queue pass it.
    pub fn can_end_calibration(&self) -> bool {
        let from = self.armed_at.map_or(Time::MAX, |armed_at| armed_at + SETTLE);
        self.recent_ends.iter().find(|end| **end >= from).is_some_and(|end| self.calls.queue.has_passed(*end))
    }

    /// From now on, the entries of the probes that calibrate are ignored.
    pub fn end_calibration(&mut self) {
        let passed = self.recent_ends.iter().rev().find(|end| self.calls.queue.has_passed(**end));
        self.ends.enqueues_seen_until = passed.copied().unwrap_or(Time::MIN);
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

    pub fn push(&mut self, event: Event) {
        let is_full = self.launches.pending().max(self.waiting.len()) >= MAX_HELD;
        match (event, &mut self.order) {
            (Event::ThreadName { tid, name }, _) => self.calls.name_thread(tid, name),
            (Event::Entry(entry), _) => self.calls.enter(entry),
            (Event::Exit(exit), _) => self.calls.exit(exit),
            (Event::Loss(loss), _) => self.note_loss(loss),
            _ if is_full => self.drop_for_want_of_room(Source::Agent),
            (Event::Task(_), None) => {}
            (Event::Task(task), Some(order)) => self.launches.push_api(order.launch_of(task), &self.calls),
            (Event::Api(record), None) if record.is_graph_replay() => self.hold_replay(record),
            (Event::Api(record), None) => self.launches.push_api(record, &self.calls),
            (Event::Api(record), Some(order)) => {
                order
                    .renumber_api(record)
                    .into_iter()
                    .for_each(|record| self.launches.push_api(record, &self.calls));
            }
            (Event::Work(work), None) => self.launches.push_work(work),
            (Event::Work(work), Some(order)) => self.launches.push_work(order.renumber_work(work)),
            (Event::Marker(marker), _) => {
                let mut slices = Vec::new();
                self.markers.push(
                    marker,
                    |tid| self.calls.track(tid),
                    |time, slice| slices.push((time, slice)),
                );
                self.hold_slices(slices, false);
            }
        }
        if is_full && self.calls.finished.drain(..).count() > 0 {
            self.drop_for_want_of_room(Source::Probes);
        }
        self.hold_finished_calls();
    }

    fn drop_for_want_of_room(&mut self, source: Source) {
        self.losses.add(Loss { source, count: 1, from: self.now - SECOND, to: self.now });
    }

    fn note_loss(&mut self, loss: Loss) {
        if loss.source == Source::Probes {
            self.calls.close_all(loss.from);
            self.calls.queue.events_were_lost();
        }
        self.losses.add(loss);
    }

    /// MSPTI's record of a replay stands for it where no probe saw the call.
    fn hold_replay(&mut self, Api { name, tid, start, end, .. }: Api) {
        if self.calls.host_at(tid, start.midpoint(end)).is_none_or(|host| host.role != Role::Replay) {
            self.hold_slices(
                vec![(start, Slice::new(Category::Api, name, self.calls.track(tid), start, end))],
                true,
            );
        }
    }

    fn hold_slices(&mut self, slices: Vec<(Time, Slice)>, is_replay: bool) {
        for (issued, slice) in slices {
            let serial = self.calls.next_serial();
            self.calls.finished.push(Call {
                slice,
                serial,
                issued,
                cause: None,
                is_replay,
                is_calibration: false,
            });
        }
        self.hold(|_| true);
    }

    fn hold(&mut self, is_wanted: impl Fn(&Call) -> bool) {
        for call in self.calls.finished.drain(..).filter(is_wanted) {
            self.has_seen_replay |= call.is_replay;
            self.waiting.insert((call.issued, call.serial), call);
        }
    }

    fn hold_finished_calls(&mut self) {
        // MSPTI reports markers itself, with their domains and device sides.
        let has_mspti = self.device_span.is_some();
        self.hold(|call| !(call.is_calibration || (has_mspti && call.slice.category == Category::Marker)));
    }

    /// Takes note of how far the sources have got, and returns the units that are ready.
    /// Once the window has closed, the rest waits for [`Self::finish`]: stopping MSPTI can bring more records.
    pub fn advance(&mut self, marks: Watermarks) -> Vec<Unit> {
        self.now = marks.probes;
        self.calls.advance(marks.probes);
        self.advance_window();
        if self.window.deadline().is_some_and(|deadline| deadline <= marks.probes) {
            self.calls.steps.confirm();
            self.advance_window();
        }
        self.calls.forget_hosts_before(marks.mspti - SECOND);
        if self.launches.works_seen() != self.device_progress.1 {
            self.device_progress = (marks.probes, self.launches.works_seen());
        }

        let mut units = Vec::new();
        while self.window.end().is_none() && self.first_span_is_ready(marks) {
            units.extend(self.seal_first_span());
        }
        units
    }

    fn advance_window(&mut self) {
        self.take_boundaries();
        self.window.advance(self.calls.steps.tentative().unwrap_or(Time::MAX).min(self.now));
    }

    fn take_boundaries(&mut self) {
        while let Some(boundary) = self.calls.steps.take() {
            if self.recent_ends.len() == 8 {
                self.recent_ends.pop_front();
            }
            self.recent_ends.push_back(boundary.time);
            self.window.step_ended(boundary);
        }
    }

    fn first_span_is_ready(&self, marks: Watermarks) -> bool {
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

    /// Ends the window at `now`, and returns whether that cut it short.
    /// What has been launched is then waited for as usual.
    pub fn abort(&mut self, now: Time) -> bool {
        self.calls.steps.confirm();
        self.take_boundaries();
        self.window.abort(now)
    }

    /// Seals the rest, once the window has ended and the sources have stopped.
    pub fn finish(&mut self) -> Vec<Unit> {
        let Some(end) = self.window.end() else { return Vec::new() };
        self.calls.close_all(end);
        self.hold_finished_calls();
        let mut slices = Vec::new();
        self.markers.close_all(end, |tid| self.calls.track(tid), |time, slice| slices.push((time, slice)));
        self.hold_slices(slices, false);
        (0..self.window.spans.len()).filter_map(|_| self.seal_first_span()).collect()
    }

    pub fn position(&self) -> Position {
        let tentative = self.calls.steps.tentative();
        let ends = || self.recent_ends.iter().copied().chain(tentative);
        let counts = tentative.zip(self.window.origin()).is_some_and(|(time, origin)| time >= origin);
        Position {
            steps_ended: self.window.steps_ended() + u64::from(counts && self.window.end().is_none()),
            last_step_end: ends().next_back(),
            step_time: ends().zip(ends().skip(1)).map(|(earlier, later)| later - earlier).min(),
            window_start: self.window.start(),
            window_end: self.window.end(),
        }
    }

    pub fn signs(&self) -> Signs {
        self.calls.steps.signs()
    }

    /// MSPTI's result codes hide most failures. So a step in which it reported nothing at all, or a stretch of time
    /// before its first record, is not taken for idle. This is the number of those.
    pub fn silent_units(&self) -> u64 {
        self.silent_units
    }

    pub fn doubts(&self) -> Doubts {
        self.doubts
    }

    /// What `source` dropped that bears on the window. A probe's hit before it may have been a step's end.
    pub fn lost(&self, source: Source) -> u64 {
        let start = self.window.start().unwrap_or(Time::MAX);
        match source {
            Source::Probes => self.losses.count(source, Time::MIN, self.window.end().unwrap_or(Time::MAX)),
            Source::Agent => self.losses.count(source, start, Time::MAX),
        }
    }

    fn seal_first_span(&mut self) -> Option<Unit> {
        let span = self.window.spans.pop_front()?;
        let is_sure = self.ends.place(&span, self.window.spans.iter(), &mut self.launches);
        self.doubts.unsure_ends +=
            u64::from(!is_sure && self.window.start().is_some_and(|start| span.end >= start));
        let later = self.waiting.split_off(&(span.end, 0));
        let host_calls = std::mem::replace(&mut self.waiting, later);
        let has_replay = host_calls.values().any(|call| call.is_replay);
        let launched = self.launches.take_before(span.end);

        // Work with no launch is this span's until the device turns to a later one's.
        let works = launched.iter().flat_map(|launched| launched.own.iter().chain(&launched.companions));
        let linked_until = works.map(|work| work.end).max();
        let next_work = has_replay.then(|| {
            let next_replay = self.waiting.values().find(|call| call.is_replay).map(|call| call.slice.start);
            next_replay.into_iter().chain(self.launches.next_linked_start()).min().unwrap_or(Time::MAX)
        });
        let mut unlinked =
            self.launches.take_unlinked_before(linked_until.max(next_work).unwrap_or(0).max(span.end));
        let unanswered: usize =
            launched.iter().map(|it| it.lost.len() + usize::from(it.own.is_empty())).sum();
        unlinked.extend(self.launches.take_mislabelled(unanswered.saturating_sub(unlinked.len())));
        let busy_until = self.device_busy_until;
        self.device_busy_until =
            busy_until.max(linked_until).max(unlinked.iter().map(|it| it.work.end).max());
        let (step, whole) = match span.use_ {
            SpanUse::Skip => return None,
            SpanUse::Step { number, whole } => (Some(number), whole),
            SpanUse::Time => (None, true),
        };

        let was_running = self.device_span.is_some_and(|(from, to)| from <= span.start && span.end <= to);
        let is_empty = launched.is_empty() && unlinked.is_empty() && !has_replay;
        let was_silent =
            was_running && is_empty && ((step.is_some() && whole) || self.launches.is_untouched());
        self.silent_units += u64::from(was_silent);

        let host_calls = host_calls.into_values().filter_map(|call| self.trim(call, &span)).collect();
        let mut sealer = Sealer::new(&self.calls, &mut self.doubts, host_calls, self.order.is_some());
        launched.into_iter().for_each(|launched| sealer.add_launch(launched));
        sealer.add_unlinked(unlinked);
        let (mut slices, unanswered) = sealer.finish(was_running);
        slices.extend(self.losses.slices(span.start, span.end));
        let missing = unanswered + self.losses.count(Source::Agent, span.start, span.end);
        Some(Unit {
            step,
            start: span.start,
            end: span.end,
            partial: !whole || self.armed_at.is_none_or(|armed_at| armed_at > span.start),
            device: (was_running && !was_silent).then_some(DeviceCoverage { missing, busy_until }),
            slices,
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
