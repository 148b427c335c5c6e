//! The state of one rank under a monitor.

use std::collections::BTreeMap;

use tracer_analysis::model::Time;
use tracer_analysis::model::metrics::RankLabel;

use super::event::RankId;
use super::handover::CaptureHandover;
use super::history::StepHistory;
use super::meter::Meter;
use super::restart::RestartSchedule;
use crate::target::Trainer;
use crate::target::jobs::JobKey;

/// All the ranks of a host, of any job.
pub(super) type MonitoredRanks = BTreeMap<RankId, MonitoredRank>;

/// One process that is monitored.
pub(super) struct MonitoredRank {
    pub trainer: Trainer,
    pub label: RankLabel,
    pub handover: CaptureHandover,
    pub restart: RestartSchedule,
    pub meter: Meter,
    pub history: StepHistory,
    /// The newest end of a step that a capture has seen. The step's data reaches the history later.
    pub last_step_end: Option<Time>,
    /// When its first capture got under way.
    pub joined_at: Option<Time>,
    /// The agent will not start MSPTI again, so a new capture would not bring the device's data back.
    pub is_mspti_disabled: bool,
}

impl MonitoredRank {
    pub fn new(trainer: Trainer) -> Self {
        Self {
            label: trainer.label(),
            trainer,
            handover: CaptureHandover::default(),
            restart: RestartSchedule::new(),
            meter: Meter::default(),
            history: StepHistory::default(),
            last_step_end: None,
            joined_at: None,
            is_mspti_disabled: false,
        }
    }

    pub fn job(&self) -> &JobKey {
        &self.trainer.job
    }

    pub fn has_joined(&self) -> bool {
        self.joined_at.is_some()
    }

    /// Whether it has no capture, and will get none.
    pub fn has_ended(&self) -> bool {
        !self.handover.is_capturing() && !self.restart.is_planned()
    }
}

pub(super) fn ranks_of_job<'a>(
    ranks: &'a MonitoredRanks,
    job: &JobKey,
) -> impl Iterator<Item = &'a MonitoredRank> {
    ranks.values().filter(move |rank| rank.job() == job)
}
