//! A slow step of one rank, and how it is found in the other ranks' histories.

use std::ops::Range;

use tracer_analysis::model::Time;

use super::rank::MonitoredRank;
use crate::target::Controller;

/// The step that caused a dump, and that is the last one in it.
pub(super) struct SlowStep {
    pub number: u64,
    pub span: Range<Time>,
    /// How much longer than the median it took.
    pub excess: Time,
    /// The earliest time that the dump may need.
    pub keep_since: Time,
    /// After this time, the dump no longer waits for the other ranks' data.
    pub deadline: Time,
}

impl SlowStep {
    /// Whether most of the extra time went to this rank's evaluation or checkpoint, which is no fault.
    pub fn is_explained_by(&self, rank: &MonitoredRank) -> bool {
        rank.history.evaluation_and_checkpoint_time(&self.span) > self.excess / 2
    }

    /// Whether the extra time of an RL step may be an evaluation, which only the controller's host can see.
    pub fn may_be_unseen_evaluation(&self, rank: &MonitoredRank) -> bool {
        let is_in_charge =
            |controller: &Controller| ["driver", "controller"].contains(&&*controller.role.name);
        let usual = self.span.end - self.span.start - self.excess;
        rank.has_rl_steps()
            && !rank.trainer.controllers.iter().any(is_in_charge)
            && rank.history.rl_training_time(&self.span) <= usual
    }

    pub fn is_still_expected_from(&self, rank: &MonitoredRank) -> bool {
        let newest = rank.history.newest_step();
        let is_behind = match rank.engine {
            Some(engine) => !engine.is_idle && newest.is_none_or(|newest| newest.time < self.middle()),
            None => newest.is_none_or(|newest| newest.number < self.number),
        };
        rank.handover.is_capturing() && is_behind
    }

    /// The number that a rank has given to this step. Each rank of a server counts by itself.
    pub fn number_on(&self, rank: &MonitoredRank) -> u64 {
        match rank.engine {
            Some(_) => rank.history.newest_step_begun_by(self.middle()).unwrap_or(0),
            None => self.number,
        }
    }

    fn middle(&self) -> Time {
        self.span.start.midpoint(self.span.end)
    }
}
