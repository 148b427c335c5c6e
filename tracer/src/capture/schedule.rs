//! When to arm, from when to count steps, and when to give up.
//!
//! Steps are counted from the attach. If the window would open before everything can be armed, the attach is
//! not over until it has been: counting starts then, and so a default window is never late.

use tracer_analysis::model::{MILLISECOND, SECOND, Time};

use super::assemble::{SETTLE, StepPosition, WindowLength, WindowSpec};
use super::{CaptureOptions, Start};

/// How long the job's pace is watched before counting starts.
const LOOK: Time = 250 * MILLISECOND;
/// A window nearer than this at the attach is armed for before counting starts.
const TOO_NEAR: Time = 500 * MILLISECOND;
/// How far ahead of the window arming starts, and at least two whole steps: one for the probes that calibrate.
const LEAD: Time = 2 * SECOND;
/// The pace of a job that has yet to start is not known, so a window up to this step is armed for at once.
const NEAR_BIRTH: u64 = 100;
/// Without `--timeout`, a capture gives up when no step has ended for this long.
pub const DEFAULT_PATIENCE: Time = 600 * SECOND;

pub struct Schedule {
    pub extent: WindowSpec,
    pub timeout: Option<Time>,
    pub start: Start,
    pub start_time: Option<Time>,
    /// Or the time to start at, if that is later.
    pub attached_at: Time,
    pub origin: Option<Time>,
    pub armed_at: Option<Time>,
    /// Counting starts at the job's first word of its own count; or, for a window that is near, with the vendor's profiler.
    waits_for_count: bool,
    waits_for_profiler: bool,
    stage: Stage,
    new_origin: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Arming,
    Armed,
}

impl Schedule {
    pub fn new(extent: WindowSpec, options: &CaptureOptions, now: Time) -> Self {
        Self {
            extent,
            timeout: options.timeout,
            start: options.start,
            start_time: options.start_time,
            attached_at: now.max(options.start_time.unwrap_or(now)),
            origin: None,
            armed_at: None,
            waits_for_count: options.python.counts_by_job,
            waits_for_profiler: options.python.profiler.is_some() && !options.start.is_of_new_job(),
            stage: Stage::Waiting,
            new_origin: None,
        }
    }

    /// True once, when arming should begin.
    pub fn should_arm(&mut self, now: Time, position: &StepPosition) -> bool {
        if self.stage != Stage::Waiting || now < self.attached_at - LEAD || self.waits_for_count {
            return false;
        }
        let whole_steps_left = self.extent.first_step.saturating_sub(position.steps_ended + 1);
        let time_left = position
            .step_time
            .map(|step| step.saturating_mul(whole_steps_left.try_into().unwrap_or(Time::MAX)));
        let near = if self.start == Start::AtBirth {
            NEAR_BIRTH
        } else {
            2
        };
        let is_due = if self.origin.is_some() {
            whole_steps_left <= 1 || time_left.is_some_and(|left| left <= LEAD)
        } else if self.extent.first_step <= near || time_left.is_some_and(|left| left <= TOO_NEAR) {
            true
        } else {
            if time_left.is_some() || self.start == Start::AtBirth || now - self.attached_at > LOOK {
                self.start_counting(self.attached_at);
            }
            false
        };
        if is_due {
            self.stage = Stage::Arming;
        }
        is_due
    }

    pub fn is_arming(&self) -> bool {
        self.stage == Stage::Arming
    }

    pub fn armed(&mut self, now: Time) {
        (self.stage, self.armed_at) = (Stage::Armed, Some(now));
        if !self.waits_for_profiler {
            self.count_unless_counting(now + SETTLE);
        }
    }

    pub fn count_unless_counting(&mut self, from: Time) {
        if self.origin.is_none() {
            self.start_counting(self.attached_at.max(from));
        }
    }

    /// The assembler has been given the job's own count.
    pub fn has_counted_from(&mut self, time: Time) {
        self.waits_for_count = false;
        self.origin.get_or_insert(time);
    }

    /// A timed window may have no steps, and must not pay for waiting for one. A new job's first is long in coming.
    pub fn is_calibration_overdue(&self, now: Time) -> bool {
        let patience = match self.extent.length {
            _ if self.start.is_of_new_job() => DEFAULT_PATIENCE,
            WindowLength::WHOLE_JOB => 30 * SECOND,
            _ => SECOND,
        };
        self.extent.is_by_time() && self.origin.is_some_and(|origin| now - origin > patience)
    }

    fn start_counting(&mut self, origin: Time) {
        (self.origin, self.new_origin) = (Some(origin), Some(origin));
    }

    /// The time from which steps count, once, when it has been chosen.
    pub fn take_origin(&mut self) -> Option<Time> {
        self.new_origin.take()
    }

    /// Only the wait for steps is bounded: a timed window that has opened runs its course.
    pub fn has_timed_out(&self, now: Time, position: &StepPosition) -> bool {
        let waits_for_steps = match self.extent.length {
            WindowLength::Steps(_) => position.window_end.is_none(),
            WindowLength::Time(_) => {
                position.window_start.is_none() && (self.extent.first_step > 0 || self.waits_for_profiler)
            }
        };
        waits_for_steps
            && match self.timeout {
                Some(timeout) => now - self.attached_at > timeout,
                None => now - position.last_step_end.unwrap_or(self.attached_at) > DEFAULT_PATIENCE,
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(first_step: u64) -> Schedule {
        Schedule::new(
            WindowSpec {
                first_step,
                length: WindowLength::Steps(1),
            },
            &CaptureOptions::default(),
            0,
        )
    }

    fn after(steps_ended: u64, step_time: Time) -> StepPosition {
        StepPosition {
            steps_ended,
            step_time: Some(step_time),
            ..StepPosition::default()
        }
    }

    #[test]
    fn slow_steps_count_from_the_attach_and_are_armed_for_two_steps_ahead() {
        let mut schedule = schedule(10);
        assert!(!schedule.should_arm(SECOND, &StepPosition::default()));
        assert_eq!(schedule.take_origin(), Some(0));
        assert!(!schedule.should_arm(70 * SECOND, &after(7, 10 * SECOND)));
        assert!(schedule.should_arm(80 * SECOND, &after(8, 10 * SECOND)));
    }

    #[test]
    fn fast_steps_count_from_when_everything_is_armed() {
        let mut schedule = schedule(10);
        assert!(schedule.should_arm(5 * MILLISECOND, &after(0, MILLISECOND)));
        assert_eq!(schedule.take_origin(), None);
        schedule.armed(SECOND);
        assert_eq!(schedule.take_origin(), Some(SECOND + SETTLE));
    }
}
