//! Counters of the host and of the device.

mod competitors;
pub mod control_groups;
mod dcmi;
pub mod device;
pub mod host;
pub(super) mod kernel_files;
mod recorder;
mod task_search;
mod usage;

pub use self::usage::Usage;
