//! The state of one rank under a monitor.

use std::collections::BTreeMap;

use tracer_analysis::model::Time;
use tracer_analysis::model::metrics::{RankLabel, RankMemory};

use super::event::RankId;
use super::handover::CaptureHandover;
use super::history::StepHistory;
use super::meter::Meter;
use super::restart::RestartSchedule;
use crate::capture::{CaptureStatus, EngineStatus};
use crate::target::Trainer;
use crate::target::jobs::JobKey;
use crate::worker::logs::TrainerLogs;

/// All the ranks of a host, of any job.
pub(super) type MonitoredRanks = BTreeMap<RankId, MonitoredRank>;

/// One process that is monitored.
pub(super) struct MonitoredRank {
    pub trainer: Trainer,
    pub label: RankLabel,
    pub handover: CaptureHandover,
    pub restart: RestartSchedule,
    pub logs: TrainerLogs,
    pub meter: Meter,
    pub history: StepHistory,
    pub memory: RankMemory,
    /// The newest end of a step that a capture has seen. The step's data reaches the history later.
    pub last_step_end: Option<Time>,
    /// When it was last seen to work, if it is an actor of reinforcement learning.
    pub rl_progressed_at: Option<Time>,
    /// What its inference engine is doing, if it runs one.
    pub engine: Option<EngineStatus>,
    /// When its first capture got under way.
    pub joined_at: Option<Time>,
    /// The agent will not start MSPTI again, so a new capture would not bring the device's data back.
    pub is_mspti_disabled: bool,
}

impl MonitoredRank {
    pub fn new(trainer: Trainer) -> Self {
        Self {
            label: trainer.label(),
            logs: TrainerLogs::watch(&trainer),
            trainer,
            handover: CaptureHandover::default(),
            restart: RestartSchedule::new(),
            meter: Meter::default(),
            history: StepHistory::default(),
            memory: RankMemory::default(),
            last_step_end: None,
            rl_progressed_at: None,
            engine: None,
            joined_at: None,
            is_mspti_disabled: false,
        }
    }

    pub fn job(&self) -> &JobKey {
        &self.trainer.job
    }

    pub fn has_rl_steps(&self) -> bool {
        self.trainer.rank.has_rl_steps
    }

    pub fn has_joined(&self) -> bool {
        self.joined_at.is_some()
    }

    /// Our code leaves an engine if this process is suspended for long. A new capture then follows the engine again.
    pub fn on_engine_status(&mut self, status: &CaptureStatus) {
        if status.engine.is_none() && self.handover.is_in_progress() {
            return;
        }
        let has_worked = self.is_waiting() || status.position.last_step_end.is_some();
        if self.engine.is_some() && status.engine.is_none() && has_worked {
            self.restart.plan_now();
        }
        self.engine = status.engine;
    }

    /// Whether it is a server's rank that has no request.
    pub fn is_waiting(&self) -> bool {
        self.engine.is_some_and(|engine| engine.is_waiting)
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

/// When any rank of a reinforcement learning job last worked. Its roles take turns, so each rightly waits for the others.
pub(super) fn rl_progress_of_job(ranks: &MonitoredRanks, job: &JobKey) -> Option<Time> {
    let of_actors = ranks_of_job(ranks, job)
        .filter_map(|rank| rank.rl_progressed_at)
        .max()?;
    let step_ends = ranks_of_job(ranks, job).filter_map(|rank| rank.last_step_end);
    Some(step_ends.fold(of_actors, Time::max))
}

/// Whether a rank's steps are the job's. In reinforcement learning, those of a server are a small part of one.
pub(super) fn has_steps_of_job(ranks: &MonitoredRanks, rank: &MonitoredRank) -> bool {
    rank.has_rl_steps() || !ranks_of_job(ranks, rank.job()).any(MonitoredRank::has_rl_steps)
}
