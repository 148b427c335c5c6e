//! The metrics that a monitor reports for a rank of an inference server.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::serving::{BatchKind, EnginePhase};

/// What one rank's engine did in one interval.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ServingMetrics {
    /// The engine had no request at the end of the interval.
    pub idle: bool,
    /// How long it waited for work.
    pub waiting_us: f64,
    /// The steps of each kind.
    pub batches: BTreeMap<BatchKind, BatchMetrics>,
    /// The time in each phase, summed over all steps.
    pub phases: BTreeMap<EnginePhase, PhaseMetrics>,
    /// The time in the kernels of the rank's experts, if the device was recorded.
    pub experts_us: Option<f64>,
}

/// The steps of one kind in one interval. There is at least one.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct BatchMetrics {
    /// How many they are.
    pub steps: u64,
    /// Their time together.
    pub total_us: f64,
    /// The median time of one.
    pub median_us: f64,
    /// The 99th percentile of that time.
    pub p99_us: f64,
    /// The sum of their numbers of requests.
    pub requests: Option<u64>,
    /// The sum of their numbers of tokens.
    pub tokens: Option<u64>,
    /// How many of them replayed a graph.
    pub graph_steps: Option<u64>,
}

/// The time in one phase of the steps of one interval.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct PhaseMetrics {
    /// The host's time.
    pub host_us: f64,
    /// The time for which the device waited for launches.
    pub device_idle_us: Option<f64>,
}
