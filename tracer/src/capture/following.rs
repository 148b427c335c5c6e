//! Decides how long level 0 follows operators through the task queue, which tells exactly where steps end.
//!
//! It goes on for as long as that costs next to nothing, and up to the user's budget while the steps' ends could not be
//! recognised without it.

use log::info;
use tracer_analysis::model::Time;

use super::Capture;
use crate::plan::Plan;

/// Of a thread's time.
const NEGLIGIBLE: f64 = 0.02;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Following {
    /// It has not begun, or the level does it anyway.
    #[default]
    Off,
    /// With the most that one of its probes took of a thread's time, once that has been measured.
    On(Option<f64>),
    Over,
    OverBudget,
}

impl Capture {
    pub(super) fn start_following(&mut self) {
        if self.plan.finds_steps() && self.plan.probes.iter().any(|probe| self.plan.calibrates(probe)) {
            self.following = Following::On(None);
            self.attach_probes(Plan::calibrates);
        }
    }

    pub(super) fn review_following(&mut self, now: Time) {
        let Following::On(Some(share)) = self.following else {
            return;
        };
        let is_dear = share > NEGLIGIBLE || self.standing.is_some();
        let has_known_end = self.assembler.can_end_calibration();
        let has_no_steps = self.assembler.position().last_step_end.is_none();
        let is_overdue = self.schedule.is_calibration_overdue(now);
        self.following = if share > self.budget && (has_known_end || is_overdue) {
            Following::OverBudget
        } else if is_dear
            && ((has_known_end && self.assembler.can_do_without_calibration())
                || (is_overdue && has_no_steps))
        {
            Following::Over
        } else {
            return;
        };
        info!("calibrated");
        self.assembler.end_calibration();
        if let Some(probes) = &mut self.probes {
            probes.detach(&self.plan, &self.clock, |probe| self.plan.calibrates(probe));
        }
    }
}
