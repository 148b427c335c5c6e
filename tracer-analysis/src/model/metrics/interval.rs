//! The metrics that a monitor reports at each interval.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::activity::ActivityTotal;
use super::memory::RankMemory;
use super::serving::ServingMetrics;
use crate::model::activity_kind::ActivityKind;
use crate::model::name::Name;
use crate::model::time::Time;

/// The labels that identify one monitored process.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct RankLabel {
    /// The job's name.
    pub job: String,
    /// The global rank.
    pub rank: u32,
    /// The name of the host.
    pub host: String,
    /// The pid as the host sees it.
    pub pid: u32,
    /// The id of the device that the process uses.
    pub device: Option<u32>,
}

/// The metrics of all ranks on one host, over one interval.
///
/// A step counts in the interval in which its last record came, which is about a second after its end.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Interval {
    /// The name of the host.
    pub host: String,
    /// When the interval began.
    pub start_ns: Time,
    /// When the interval ended.
    pub end_ns: Time,
    /// The metrics of each rank.
    pub ranks: Vec<RankMetrics>,
}

/// The metrics of one rank over one interval. A value that is not known is `None`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RankMetrics {
    /// Which process this is.
    #[serde(flatten)]
    pub label: RankLabel,
    /// The number of the newest step, counted from the attach.
    pub step: Option<u64>,
    /// When the newest step ended.
    pub last_step_end_ns: Option<Time>,
    /// The number of steps in the interval.
    pub steps: u64,
    /// How many of these steps skipped their update.
    pub skipped_steps: u64,
    /// The total time of these steps.
    pub steps_total_us: f64,
    /// The part of that time in which the job evaluated.
    pub evaluation_us: f64,
    /// The part of that time in which the job saved checkpoints.
    pub checkpoint_us: f64,
    /// The median time of a step.
    pub step_median_us: Option<f64>,
    /// The 99th percentile of the time of a step.
    pub step_p99_us: Option<f64>,
    /// The share of the device's time in kernels that compute.
    pub computing: Option<f64>,
    /// The share of the device's time in communication that computing does not overlap.
    pub exposed_communication: Option<f64>,
    /// The share of the device's time in kernels that both compute and communicate.
    pub fused: Option<f64>,
    /// The share of the device's time in copies, with nothing else running.
    pub copying: Option<f64>,
    /// The share of the device's time in which it did nothing.
    pub idle: Option<f64>,
    /// Why the other ranks wait for this one, if they do.
    pub straggler: Option<String>,
    /// The number of launches with no kernel, and of events that were dropped.
    pub missing_records: u64,
    /// The rank's memory at the end of the interval. A monitor of an earlier release does not send it.
    #[serde(default)]
    pub memory: RankMemory,
    /// The totals of each kind of activity.
    pub kinds: BTreeMap<ActivityKind, ActivityTotal>,
    /// The totals of the markers of each mstx domain.
    pub marker_domains: BTreeMap<Name, ActivityTotal>,
    /// What the rank's inference engine did, if it runs one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving: Option<ServingMetrics>,
}

impl RankMetrics {
    /// The metrics to show now, given those that were shown before.
    ///
    /// A step can be longer than an interval. An interval without data then keeps the values of the earlier one.
    pub fn after(&self, earlier: &Self) -> Self {
        if self.steps > 0 || self.computing.is_some() {
            return self.clone();
        }
        Self {
            label: self.label.clone(),
            last_step_end_ns: self.last_step_end_ns,
            steps: 0,
            skipped_steps: 0,
            memory: self.memory.clone(),
            serving: self.serving.clone(),
            ..earlier.clone()
        }
    }
}
