//! Decides when to arm the sources, from when to count steps, and when to give up.
//!
//! Steps are counted from the attach. But if the window would then open before everything can be armed,
//! counting starts only once everything is armed. So a default window is never late.

use tracer_analysis::model::{MILLISECOND, SECOND, Time};

use super::assemble::{SETTLING_TIME, StepPosition, WindowLength, WindowSpec};
use super::options::{CaptureOptions, StartMode};

/// How long the job is watched for the time of a step, before counting starts without knowing it.
const PACE_TIMEOUT: Time = 250 * MILLISECOND;
/// A window that is nearer than this at the attach is armed for before counting starts.
const NEAR_TIME: Time = 500 * MILLISECOND;
/// So is a window that starts no later than this step.
const NEAR_STEP: u64 = 2;
/// The same limit for a job that has not started. It is higher, because the speed of such a job cannot be
/// measured.
const NEAR_STEP_OF_NEW_JOB: u64 = 100;
/// Arming starts this long before the window. It starts at least two steps before, as calibration needs a
/// whole step.
const ARMING_LEAD: Time = 2 * SECOND;
/// Without `--timeout`, a capture gives up when no step has ended for this long.
const NO_STEP_TIMEOUT: Time = 600 * SECOND;
/// The same for the steps of reinforcement learning, in which generation alone can take that long.
const NO_RL_STEP_TIMEOUT: Time = 7200 * SECOND;
/// How long calibration waits for a step in a timed window.
const CALIBRATION_TIMEOUT: Time = SECOND;
/// How long it waits in a window that stays open until the job ends.
const WHOLE_JOB_CALIBRATION_TIMEOUT: Time = 30 * SECOND;

/// The timing of one capture, up to the opening of its window.
pub struct Schedule {
    pub window: WindowSpec,
    pub timeout: Option<Time>,
    /// It applies if there is no `timeout`.
    pub no_step_timeout: Time,
    pub start: StartMode,
    pub start_time: Option<Time>,
    /// The time of the attach, or `start_time` if that is later.
    pub attached_at: Time,
    /// The time from which steps count, once it has been chosen.
    pub origin: Option<Time>,
    pub armed_at: Option<Time>,
    /// Counting starts when the job first reports its own count.
    waits_for_job_count: bool,
    /// For a window that is near, counting starts with the vendor's profiler.
    waits_for_profiler: bool,
    stage: ArmingStage,
    /// The origin, until the assembler has been given it.
    new_origin: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum ArmingStage {
    Waiting,
    Arming,
    Armed,
}

impl Schedule {
    pub fn new(window: WindowSpec, options: &CaptureOptions, now: Time) -> Self {
        Self {
            window,
            timeout: options.timeout,
            no_step_timeout: NO_STEP_TIMEOUT,
            start: options.start,
            start_time: options.start_time,
            attached_at: now.max(options.start_time.unwrap_or(now)),
            origin: None,
            armed_at: None,
            waits_for_job_count: options.python.counts_by_job,
            waits_for_profiler: options.python.profiler.is_some() && !options.start.is_of_new_job(),
            stage: ArmingStage::Waiting,
            new_origin: None,
        }
    }

    /// The steps will be those of reinforcement learning.
    pub fn expect_rl_steps(&mut self) {
        self.no_step_timeout = NO_RL_STEP_TIMEOUT;
    }

    /// From now on, other ranks decide when the window opens and closes.
    pub fn follow(&mut self) {
        self.window = WindowSpec::OPEN_ENDED;
        self.start = StartMode::Following;
    }

    /// Returns true once, when arming should begin. For a distant window, it starts counting before that.
    pub fn should_arm(&mut self, now: Time, position: &StepPosition) -> bool {
        if self.stage != ArmingStage::Waiting
            || now < self.attached_at - ARMING_LEAD
            || self.waits_for_job_count
        {
            return false;
        }
        let whole_steps_left = self.window.first_step.saturating_sub(position.steps_ended + 1);
        let time_left = position
            .step_time
            .map(|step_time| step_time.saturating_mul(whole_steps_left.try_into().unwrap_or(Time::MAX)));
        let is_job_starting = self.start == StartMode::AtJobStart;
        let is_due = if self.origin.is_some() {
            whole_steps_left <= 1 || time_left.is_some_and(|left| left <= ARMING_LEAD)
        } else {
            let near_step = if is_job_starting {
                NEAR_STEP_OF_NEW_JOB
            } else {
                NEAR_STEP
            };
            self.window.first_step <= near_step || time_left.is_some_and(|left| left <= NEAR_TIME)
        };
        if is_due {
            self.stage = ArmingStage::Arming;
        } else if time_left.is_some() || is_job_starting || now - self.attached_at > PACE_TIMEOUT {
            self.ensure_counting_from(self.attached_at);
        }
        is_due
    }

    pub fn is_arming(&self) -> bool {
        self.stage == ArmingStage::Arming
    }

    pub fn on_armed(&mut self, now: Time) {
        self.stage = ArmingStage::Armed;
        self.armed_at = Some(now);
        if !self.waits_for_profiler {
            self.ensure_counting_from(now + SETTLING_TIME);
        }
    }

    /// Starts counting steps from `time`, unless counting has already started.
    pub fn ensure_counting_from(&mut self, time: Time) {
        if self.origin.is_none() {
            self.origin = Some(self.attached_at.max(time));
            self.new_origin = self.origin;
        }
    }

    /// The assembler has been given the job's own count at `time`.
    pub fn on_job_count(&mut self, time: Time) {
        self.waits_for_job_count = false;
        self.origin.get_or_insert(time);
    }

    /// Returns the origin once, when it has been chosen.
    pub fn take_new_origin(&mut self) -> Option<Time> {
        self.new_origin.take()
    }

    /// Whether calibration has waited long enough for a step.
    ///
    /// A timed window may have no steps, and must not pay for the calibration probes all the time. But the
    /// first step of a new job takes long to come.
    pub fn is_calibration_overdue(&self, now: Time) -> bool {
        let timeout = match self.window.length {
            _ if self.start.is_of_new_job() => NO_STEP_TIMEOUT,
            WindowLength::WHOLE_JOB => WHOLE_JOB_CALIBRATION_TIMEOUT,
            _ => CALIBRATION_TIMEOUT,
        };
        self.window.is_by_time() && self.origin.is_some_and(|origin| now - origin > timeout)
    }

    /// Only the wait for steps can time out. A timed window that has opened stays open for its whole length.
    pub fn has_timed_out(&self, now: Time, position: &StepPosition) -> bool {
        let waits_for_steps = match self.window.length {
            WindowLength::Steps(_) => position.window_end.is_none(),
            WindowLength::Time(_) => {
                position.window_start.is_none() && (self.window.first_step > 0 || self.waits_for_profiler)
            }
        };
        let is_overdue = match self.timeout {
            Some(timeout) => now - self.attached_at > timeout,
            None => now - position.last_step_end.unwrap_or(self.attached_at) > self.no_step_timeout,
        };
        waits_for_steps && is_overdue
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
        assert_eq!(schedule.take_new_origin(), Some(0));
        assert!(!schedule.should_arm(70 * SECOND, &after(7, 10 * SECOND)));
        assert!(schedule.should_arm(80 * SECOND, &after(8, 10 * SECOND)));
    }

    #[test]
    fn fast_steps_count_from_when_everything_is_armed() {
        let mut schedule = schedule(10);
        assert!(schedule.should_arm(5 * MILLISECOND, &after(0, MILLISECOND)));
        assert_eq!(schedule.take_new_origin(), None);
        schedule.on_armed(SECOND);
        assert_eq!(schedule.take_new_origin(), Some(SECOND + SETTLING_TIME));
    }
}
