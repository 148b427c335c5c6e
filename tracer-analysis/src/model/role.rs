//! What a process is in an engine that serves a model or runs reinforcement learning.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The part that one process plays in its engine.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Role {
    /// The engine's name in the catalogue, such as `vllm`.
    pub engine: String,
    /// Such as `worker`, `engine_core` or `trainer`.
    pub name: String,
    /// The title that the process had when it was found, such as `VLLM::Worker_TP1`.
    pub title: String,
    /// It is a worker of a server, which answers requests and does not train.
    pub is_server: bool,
    /// Its index in each dimension of parallelism that its title names, such as `dp` and `tp`.
    pub position: BTreeMap<String, u32>,
    /// The workers with which it shares its process groups.
    pub world: World,
}

/// Workers that count their ranks from 0. A job on Ray can have several worlds, such as its trainers and each server.
///
/// The names of process groups, and the ranks in them, mean something only inside one world.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct World {
    /// It tells the worlds of one job apart.
    pub name: String,
    /// The rank by which the process knows itself. In a job with one world, that is its rank in the job.
    pub rank: Option<u32>,
    /// The number of its workers.
    pub size: Option<u32>,
}
