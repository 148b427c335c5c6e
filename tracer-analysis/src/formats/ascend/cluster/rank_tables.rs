//! The tables of one rank that go into the summary. Their names and units are the vendor's.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

pub const FOLDER: &str = "cluster_analysis_output";
pub const STEPS_FILE: &str = "cluster_step_trace_time.csv";
pub const COLLECTIVES_FILE: &str = "cluster_communication.json";
pub const MATRIX_FILE: &str = "cluster_communication_matrix.json";
pub const GROUPS_FILE: &str = "communication_group.json";
pub const DATABASE_FILE: &str = "cluster_analysis.db";

/// The name under which the sum of a group's operations is listed.
pub const TOTAL: &str = "Total Op Info";
/// The columns of a step's times, in CSV.
pub const TIME_COLUMNS: [&str; 9] = [
    "Computing",
    "Communication(Not Overlapped)",
    "Overlapped",
    "Communication",
    "Free",
    "Stage",
    "Bubble",
    "Communication(Not Overlapped and Exclude Receive)",
    "Preparing",
];
/// The same columns, in a database.
pub const TIME_FIELDS: &str = "computing communication_not_overlapped overlapped communication free stage bubble \
    communication_not_overlapped_and_exclude_receive preparing";

/// All that the summary needs of one rank.
#[derive(Default)]
pub struct RankTables {
    pub rank: u32,
    /// The content of `profiler_metadata.json`.
    pub metadata: Value,
    pub steps: Vec<StepRow>,
    pub collectives: Vec<Collective>,
    pub links: Vec<Link>,
    /// It is known if the tables were read from databases.
    pub origin: Option<DatabaseOrigin>,
}

/// Where a rank's databases are, and where they were recorded.
#[derive(Default)]
pub struct DatabaseOrigin {
    pub folder: PathBuf,
    pub device: Option<i64>,
    pub host_uid: String,
    pub host_name: String,
}

/// One step of one rank.
#[derive(Clone)]
pub struct StepRow {
    /// The step's number. It is empty in a capture with no steps.
    pub step: String,
    /// In microseconds, in the order of [`TIME_COLUMNS`].
    pub times: [Option<f64>; 9],
}

/// Identifies a collective, or a statistic of several, within one rank.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct OperationId {
    /// Such as `step10`.
    pub step: String,
    pub is_p2p: bool,
    /// Such as `hcom_allReduce__586_0_1@17522688603477080586`, which ends with the hash of the communicator.
    pub key: String,
}

pub struct Collective {
    pub id: OperationId,
    /// Its [`Measures`], as they were written. That takes less memory than the parsed form, and loses nothing.
    pub entry: Box<RawValue>,
}

/// What the profiler measured of one collective, or the sum of several.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Measures {
    #[serde(rename = "Communication Time Info")]
    pub times: IndexMap<String, Value>,
    /// By the kind of link, such as `HCCS`.
    #[serde(rename = "Communication Bandwidth Info")]
    pub transports: IndexMap<String, Transport>,
}

/// The names in [`Measures::times`].
pub mod time_key {
    pub const START: &str = "Start Timestamp(us)";
    pub const ELAPSED: &str = "Elapse Time(ms)";
    pub const TRANSIT: &str = "Transit Time(ms)";
    pub const WAIT: &str = "Wait Time(ms)";
    pub const SYNCHRONIZATION: &str = "Synchronization Time(ms)";
    pub const IDLE: &str = "Idle Time(ms)";
    pub const WAIT_RATIO: &str = "Wait Time Ratio";
    pub const SYNCHRONIZATION_RATIO: &str = "Synchronization Time Ratio";
}

/// What a collective moved over one kind of link.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Transport {
    #[serde(rename = "Transit Size(MB)")]
    pub megabytes: f64,
    #[serde(rename = "Transit Time(ms)")]
    pub milliseconds: f64,
    #[serde(rename = "Bandwidth(GB/s)")]
    pub bandwidth: f64,
    #[serde(rename = "Large Packet Ratio", skip_serializing_if = "Option::is_none")]
    pub large_packet_ratio: Option<f64>,
    /// The number of packets and their milliseconds, by their size in megabytes.
    #[serde(rename = "Size Distribution")]
    pub packets: IndexMap<String, (u64, f64)>,
}

/// The traffic of an operation between two members of its communicator.
pub struct Link {
    pub id: OperationId,
    /// The positions of the sender and the receiver in the communicator.
    pub ends: (u32, u32),
    pub traffic: Traffic,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Traffic {
    #[serde(rename = "Transport Type")]
    pub transport: String,
    #[serde(rename = "Transit Time(ms)")]
    pub milliseconds: f64,
    #[serde(rename = "Transit Size(MB)")]
    pub megabytes: f64,
    /// The collective that a sample such as `allreduce-top1` is of.
    #[serde(rename = "Op Name")]
    pub collective: Option<String>,
    #[serde(rename = "Bandwidth(GB/s)")]
    pub bandwidth: f64,
}

impl OperationId {
    pub fn name(&self) -> &str {
        self.key.split('@').next().unwrap_or_default()
    }

    /// The hash of the communicator.
    pub fn group(&self) -> &str {
        self.key.rsplit('@').next().unwrap_or_default()
    }

    /// The id of the sum of all operations of the same step and communicator.
    pub fn of_total(&self) -> Self {
        Self {
            key: format!("{TOTAL}@{}", self.group()),
            ..self.clone()
        }
    }
}

impl Collective {
    pub fn new(id: OperationId, measures: &Measures) -> serde_json::Result<Self> {
        let entry = serde_json::value::to_raw_value(measures)?;
        Ok(Self { id, entry })
    }

    pub fn measures(&self) -> serde_json::Result<Measures> {
        serde_json::from_str(self.entry.get())
    }
}

impl RankTables {
    /// Removes the steps that are not wanted. `is_wanted` gets a step's number.
    pub fn retain_steps(&mut self, is_wanted: impl Fn(Option<u64>) -> bool) {
        let is_kept = |step: &str| is_wanted(step.trim_start_matches("step").parse().ok());
        self.steps.retain(|row| is_kept(&row.step));
        self.collectives.retain(|collective| is_kept(&collective.id.step));
        self.links.retain(|link| is_kept(&link.id.step));
    }

    pub fn step_numbers(&self) -> impl Iterator<Item = u64> {
        self.steps.iter().filter_map(|row| row.step.parse().ok())
    }

    /// Replaces what was computed with what the vendor's profiler measured, as far as there is any.
    pub fn prefer(&mut self, measured: Self) {
        if !measured.steps.is_empty() {
            self.steps = measured.steps;
        }
        if !measured.collectives.is_empty() {
            self.collectives = measured.collectives;
        }
        if !measured.metadata.is_null() {
            self.metadata = measured.metadata;
        }
        self.links = measured.links;
    }
}

/// Parses such as `0-1`.
pub fn parse_ends(ends: &str) -> Option<(u32, u32)> {
    let (from, to) = ends.split_once('-')?;
    from.parse().ok().zip(to.parse().ok())
}

/// A quotient with the vendor's four decimals. It is 0 if there is nothing to divide by.
pub fn ratio(dividend: f64, divisor: f64) -> f64 {
    if divisor == 0.0 {
        return 0.0;
    }
    format!("{:.4}", dividend / divisor).parse().unwrap_or(0.0)
}
