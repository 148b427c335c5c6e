//! Builds sealed units from live events.
//!
//! Work belongs to the step that issued it, however late it runs. A unit is sealed when all its launches have their
//! device records, or when those are no longer to be expected; what has not come by then is counted as missing.

mod calls;
mod cut;
mod launches;
mod markers;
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
use self::cut::Fingerprint;
use self::launches::Launches;
use self::markers::Markers;
use self::seal::Sealer;
use self::steps::Steps;
use self::window::{Span, SpanUse, Window};
use super::event::{Event, Loss, Source};
use super::{Category, DeviceCoverage, MILLISECOND, SECOND, Slice, Time, Track, Unit, key};

/// How long after a step's end its queue thread may still be launching its kernels.
const QUEUE_LAG: Time = 100 * MILLISECOND;
/// No unit is sealed sooner than this after its end, so that later steps can help to place that end.
const HOLD: Time = 500 * MILLISECOND;
/// With this many launches waiting, memory matters more than the device's late answers.
const MAX_PENDING_LAUNCHES: usize = 200_000;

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
    armed_at: Option<Time>,
    /// From when to when the device was recorded.
    device_span: Option<(Time, Time)>,
    device_busy_until: Option<Time>,
    /// When the newest device record arrived, and how many there had been.
    device_progress: (Time, u64),
    /// The last launches that were sealed, and those of them that closed a step.
    sealed_launches: Vec<Fingerprint>,
    closing_tail: Vec<Fingerprint>,
    losses: Vec<Loss>,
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
            armed_at: None,
            device_span: None,
            device_busy_until: None,
            device_progress: (now, 0),
            sealed_launches: Vec::new(),
            closing_tail: Vec::new(),
            losses: Vec::new(),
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

    pub fn device_started(&mut self, time: Time, last_stale_id: u64) {
        self.device_span = Some((time, Time::MAX));
        self.launches.last_stale_id = last_stale_id;
    }

    /// The device's source broke off, and has said nothing of what came after `time`.
    pub fn device_stopped(&mut self, time: Time) {
        self.device_span = self.device_span.map(|(start, end)| (start, end.min(time)));
    }

    pub fn push(&mut self, event: Event) {
        match event {
            Event::ThreadName { tid, name } => self.calls.name_thread(tid, name),
            Event::Entry(entry) => self.calls.enter(entry),
            Event::Exit(exit) => self.calls.exit(exit),
            Event::Api(record) => self.launches.push_api(record, &self.calls),
            Event::Work(work) => self.launches.push_work(work),
            Event::Marker(marker) => {
                let mut slices = Vec::new();
                self.markers.push(
                    marker,
                    |tid| self.calls.track(tid),
                    |time, slice| slices.push((time, slice)),
                );
                self.hold_slices(slices);
            }
            Event::Loss(loss) => self.note_loss(loss),
        }
        self.hold_finished_calls();
    }

    fn note_loss(&mut self, loss: Loss) {
        if loss.source == Source::Probes {
            self.calls.close_all(loss.from);
            self.calls.queue.events_were_lost();
        }
        match self.losses.iter_mut().rev().find(|earlier| earlier.source == loss.source) {
            Some(earlier) if earlier.to >= loss.from => {
                (earlier.count, earlier.to) = (earlier.count + loss.count, loss.to)
            }
            _ => self.losses.push(loss),
        }
    }

    fn hold_slices(&mut self, slices: Vec<(Time, Slice)>) {
        for (issued, slice) in slices {
            let serial = self.calls.next_serial();
            self.waiting.insert((issued, serial), Call { slice, serial, issued, cause: None });
        }
    }

    fn hold_finished_calls(&mut self) {
        // MSPTI reports markers itself, with their domains and device sides.
        let has_mspti = self.device_span.is_some();
        for call in self
            .calls
            .finished
            .drain(..)
            .filter(|call| !(has_mspti && call.slice.category == Category::Marker))
        {
            self.waiting.insert((call.issued, call.serial), call);
        }
    }

    /// Takes note of how far the sources have got, and returns the units that are ready.
    /// Once the window has closed, the rest waits for [`Self::finish`]: stopping MSPTI can bring more records.
    pub fn advance(&mut self, marks: Watermarks) -> Vec<Unit> {
        self.calls.advance(marks.probes);
        if self.window.deadline().is_some_and(|deadline| deadline <= marks.probes) {
            self.calls.steps.confirm();
        }
        self.take_boundaries();
        self.window.advance(self.calls.steps.tentative().unwrap_or(marks.probes));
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
        self.hold_slices(slices);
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

    /// MSPTI's result codes hide most failures, so a device that reports nothing at all is not taken for idle.
    pub fn device_was_silent(&self) -> bool {
        self.device_span.is_some() && self.window.start().is_some() && self.launches.is_untouched()
    }

    pub fn doubts(&self) -> Doubts {
        self.doubts
    }

    /// What `source` dropped that bears on the window. A probe's hit before it may have been a step's end.
    pub fn lost(&self, source: Source) -> u64 {
        let start = self.window.start().unwrap_or(Time::MAX);
        let end = self.window.end().map_or(Time::MAX, |end| end + QUEUE_LAG);
        let matters = |loss: &&Loss| match source {
            Source::Probes => loss.from <= end,
            Source::Agent => loss.to >= start,
        };
        self.losses.iter().filter(|loss| loss.source == source).filter(matters).map(|loss| loss.count).sum()
    }

    fn seal_first_span(&mut self) -> Option<Unit> {
        let span = self.window.spans.pop_front()?;
        self.place_end(&span);
        let later = self.waiting.split_off(&(span.end, 0));
        let host_calls = std::mem::replace(&mut self.waiting, later).into_values();
        let host_calls = host_calls.filter_map(|call| self.trim(call, &span)).collect();
        let launched = self.launches.take_before(span.end);

        let works = launched.iter().flat_map(|launched| launched.own.iter().chain(&launched.companions));
        let linked_until = works.map(|work| work.end).max();
        let unlinked = self.launches.take_unlinked_before(span.end.max(linked_until.unwrap_or(0)));
        let busy_until = self.device_busy_until;
        self.device_busy_until = busy_until.max(linked_until).max(unlinked.iter().map(|work| work.end).max());
        let (step, whole) = match span.use_ {
            SpanUse::Skip => return None,
            SpanUse::Step { number, whole } => (Some(number), whole),
            SpanUse::Time => (None, true),
        };

        let mut sealer = Sealer::new(&self.calls, &mut self.doubts, host_calls);
        launched.into_iter().for_each(|launched| sealer.add_launch(launched));
        sealer.add_unlinked(unlinked, self.launches.last_stale_id);
        let (mut slices, mut missing) = sealer.finish();
        for loss in self.losses.iter().filter(|loss| loss.from < span.end && loss.to >= span.start) {
            missing += if loss.source == Source::Agent { loss.count } else { 0 };
            slices.push(loss_slice(loss, &span));
        }
        let is_recorded = !self.device_was_silent()
            && self.device_span.is_some_and(|(from, to)| from <= span.start && span.end <= to);
        Some(Unit {
            step,
            start: span.start,
            end: span.end,
            partial: !whole || self.armed_at.is_none_or(|armed_at| armed_at > span.start),
            device: is_recorded.then_some(DeviceCoverage { missing, busy_until }),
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

    /// Moves into `span` the launches that its step's queue made after the step had ended; see [`cut`].
    fn place_end(&mut self, span: &Span) {
        let placed_by_time = |from, to| self.launches.issued_in(from, to).filter(|it| it.is_placed_by_time());
        let fingerprint = |launch| self.launches.fingerprint(launch).unwrap_or(0);
        let mut launches = std::mem::take(&mut self.sealed_launches);
        let sealed = launches.len();
        launches.extend(placed_by_time(Time::MIN, span.end).map(fingerprint));
        let mut cut = launches.len();

        if let Some(stepping_thread) = span.ended_by {
            let next_end = self.window.spans.front().map_or(Time::MAX, |next| next.end);
            let is_queued = |launch: &&launches::Launch| launch.record.tid != stepping_thread;
            let after: Vec<_> =
                placed_by_time(span.end, next_end.min(span.end + QUEUE_LAG)).take_while(is_queued).collect();
            launches.extend(after.iter().copied().map(fingerprint));

            let tail_of = |later: &Span| {
                let mut tail: Vec<_> =
                    placed_by_time(Time::MIN, later.end).rev().take(cut::TAIL).map(fingerprint).collect();
                tail.reverse();
                tail
            };
            let later_steps = self.window.spans.iter().filter(|later| later.ended_by.is_some()).take(8);
            let tails: Vec<_> = later_steps.map(tail_of).chain([self.closing_tail.clone()]).collect();
            // A span before the window may be a fragment, so the next one can be the better measure of a step.
            let next_step =
                self.window.spans.front().map_or(0, |next| placed_by_time(span.end, next.end).count());
            let limit = after.len().min((cut - sealed).max(next_step) / 3);
            let moved: Vec<u64> =
                after[..cut::overhang(&launches, cut, limit, &tails)].iter().map(|it| it.record.id).collect();
            cut += moved.len();
            moved.into_iter().for_each(|id| self.launches.move_to(id, span.end - 1));
            self.closing_tail = launches[cut.saturating_sub(cut::TAIL)..cut].to_vec();
        }
        self.sealed_launches = launches[cut.saturating_sub(16 * cut::TAIL)..cut].to_vec();
    }
}

fn loss_slice(loss: &Loss, span: &Span) -> Slice {
    let name = match loss.source {
        Source::Probes => "probe events lost",
        Source::Agent => "MSPTI records lost",
    };
    let (start, end) = (loss.from.max(span.start), loss.to.min(span.end));
    let mut slice = Slice::new(Category::Health, name.into(), Track::Health, start, end);
    slice.set(key::COUNT, loss.count);
    slice
}
