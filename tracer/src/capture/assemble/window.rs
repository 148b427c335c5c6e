//! Counts steps, opens and closes the window, and divides time into segments.
//!
//! Step 0 is the one under way at the *origin*. Step N starts when N ends of steps have been seen. A segment
//! ends where a step does. If no step ends for a long time, a segment is ended by the clock, so that events
//! do not pile up. Only a window that is counted in steps waits for a step however long it takes.

use std::collections::VecDeque;
use std::mem;

use tracer_analysis::model::{SECOND, Time};

use super::step_finder::StepEnd;
use super::window_spec::{WindowLength, WindowSpec};

/// Where there are no steps, a segment ends after this long.
const STEPLESS_SEGMENT: Time = SECOND;
/// In a timed window, a step that lasts longer than this is no longer waited for.
const MAX_TIMED_STEP: Time = 60 * SECOND;
/// How many ends of steps are remembered for comparing our count with the job's.
const MAX_COUNTED_ENDS: usize = 1024;

/// A stretch of time whose events are sealed together.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub start: Time,
    pub end: Time,
    /// The thread that ended a step at `end`, if a step ended there.
    pub ended_by: Option<u32>,
    pub kind: SegmentKind,
}

/// What becomes of a segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SegmentKind {
    /// It is thrown away.
    BeforeWindow,
    /// It is recorded as a step, or as a part of one.
    Step { number: u64, is_whole: bool },
    /// It is recorded as a stretch of time that is in no step.
    Stepless,
}

impl Segment {
    pub fn ends_step(&self) -> bool {
        self.ended_by.is_some()
    }

    pub fn step_number(&self) -> Option<u64> {
        match self.kind {
            SegmentKind::Step { number, .. } => Some(number),
            SegmentKind::BeforeWindow | SegmentKind::Stepless => None,
        }
    }
}

/// A step's end, with our count of the steps that had ended by then.
#[derive(Clone)]
struct CountedEnd {
    time: Time,
    steps_ended: u64,
}

/// A time at which one segment ends and a step begins.
#[derive(Clone, Copy)]
enum Edge {
    StepEnd(StepEnd),
    WaitEnd(Time),
}

/// The state of a capture's window, and the segments that wait to be sealed.
#[derive(Clone)]
pub struct Window {
    spec: WindowSpec,
    origin: Option<Time>,
    /// The origin is the start of the job's first step.
    is_from_job_start: bool,
    /// The window may not open yet, because the ranks have not agreed where.
    is_held: bool,
    /// A window that opens in step 0 does so no earlier than this.
    not_before: Time,
    /// A window that follows those of other ranks closes at this time.
    closes_at: Time,
    /// Ends of steps that wait for the origin to be chosen, or for the window to be released.
    deferred_ends: Vec<Edge>,

    steps_ended: u64,
    /// This many further ends are not counted.
    ends_to_ignore: u64,
    /// The last ends that were counted.
    counted_ends: VecDeque<CountedEnd>,

    /// Where the next segment starts.
    cursor: Time,
    /// A step starts there too.
    is_cursor_at_step_start: bool,
    /// An engine has no request, so no step is under way.
    pub is_engine_waiting: bool,
    start: Option<Time>,
    end: Option<Time>,
    /// The oldest comes first.
    pub segments: VecDeque<Segment>,
}

impl Window {
    pub fn new(spec: WindowSpec, now: Time) -> Self {
        Self {
            spec,
            origin: None,
            is_from_job_start: false,
            is_held: false,
            not_before: Time::MIN,
            closes_at: Time::MAX,
            deferred_ends: Vec::new(),
            steps_ended: 0,
            ends_to_ignore: 0,
            counted_ends: VecDeque::new(),
            cursor: now,
            is_cursor_at_step_start: false,
            is_engine_waiting: false,
            start: None,
            end: None,
            segments: VecDeque::new(),
        }
    }

    pub fn steps_ended(&self) -> u64 {
        self.steps_ended
    }

    /// Whether the window opens at the start of a step, and not at the origin.
    pub fn opens_at_a_step(&self) -> bool {
        self.spec.first_step > 0
    }

    pub fn origin(&self) -> Option<Time> {
        self.origin
    }

    pub fn start(&self) -> Option<Time> {
        self.start
    }

    pub fn end(&self) -> Option<Time> {
        self.end
    }

    /// The window's last segment, if the window has closed and that segment is not yet sealed.
    pub fn final_segment(&self) -> Option<&Segment> {
        self.segments.back().filter(|_| self.end.is_some())
    }

    /// Counts steps from `origin`, which may lie in the past or in the future.
    pub fn count_from(&mut self, origin: Time) {
        self.origin = Some(origin);
        self.replay_deferred_ends();
    }

    /// Counts steps from `origin`, at which the job's first step starts.
    pub fn count_from_job_start(&mut self, origin: Time) {
        self.is_from_job_start = true;
        self.count_from(origin);
    }

    /// Takes the job's own count: with the first step that ends after `time`, `finished` steps have finished.
    ///
    /// Returns whether our count is the same, or could be made the same. It returns `None` until that step
    /// has ended.
    pub fn count_by_job(&mut self, time: Time, finished: u64) -> Option<bool> {
        if self.origin.is_none() {
            self.steps_ended = finished.saturating_sub(1);
            self.count_from(time);
            return Some(true);
        }
        let our_count = self.counted_ends.iter().find(|end| end.time >= time)?.steps_ended;
        let corrected = |count: u64| count.saturating_add(finished).saturating_sub(our_count);
        let can_correct = self.start.is_none() && corrected(self.steps_ended) < self.spec.first_step;
        if can_correct {
            self.steps_ended = corrected(self.steps_ended);
            for end in &mut self.counted_ends {
                end.steps_ended = corrected(end.steps_ended);
            }
        }
        Some(can_correct || our_count == finished)
    }

    fn replay_deferred_ends(&mut self) {
        for edge in mem::take(&mut self.deferred_ends) {
            self.on_edge(edge);
        }
    }

    /// Keeps the window from opening until [`Self::release`].
    pub fn hold(&mut self) {
        self.is_held = true;
    }

    /// Whether the window would have opened if it were not held.
    pub fn is_held_back(&self, now: Time) -> bool {
        let is_due = |origin| !self.deferred_ends.is_empty() || (self.spec.first_step == 0 && origin <= now);
        self.is_held && self.origin.is_some_and(is_due)
    }

    /// Lets the window open, with `shift` taken off every step's number.
    ///
    /// Only a window that goes by time may have a `shift` below 0. Steps that ended before `not_before` while the
    /// window was held do not count.
    pub fn release(&mut self, shift: i64, not_before: Option<Time>) {
        self.is_held = false;
        self.not_before = not_before.unwrap_or(Time::MIN);
        self.ends_to_ignore = shift.max(0).unsigned_abs();
        if self.spec.first_step > 0 {
            let early_ends = self
                .deferred_ends
                .iter()
                .filter(|edge| matches!(edge, Edge::StepEnd(end) if end.time < self.not_before));
            self.ends_to_ignore += early_ends.count() as u64;
        }
        self.steps_ended += shift.min(0).unsigned_abs();
        self.replay_deferred_ends();
    }

    /// Replaces the window that was asked for with one between two times. Either may not be known yet.
    pub fn follow(&mut self, from: Option<Time>, until: Option<Time>) {
        self.spec = WindowSpec::OPEN_ENDED;
        self.closes_at = until.unwrap_or(Time::MAX);
        self.release(0, Some(from.unwrap_or(Time::MAX)));
    }

    /// Whether the next end of a step will raise the count.
    pub fn counts_next_end(&self) -> bool {
        self.end.is_none() && self.ends_to_ignore == 0
    }

    pub fn on_step_ended(&mut self, end: StepEnd) {
        self.on_edge(Edge::StepEnd(end));
    }

    /// An engine has got work again, and begins a step.
    pub fn on_wait_ended(&mut self, time: Time) {
        self.on_edge(Edge::WaitEnd(time));
    }

    fn on_edge(&mut self, edge: Edge) {
        let Some(origin) = self.origin else {
            self.deferred_ends.push(edge);
            return;
        };
        let (Edge::StepEnd(StepEnd { time, .. }) | Edge::WaitEnd(time)) = edge;
        let is_after_origin = time >= origin;
        if self.is_held && is_after_origin && self.steps_ended + 1 >= self.spec.first_step {
            self.deferred_ends.push(edge);
            return;
        }
        if is_after_origin {
            self.open_or_close_by_time(time, matches!(edge, Edge::WaitEnd(_)));
        }
        if self.end.is_some() {
            return;
        }
        let Edge::StepEnd(end) = edge else {
            self.end_segment(time, None, self.kind_without_step());
            self.is_cursor_at_step_start = true;
            return;
        };
        let kind = match self.start {
            None => SegmentKind::BeforeWindow,
            Some(_) => SegmentKind::Step {
                number: self.steps_ended,
                is_whole: self.is_cursor_at_step_start,
            },
        };
        self.end_segment(end.time, Some(end.tid), kind);
        if is_after_origin {
            self.count_step(end.time);
        }
    }

    /// Counts the step that has ended at the cursor, and opens or closes the window there if the count says
    /// so.
    fn count_step(&mut self, time: Time) {
        if self.ends_to_ignore > 0 {
            self.ends_to_ignore -= 1;
            return;
        }
        self.steps_ended += 1;
        if self.counted_ends.len() == MAX_COUNTED_ENDS {
            self.counted_ends.pop_front();
        }
        self.counted_ends.push_back(CountedEnd {
            time,
            steps_ended: self.steps_ended,
        });

        if self.steps_ended == self.spec.first_step {
            self.start = Some(self.cursor);
        }
        let steps_recorded = self.steps_ended.saturating_sub(self.spec.first_step);
        if self.spec.length == WindowLength::Steps(steps_recorded) {
            self.end = Some(self.cursor);
        }
    }

    /// Acts on the passing of time. No further step can turn out to have ended before `now`.
    pub fn advance(&mut self, now: Time) {
        if self.origin.is_none() || self.is_held_back(now) {
            return;
        }
        self.open_or_close_by_time(now, self.is_engine_waiting);
        if self.end.is_some() {
            return;
        }
        let max_length = match self.spec.length {
            _ if self.start.is_none() || self.is_engine_waiting => STEPLESS_SEGMENT,
            WindowLength::Time(_) if self.is_cursor_at_step_start => MAX_TIMED_STEP,
            WindowLength::Time(_) => STEPLESS_SEGMENT,
            WindowLength::Steps(_) => return,
        };
        // The margin keeps the launches just before a step's end in one segment with that end.
        let margin = STEPLESS_SEGMENT / 2;
        if now - self.cursor > max_length + margin {
            self.end_segment(self.cursor + max_length, None, self.kind_without_step());
        }
    }

    fn kind_without_step(&self) -> SegmentKind {
        match self.start {
            None => SegmentKind::BeforeWindow,
            Some(_) => SegmentKind::Stepless,
        }
    }

    /// The time at which a timed window will close, once it has opened.
    pub fn deadline(&self) -> Option<Time> {
        match self.spec.length {
            WindowLength::Time(length) => self
                .start
                .map(|start| start.saturating_add(length).min(self.closes_at)),
            WindowLength::Steps(_) => None,
        }
    }

    /// Closes the window now, and keeps the part of a step that was seen. Returns whether that is before its
    /// planned end.
    pub fn abort(&mut self, now: Time) -> bool {
        self.advance(now);
        let is_early = self.end.is_none();
        if self.start.is_some() && is_early {
            self.close_within_step(now, self.is_engine_waiting);
        }
        is_early
    }

    /// Opens a window that starts at the origin, and closes one that lasts a given time. `is_waiting` says that the
    /// time since the cursor is an engine's wait for work.
    fn open_or_close_by_time(&mut self, now: Time, is_waiting: bool) {
        let opens_by_time = self.spec.first_step == 0 && self.ends_to_ignore == 0 && self.start.is_none();
        let opening_time = self.origin.map(|origin| origin.max(self.not_before));
        if let Some(opening_time) = opening_time
            && opens_by_time
            && opening_time <= now
        {
            if opening_time > self.cursor {
                self.end_segment(opening_time, None, SegmentKind::BeforeWindow);
            }
            self.is_cursor_at_step_start |= self.is_from_job_start;
            self.start = Some(self.cursor);
        }
        if let Some(deadline) = self.deadline()
            && deadline <= now
            && self.end.is_none()
        {
            self.close_within_step(deadline, is_waiting);
        }
    }

    /// Closes the window at a time at which no step ends.
    fn close_within_step(&mut self, time: Time, is_waiting: bool) {
        let is_part_of_step = match self.spec.length {
            _ if is_waiting => false,
            WindowLength::Steps(_) => true,
            WindowLength::WHOLE_JOB => false,
            WindowLength::Time(_) => self.is_cursor_at_step_start && self.steps_ended > 0,
        };
        let kind = if is_part_of_step {
            SegmentKind::Step {
                number: self.steps_ended,
                is_whole: false,
            }
        } else {
            SegmentKind::Stepless
        };
        self.end_segment(time, None, kind);
        self.end = Some(self.cursor);
    }

    fn end_segment(&mut self, time: Time, ended_by: Option<u32>, kind: SegmentKind) {
        let end = time.max(self.cursor);
        self.segments.push_back(Segment {
            start: self.cursor,
            end,
            ended_by,
            kind,
        });
        self.cursor = end;
        self.is_cursor_at_step_start = ended_by.is_some();
    }
}
