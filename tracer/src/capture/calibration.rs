//! Decides how long a capture at level 0 keeps its calibration probes.
//!
//! Those probes follow each operator through the task queue, which shows exactly where steps end. They stay
//! for as long as they cost almost nothing. If they cost more, they stay only while the ends of steps could
//! not be recognised without them. If they cost more than the user's budget, they go even then, and the user
//! is told which ends are not sure.

use tracer_analysis::model::Time;

use super::context::CaptureContext;

/// Probes that together take less than this share of a thread's time cost almost nothing.
const NEGLIGIBLE_SHARE: f64 = 0.01;

/// The state of a capture's calibration probes.
#[derive(Clone, Copy, PartialEq)]
pub enum Calibration {
    /// Calibration has not begun, or the capture's level follows operators anyway.
    Off,
    Running {
        /// `None` until it has been measured.
        cost: Option<CalibrationCost>,
    },
    /// The probes were removed because they were no longer needed.
    Finished,
    /// The probes were removed because they cost more than the budget.
    OverBudget,
}

/// The shares of a thread's time that the calibration probes took.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct CalibrationCost {
    /// That of the costliest probe, which is what the budget limits.
    largest: f64,
    total: f64,
}

impl CalibrationCost {
    pub fn of(shares: impl Iterator<Item = f64>) -> Self {
        shares.fold(Self::default(), |cost, share| Self {
            largest: cost.largest.max(share),
            total: cost.total + share,
        })
    }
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
        let Self::Running { cost: Some(cost) } = self else {
            return None;
        };
        let assembler = &context.assembler;
        let has_calibrated_end = assembler.has_calibrated_end();
        let is_overdue = context.schedule.is_calibration_overdue(now);
        if cost.largest > budget && (has_calibrated_end || is_overdue) {
            return Some(Self::OverBudget);
        }
        let is_costly = cost.total > NEGLIGIBLE_SHARE || is_monitor;
        let has_learnt_enough = has_calibrated_end && assembler.can_do_without_calibration();
        let has_no_steps = is_overdue && assembler.position().last_step_end.is_none();
        (is_costly && (has_learnt_enough || has_no_steps)).then_some(Self::Finished)
    }
}
