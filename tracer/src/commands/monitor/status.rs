//! What a running monitor says about itself.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::Time;
use tracer_analysis::model::metrics::{Dump, RankLabel, RankMetrics};

use crate::exporters::ExporterHealth;
use crate::worker::monitor::{FlightRecorderSettings, LiveSettings};

/// A monitor's answer to any request on its control socket.
///
/// The two ends may be different releases, so the serialised names must not change.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MonitorStatus {
    pub pid: u32,
    pub started_ns: Time,
    #[serde(rename = "tuning")]
    pub live: LiveSettings,
    /// It was started without `--no-agent`.
    pub has_agent: bool,
    #[serde(rename = "flight")]
    pub flight_recorder: FlightRecorderSettings,
    #[serde(rename = "sinks")]
    pub exporters: Vec<ExporterHealth>,
    pub ranks: BTreeSet<RankLabel>,
    /// The newest metrics of each rank.
    #[serde(rename = "figures")]
    pub metrics: Vec<RankMetrics>,
    /// How many dumps it has written.
    pub dumps: u64,
    pub last_dump: Option<Dump>,
    /// If `--npu-monitor-start` started it: the flags that name its hosts, of which this host has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub msmonitor_hosts: Option<Vec<String>>,
}
