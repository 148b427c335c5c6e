//! Counters of the host and of the device.

mod competitors;
mod dcmi;
pub mod device;
pub mod host;
mod recorder;
mod task_search;
