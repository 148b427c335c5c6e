//! A training process, as discovery describes it.

use serde::{Deserialize, Serialize};
use tracer_analysis::model::metrics::RankLabel;
use tracer_analysis::model::{Diagnostic, Rank, Role};

use super::job_key::JobKey;

/// A process that runs one rank of a job, which may also be a server.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Trainer {
    pub rank: Rank,
    /// The name of its program.
    pub command: String,
    /// The title that it has set, or else its program and script.
    pub title: String,
    /// The pid of its parent.
    pub parent: u32,
    /// Tells the process from a later one with its pid.
    pub start_time: u64,
    pub job: JobKey,
    pub world_size: Option<u32>,
    /// The start of its container's id.
    pub container: Option<String>,
    /// Whether it is known to have opened a device.
    pub has_device: bool,
    /// Why its rank table gave it no rank.
    pub rank_table_error: Option<Diagnostic>,
    /// The processes on its host that give its job's workers their work.
    pub controllers: Vec<Controller>,
}

/// A process of an engine that is no rank, such as an API server, an engine core or a driver of Ray.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Controller {
    pub pid: u32,
    /// Tells the process from a later one with its pid.
    pub start_time: u64,
    pub role: Role,
}

impl Trainer {
    /// A trainer of the one job that all such trainers belong to.
    #[cfg(test)]
    pub fn for_tests(rank: Rank) -> Self {
        let variables = [b"MASTER_ADDR=node0".into(), b"MASTER_PORT=29500".into()];
        let environment = super::environment::Environment::parse(&variables);
        Self {
            rank,
            command: String::new(),
            title: String::new(),
            parent: 1,
            start_time: 0,
            job: JobKey::from_variables(&environment, 1, 1),
            world_size: None,
            container: None,
            has_device: true,
            rank_table_error: None,
            controllers: Vec::new(),
        }
    }

    /// The trainer as it is captured beside `others` of its host. Only the first actor of a job keeps the controllers, so
    /// that their phases are recorded once.
    pub fn among<'a>(&self, mut others: impl Iterator<Item = &'a Self>) -> Self {
        let mut trainer = self.clone();
        if others.any(|other| other.job == self.job && other.rank.rank < self.rank.rank) {
            trainer.controllers.clear();
        }
        trainer
    }

    /// Whether it is a server's worker that has not yet put its rank into its title.
    pub fn awaits_title(&self) -> bool {
        let role = self.rank.role.as_ref();
        role.is_some_and(|role| role.is_server && role.world.size.is_some() && role.world.rank.is_none())
    }

    /// The label by which metrics and their files name this trainer.
    pub fn label(&self) -> RankLabel {
        RankLabel {
            job: self.job.name().into(),
            rank: self.rank.rank,
            host: self.rank.host.clone(),
            pid: self.rank.pid,
            device: self.rank.device,
        }
    }
}
