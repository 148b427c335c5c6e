//! What a monitor knows about a rank's memory.

use serde::{Deserialize, Serialize};

/// The newest readings of one rank's memory, and its growth. A value that is not known is `None`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct RankMemory {
    /// The device memory that the rank's tensors use.
    pub allocated_bytes: Option<u64>,
    /// The device memory that the rank's allocator holds.
    pub reserved_bytes: Option<u64>,
    /// The memory that all processes use on the rank's device.
    pub device_used_bytes: Option<u64>,
    /// The size of the device's memory.
    pub device_total_bytes: Option<u64>,
    /// The host memory of the rank's process, without the page cache.
    pub host_bytes: Option<u64>,
    /// The same for the processes that the rank has started. A page that several of them share counts in each.
    pub workers_bytes: Option<u64>,
    /// The limit on the rank's host memory that has least room left.
    pub host_limit_bytes: Option<u64>,
    /// What all processes under that limit use, without the page cache.
    pub host_used_bytes: Option<u64>,
    /// The memory that grows steadily, with what runs out first at the front.
    pub growth: Vec<MemoryGrowth>,
}

/// A steady growth of memory.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MemoryGrowth {
    /// Which memory grows.
    pub kind: MemoryKind,
    /// How fast it grows.
    pub bytes_per_second: f64,
    /// For how long it has been seen to grow.
    pub seconds_observed: f64,
    /// When the memory runs out at this rate, if its size is known. Ranks that share a limit use it up together.
    pub seconds_left: Option<f64>,
    /// The same for people, as one line with no full stop.
    pub text: String,
}

impl MemoryGrowth {
    /// A key that sorts what runs out first to the front.
    pub fn urgency(&self) -> u64 {
        self.seconds_left.map_or(u64::MAX, |seconds| seconds as u64)
    }
}

/// The kinds of memory that a monitor follows. JSON and Prometheus hold their names in snake case.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MemoryKind {
    /// The rank's tensors on the device.
    Tensors,
    /// All else on the rank's device, such as HCCL's buffers and other processes.
    Device,
    /// The host memory of the rank's process.
    Host,
    /// The host memory of the processes that the rank has started, such as a data loader's workers.
    Workers,
    /// All host memory under one of the rank's limits, where no rank's own growth explains it.
    Shared,
}
