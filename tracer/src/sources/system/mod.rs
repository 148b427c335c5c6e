//! Counters of the host and of the device.

mod dcmi;
pub mod device;
pub mod host;
mod recorder;
