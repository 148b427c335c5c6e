//! Decides how long a capture at level 0 keeps its calibration probes.
//!
//! Those probes follow each operator through the task queue, which shows exactly where steps end. They stay
//! for as long as they cost almost nothing. If they cost more, they stay only while the ends of steps could
//! not be recognised without them. If they cost more than the user's budget, they go even then, and the user
//! is told which ends are not sure.

use tracer_analysis::model::Time;

use super::context::CaptureContext;

/// A probe that takes less than this share of a thread's time costs almost nothing.
const NEGLIGIBLE_SHARE: f64 = 0.02;

/// The state of a capture's calibration probes.
#[derive(Clone, Copy, PartialEq)]
pub enum Calibration {
    /// Calibration has not begun, or the capture's level follows operators anyway.
    Off,
    Running {
        /// The largest share of a thread's time that one of the probes took, once that has been measured.
        thread_share: Option<f64>,
    },
    /// The probes were removed because they were no longer needed.
    Finished,
    /// The probes were removed because they cost more than the budget.
    OverBudget,
}

impl Calibration {
    pub fn is_running(self) -> bool {
        matches!(self, Self::Running { .. })
    }

    /// The state in which calibration ends, if it should end now.
    ///
    /// For a monitor, whose capture has no end, no cost is negligible.
    pub fn final_state(
        self,
        context: &CaptureContext,
        budget: f64,
        is_monitor: bool,
        now: Time,
    ) -> Option<Self> {
        let Self::Running {
            thread_share: Some(share),
        } = self
        else {
            return None;
        };
        let assembler = &context.assembler;
        let has_calibrated_end = assembler.has_calibrated_end();
        let is_overdue = context.schedule.is_calibration_overdue(now);
        if share > budget && (has_calibrated_end || is_overdue) {
            return Some(Self::OverBudget);
        }
        let is_costly = share > NEGLIGIBLE_SHARE || is_monitor;
        let has_learnt_enough = has_calibrated_end && assembler.can_do_without_calibration();
        let has_no_steps = is_overdue && assembler.position().last_step_end.is_none();
        (is_costly && (has_learnt_enough || has_no_steps)).then_some(Self::Finished)
    }
}
