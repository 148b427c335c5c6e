//! The data that a monitor sends to its exporters, and from one host to another.

mod activity;
mod interval;
mod memory;
mod message;
mod serving;
mod tensor_row;

pub use self::activity::{ActivityRecord, ActivityTotal, ActivityTrack, CollectiveDetails};
pub use self::interval::{Interval, RankLabel, RankMetrics};
pub use self::memory::{MemoryGrowth, MemoryKind, RankMemory};
pub use self::message::{Dump, DumpReason, MonitorMessage};
pub use self::serving::{BatchMetrics, PhaseMetrics, ServingMetrics};
pub use self::tensor_row::{LayerName, TensorRow};
