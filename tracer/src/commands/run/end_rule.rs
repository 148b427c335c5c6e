//! Decides when the tracer of a new job is done.

use std::time::{Duration, Instant};

/// Once every window is over, further ranks are waited for this long.
const LATE_RANK_TIMEOUT: Duration = Duration::from_millis(300);
/// If the command has ended and no trainer has come for this long, the user is told why we still wait.
const BACKGROUND_NOTICE_DELAY: Duration = Duration::from_secs(2);

/// What the tracer knows of the job at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct JobState {
    pub is_stop_requested: bool,
    /// The command that we started has exited. A launcher may leave its ranks to start in the background.
    pub has_command_ended: bool,
    /// The command has exited, and has left no process running.
    pub has_no_processes: bool,
    /// At least one process counts as a trainer.
    pub has_trainers: bool,
    /// A trainer is still being captured.
    pub is_capturing: bool,
    /// The user asked for a window, and a trainer has recorded all of it.
    pub has_recorded_window: bool,
}

/// What the tracer does next.
#[derive(Debug, PartialEq)]
pub(super) enum NextAction {
    Continue,
    /// Continue, and say that only what the command left in the background is still waited for.
    WaitForBackground,
    Finish,
}

/// The rule for when to finish, with the times from which its two waits count.
#[derive(Default)]
pub(super) struct EndRule {
    windows_over_since: Option<Instant>,
    in_background_since: Option<Instant>,
}

impl EndRule {
    pub fn decide(&mut self, job: JobState, now: Instant) -> NextAction {
        if !job.is_capturing && job.has_recorded_window {
            self.windows_over_since.get_or_insert(now);
        } else {
            self.windows_over_since = None;
        }
        let are_late_ranks_over = self
            .windows_over_since
            .is_some_and(|since| now - since > LATE_RANK_TIMEOUT);
        let is_job_over = job.has_command_ended && (job.has_trainers || job.has_no_processes);
        if !job.is_capturing && (job.is_stop_requested || is_job_over || are_late_ranks_over) {
            return NextAction::Finish;
        }

        if job.has_command_ended && !job.has_trainers {
            let since = *self.in_background_since.get_or_insert(now);
            if now - since > BACKGROUND_NOTICE_DELAY {
                return NextAction::WaitForBackground;
            }
        }
        NextAction::Continue
    }
}

#[cfg(test)]
mod tests {
    use super::NextAction::{Continue, Finish, WaitForBackground};
    use super::*;

    /// The decision for each state, which comes with its time in milliseconds.
    fn decisions<const N: usize>(states: [(u64, JobState); N]) -> [NextAction; N] {
        let start = Instant::now();
        let mut rule = EndRule::default();
        states.map(|(milliseconds, job)| rule.decide(job, start + Duration::from_millis(milliseconds)))
    }

    #[test]
    fn a_rank_that_comes_late_restarts_the_wait_for_further_ranks() {
        let recorded = JobState {
            has_trainers: true,
            has_recorded_window: true,
            ..JobState::default()
        };
        let late_rank = JobState {
            is_capturing: true,
            ..recorded
        };
        assert_eq!(
            decisions([
                (0, recorded),
                (200, late_rank),
                (400, recorded),
                (700, recorded),
                (701, recorded)
            ]),
            [Continue, Continue, Continue, Continue, Finish]
        );
    }

    #[test]
    fn a_process_that_only_checks_the_device_does_not_end_the_trace() {
        let checked = JobState {
            has_trainers: true,
            ..JobState::default()
        };
        let ended = JobState {
            has_command_ended: true,
            ..checked
        };
        assert_eq!(
            decisions([(0, checked), (60_000, checked), (60_001, ended)]),
            [Continue, Continue, Finish]
        );
    }

    #[test]
    fn what_a_launcher_left_in_the_background_is_waited_for_until_it_is_gone() {
        let background = JobState {
            has_command_ended: true,
            ..JobState::default()
        };
        let gone = JobState {
            has_no_processes: true,
            ..background
        };
        assert_eq!(
            decisions([(0, background), (2001, background), (2002, gone)]),
            [Continue, WaitForBackground, Finish]
        );
    }

    #[test]
    fn a_stop_waits_for_the_captures_to_end() {
        let stopped = JobState {
            is_stop_requested: true,
            ..JobState::default()
        };
        let draining = JobState {
            is_capturing: true,
            ..stopped
        };
        assert_eq!(decisions([(0, draining), (1, stopped)]), [Continue, Finish]);
    }
}
