//! Cuts time into the spans that become units, and those before the window, which are thrown away.
//!
//! Step 0 is the one under way at the origin. Step N starts when the Nth step's end has been seen.

use std::collections::VecDeque;

use super::steps::Boundary;
use crate::timeline::{SECOND, Time};

/// Where there are no steps, a span ends after this long, so that memory stays flat.
const STEPLESS_SPAN: Time = SECOND;
/// In a timed window, a step that lasts longer than this is no longer waited for.
const LONGEST_TIMED_STEP: Time = 60 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    /// 0 starts at the origin.
    pub first_step: u64,
    pub length: Length,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Steps(u64),
    Time(Time),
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
    extent: Extent,
    origin: Option<Time>,
    /// Ends of steps that wait for the origin to be chosen.
    early: Vec<Boundary>,
    steps_ended: u64,
    /// Where the next span starts, and whether a step starts there too.
    cursor: Time,
    cursor_is_boundary: bool,
    start: Option<Time>,
    end: Option<Time>,
    pub spans: VecDeque<Span>,
}

impl Window {
    pub fn new(extent: Extent, now: Time) -> Self {
        Self {
            extent,
            origin: None,
            early: Vec::new(),
            steps_ended: 0,
            cursor: now,
            cursor_is_boundary: false,
            start: None,
            end: None,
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
        for boundary in std::mem::take(&mut self.early) {
            self.step_ended(boundary);
        }
    }

    pub fn step_ended(&mut self, boundary: Boundary) {
        let Some(origin) = self.origin else { return self.early.push(boundary) };
        if boundary.time >= origin {
            self.pass_fixed_times(boundary.time);
        }
        if self.end.is_some() {
            return;
        }
        let use_ = match self.extent.length {
            _ if self.start.is_none() => SpanUse::Skip,
            _ => SpanUse::Step { number: self.steps_ended, whole: self.cursor_is_boundary },
        };
        self.cut(boundary.time, Some(boundary.tid), use_);
        if boundary.time < origin {
            return;
        }
        self.steps_ended += 1;
        if self.steps_ended == self.extent.first_step {
            self.start = Some(self.cursor);
        }
        if self.extent.length == Length::Steps(self.steps_ended.saturating_sub(self.extent.first_step)) {
            self.end = Some(self.cursor);
        }
    }

    /// No further step can turn out to have ended before `horizon`.
    pub fn advance(&mut self, horizon: Time) {
        if self.origin.is_none() {
            return;
        }
        self.pass_fixed_times(horizon);
        let (longest, use_) = match self.extent.length {
            _ if self.end.is_some() => return,
            _ if self.start.is_none() => (STEPLESS_SPAN, SpanUse::Skip),
            Length::Time(_) if self.cursor_is_boundary => (LONGEST_TIMED_STEP, SpanUse::Time),
            Length::Time(_) => (STEPLESS_SPAN, SpanUse::Time),
            Length::Steps(_) => return,
        };
        // The margin keeps the launches just before a step's end in one span with it.
        if horizon - self.cursor > longest + STEPLESS_SPAN / 2 {
            self.cut(self.cursor + longest, None, use_);
        }
    }

    /// The time at which a timed window will end.
    pub fn deadline(&self) -> Option<Time> {
        match self.extent.length {
            Length::Time(length) => self.start.map(|start| start.saturating_add(length)),
            Length::Steps(_) => None,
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
        if let Some(origin) = self.origin.filter(|origin| *origin <= now)
            && self.extent.first_step == 0
            && self.start.is_none()
        {
            self.cut(origin, None, SpanUse::Skip);
            self.start = Some(self.cursor);
        }
        if let Some(deadline) = self.deadline().filter(|deadline| *deadline <= now && self.end.is_none()) {
            self.close(deadline);
        }
    }

    /// Ends the window between two ends of steps.
    fn close(&mut self, at: Time) {
        let is_in_step = self.cursor_is_boundary || matches!(self.extent.length, Length::Steps(_));
        self.cut(
            at,
            None,
            if is_in_step { SpanUse::Step { number: self.steps_ended, whole: false } } else { SpanUse::Time },
        );
        self.end = Some(self.cursor);
    }

    fn cut(&mut self, at: Time, ended_by: Option<u32>, use_: SpanUse) {
        let end = at.max(self.cursor);
        self.spans.push_back(Span { start: self.cursor, end, ended_by, use_ });
        (self.cursor, self.cursor_is_boundary) = (end, ended_by.is_some());
    }
}
