//! Cuts time into the spans that become units, and those before the window, which are thrown away.
//!
//! Step 0 is the one under way at the origin. Step N starts when the Nth step's end has been seen.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{SECOND, Time};

use super::steps::Boundary;

/// Where there are no steps, a span ends after this long, so that memory stays flat.
const STEPLESS_SPAN: Time = SECOND;
/// In a timed window, a step that lasts longer than this is no longer waited for.
const LONGEST_TIMED_STEP: Time = 60 * SECOND;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct WindowSpec {
    /// 0 starts at the origin.
    pub first_step: u64,
    pub length: WindowLength,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum WindowLength {
    Steps(u64),
    Time(Time),
}

impl WindowLength {
    /// Until the job ends.
    pub const WHOLE_JOB: Self = Self::Time(Time::MAX);
}

impl WindowSpec {
    /// Whether it opens and closes by the clock, whatever steps there are.
    pub fn is_by_time(self) -> bool {
        self.first_step == 0 && matches!(self.length, WindowLength::Time(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: Time,
    pub end: Time,
    /// The thread that ended a step at `end`, if one ended there.
    pub ended_by: Option<u32>,
    pub use_: SpanUse,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpanUse {
    Skip,
    Step { number: u64, whole: bool },
    Time,
}

pub struct Window {
    extent: WindowSpec,
    origin: Option<Time>,
    /// The origin is the start of the job's first step.
    is_from_birth: bool,
    /// It may not open yet.
    is_held: bool,
    /// A window that starts in step 0 does so no earlier than this.
    not_before: Time,
    /// Ends of steps that wait for the origin to be chosen, or for the window to be released.
    early: Vec<Boundary>,
    steps_ended: u64,
    /// This many further ends are not counted.
    uncounted: u64,
    /// Where the next span starts, and whether a step starts there too.
    cursor: Time,
    cursor_is_boundary: bool,
    start: Option<Time>,
    end: Option<Time>,
    /// The last ends that were counted, and the count after each.
    counted: VecDeque<(Time, u64)>,
    pub spans: VecDeque<Span>,
}

impl Window {
    pub fn new(extent: WindowSpec, now: Time) -> Self {
        Self {
            extent,
            origin: None,
            is_from_birth: false,
            is_held: false,
            not_before: Time::MIN,
            early: Vec::new(),
            steps_ended: 0,
            uncounted: 0,
            cursor: now,
            cursor_is_boundary: false,
            start: None,
            end: None,
            counted: VecDeque::new(),
            spans: VecDeque::new(),
        }
    }

    pub fn steps_ended(&self) -> u64 {
        self.steps_ended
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

    /// Steps are counted from `origin`, which may lie in the past or the future.
    pub fn count_from(&mut self, origin: Time) {
        self.origin = Some(origin);
        self.take_early();
    }

    pub fn count_from_birth(&mut self, origin: Time) {
        self.is_from_birth = true;
        self.count_from(origin);
    }

    /// The job says that with the first step to end after `time`, so many have finished. Returns whether our count is the
    /// same or could be made so, and `None` until that step has ended.
    pub fn count_by_job(&mut self, time: Time, finished: u64) -> Option<bool> {
        if self.origin.is_none() {
            self.steps_ended = finished.saturating_sub(1);
            self.count_from(time);
            return Some(true);
        }
        let (_, ours) = *self.counted.iter().find(|(end, _)| *end >= time)?;
        let shifted = |count: u64| count.saturating_add(finished).saturating_sub(ours);
        let can_shift = self.start.is_none() && shifted(self.steps_ended) < self.extent.first_step;
        if can_shift {
            self.steps_ended = shifted(self.steps_ended);
            self.counted
                .iter_mut()
                .for_each(|(_, count)| *count = shifted(*count));
        }
        Some(can_shift || ours == finished)
    }

    fn take_early(&mut self) {
        for boundary in std::mem::take(&mut self.early) {
            self.step_ended(boundary);
        }
    }

    pub fn hold(&mut self) {
        self.is_held = true;
    }

    /// Whether only being held keeps it from having opened.
    pub fn is_held_back(&self, now: Time) -> bool {
        let is_due = |origin| !self.early.is_empty() || (self.extent.first_step == 0 && origin <= now);
        self.is_held && self.origin.is_some_and(is_due)
    }

    /// Lets the window open, with `shift` taken off every step's number.
    /// Only a window that goes by time may be shifted by less than 0.
    pub fn release(&mut self, shift: i64, not_before: Option<Time>) {
        (self.is_held, self.not_before) = (false, not_before.unwrap_or(Time::MIN));
        self.uncounted = shift.max(0).unsigned_abs();
        self.steps_ended += shift.min(0).unsigned_abs();
        self.take_early();
    }

    pub fn counts_next_end(&self) -> bool {
        self.end.is_none() && self.uncounted == 0
    }

    pub fn step_ended(&mut self, boundary: Boundary) {
        let Some(origin) = self.origin else {
            return self.early.push(boundary);
        };
        if self.is_held && boundary.time >= origin && self.steps_ended + 1 >= self.extent.first_step {
            return self.early.push(boundary);
        }
        if boundary.time >= origin {
            self.pass_fixed_times(boundary.time);
        }
        if self.end.is_some() {
            return;
        }
        let use_ = match self.extent.length {
            _ if self.start.is_none() => SpanUse::Skip,
            _ => SpanUse::Step {
                number: self.steps_ended,
                whole: self.cursor_is_boundary,
            },
        };
        self.cut(boundary.time, Some(boundary.tid), use_);
        if boundary.time < origin {
            return;
        }
        if self.uncounted > 0 {
            self.uncounted -= 1;
            return;
        }
        self.steps_ended += 1;
        self.counted.push_back((boundary.time, self.steps_ended));
        self.counted.drain(..self.counted.len().saturating_sub(1024));
        if self.steps_ended == self.extent.first_step {
            self.start = Some(self.cursor);
        }
        if self.extent.length == WindowLength::Steps(self.steps_ended.saturating_sub(self.extent.first_step))
        {
            self.end = Some(self.cursor);
        }
    }

    /// No further step can turn out to have ended before `horizon`.
    pub fn advance(&mut self, horizon: Time) {
        if self.origin.is_none() || self.is_held_back(horizon) {
            return;
        }
        self.pass_fixed_times(horizon);
        let (longest, use_) = match self.extent.length {
            _ if self.end.is_some() => return,
            _ if self.start.is_none() => (STEPLESS_SPAN, SpanUse::Skip),
            WindowLength::Time(_) if self.cursor_is_boundary => (LONGEST_TIMED_STEP, SpanUse::Time),
            WindowLength::Time(_) => (STEPLESS_SPAN, SpanUse::Time),
            WindowLength::Steps(_) => return,
        };
        // The margin keeps the launches just before a step's end in one span with it.
        if horizon - self.cursor > longest + STEPLESS_SPAN / 2 {
            self.cut(self.cursor + longest, None, use_);
        }
    }

    /// The time at which a timed window will end.
    pub fn deadline(&self) -> Option<Time> {
        match self.extent.length {
            WindowLength::Time(length) => self.start.map(|start| start.saturating_add(length)),
            WindowLength::Steps(_) => None,
        }
    }

    /// Ends the window now, if it has not ended, keeping the part of a step that was seen. Returns whether it had not.
    pub fn abort(&mut self, now: Time) -> bool {
        self.advance(now);
        let is_early = self.end.is_none();
        if self.start.is_some() && is_early {
            self.close(now);
        }
        is_early
    }

    /// Opens a window that starts at the origin, and closes one that lasts a given time.
    fn pass_fixed_times(&mut self, now: Time) {
        if let Some(opening) = self
            .origin
            .map(|origin| origin.max(self.not_before))
            .filter(|at| *at <= now)
            && self.extent.first_step == 0
            && self.uncounted == 0
            && self.start.is_none()
        {
            if opening > self.cursor {
                self.cut(opening, None, SpanUse::Skip);
            }
            self.cursor_is_boundary |= self.is_from_birth;
            self.start = Some(self.cursor);
        }
        if let Some(deadline) = self
            .deadline()
            .filter(|deadline| *deadline <= now && self.end.is_none())
        {
            self.close(deadline);
        }
    }

    /// Ends the window between two ends of steps.
    fn close(&mut self, at: Time) {
        let is_in_step = match self.extent.length {
            WindowLength::Steps(_) => true,
            WindowLength::WHOLE_JOB => false,
            WindowLength::Time(_) => self.cursor_is_boundary && self.steps_ended > 0,
        };
        self.cut(
            at,
            None,
            if is_in_step {
                SpanUse::Step {
                    number: self.steps_ended,
                    whole: false,
                }
            } else {
                SpanUse::Time
            },
        );
        self.end = Some(self.cursor);
    }

    fn cut(&mut self, at: Time, ended_by: Option<u32>, use_: SpanUse) {
        let end = at.max(self.cursor);
        self.spans.push_back(Span {
            start: self.cursor,
            end,
            ended_by,
            use_,
        });
        (self.cursor, self.cursor_is_boundary) = (end, ended_by.is_some());
    }
}
