//! What a monitor has to say. It may cross from one host to another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ActivityKind, Name, Notice, Slice, Time, Track, key};

#[derive(Debug, Deserialize, Serialize)]
pub enum MonitorMessage {
    Joined(RankLabel),
    Left(RankLabel),
    Interval(Interval),
    Records(RankLabel, Vec<ActivityRecord>),
    Dump(Dump),
    Notice(Notice),
    /// It stays on the host that made it.
    #[serde(skip)]
    Tensors {
        who: RankLabel,
        step: u64,
        time: Time,
        rows: Vec<TensorRow>,
    },
}

/// One process.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct RankLabel {
    pub job: String,
    pub rank: u32,
    pub host: String,
    pub pid: u32,
    pub device: Option<u32>,
}

/// One host's figures. A step counts in the interval in which its last record came, about a second after its end.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Interval {
    pub host: String,
    pub start_ns: Time,
    pub end_ns: Time,
    pub ranks: Vec<RankMetrics>,
}

/// What is not known is `None`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RankMetrics {
    #[serde(flatten)]
    pub label: RankLabel,
    /// The number of the newest step, counted from the attach, and when it ended.
    pub step: Option<u64>,
    pub last_step_end_ns: Option<Time>,
    pub steps: u64,
    /// Those of them in which the optimizer did not run.
    pub skipped_steps: u64,
    pub steps_total_us: f64,
    /// Within those.
    pub evaluation_us: f64,
    pub checkpoint_us: f64,
    pub step_median_us: Option<f64>,
    pub step_p99_us: Option<f64>,
    /// These five are shares of the time on the device.
    pub computing: Option<f64>,
    pub exposed_communication: Option<f64>,
    pub fused: Option<f64>,
    pub copying: Option<f64>,
    pub idle: Option<f64>,
    /// Why the others wait for it, if they do.
    pub straggler: Option<String>,
    /// Launches with no kernel, and events that were dropped.
    pub missing_records: u64,
    pub kinds: BTreeMap<ActivityKind, ActivityTotal>,
    pub marker_domains: BTreeMap<Name, ActivityTotal>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct ActivityTotal {
    pub count: u64,
    pub time_ns: Time,
    pub bytes: u64,
}

/// One activity of a kind that msMonitor writes.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ActivityRecord {
    pub kind: ActivityKind,
    pub name: Name,
    pub start: Time,
    pub end: Time,
    pub place: Place,
    /// The correlation id, or a marker's own.
    pub id: Option<i64>,
    /// A kernel's type, a marker's domain or a communicator.
    pub class: Name,
    pub transfer: Option<Box<Transfer>>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Place {
    Thread(u32),
    Stream { device: u32, id: u32 },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Transfer {
    pub data_type: Name,
    pub count: i64,
    pub algorithm: Name,
    pub sequence: Option<i64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Dump {
    pub host: String,
    pub job: String,
    /// `slow-step`, `hang` or `demand`.
    pub reason: String,
    pub text: String,
    pub files: Vec<String>,
}

/// One tensor's statistics in one step. The kinds are msprobe's.
#[derive(Clone, Debug, Default)]
pub struct TensorRow {
    pub kind: Name,
    /// Its model's place among the rank's.
    pub stage: u32,
    pub name: Name,
    pub micro_step: Option<u32>,
    pub shape: Vec<u64>,
    pub data_type: Name,
    pub columns: Vec<Name>,
    pub values: Vec<f64>,
}

impl TensorRow {
    /// The kind of the rows that hold the figures of a whole step, such as its loss.
    pub const TRAINING_KIND: &str = "training";
}

impl RankMetrics {
    /// For a view of the present. A step can be longer than an interval, and then the last one's figures still hold.
    pub fn after(&self, earlier: &Self) -> Self {
        if self.steps > 0 || self.computing.is_some() {
            return self.clone();
        }
        Self {
            label: self.label.clone(),
            last_step_end_ns: self.last_step_end_ns,
            steps: 0,
            skipped_steps: 0,
            ..earlier.clone()
        }
    }
}

impl ActivityTotal {
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.time_ns = self.time_ns.saturating_add(other.time_ns);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

impl ActivityRecord {
    pub fn of(kind: ActivityKind, slice: &Slice) -> Option<Self> {
        let text = |key| slice.text(key).cloned().unwrap_or_default();
        let (class, id) = match kind {
            ActivityKind::Kernel => (key::KERNEL_TYPE, key::CORRELATION_ID),
            ActivityKind::Communication | ActivityKind::Api => (key::COMMUNICATOR, key::CORRELATION_ID),
            ActivityKind::Marker => (key::DOMAIN, key::MARKER_ID),
            ActivityKind::Hccl | ActivityKind::Memory | ActivityKind::MemSet | ActivityKind::MemCpy => {
                return None;
            }
        };
        let place = match slice.track {
            Track::Thread { id, .. } => Place::Thread(id),
            Track::Stream { device, id } => Place::Stream { device, id },
            _ => Place::Stream {
                device: slice.number(key::DEVICE)? as u32,
                id: slice.number(key::STREAM)? as u32,
            },
        };
        let transfer = (kind == ActivityKind::Communication).then(|| Transfer {
            data_type: text(key::DATA_TYPE),
            count: slice.number(key::COUNT).unwrap_or(0),
            algorithm: text(key::ALGORITHM),
            sequence: slice.number(key::SEQUENCE),
        });
        let (name, start, end, id) = (slice.name.clone(), slice.start, slice.end, slice.number(id));
        Some(Self {
            kind,
            name,
            start,
            end,
            place,
            id,
            class: text(class),
            transfer: transfer.map(Box::new),
        })
    }
}
