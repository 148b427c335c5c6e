//! The device's side of a capture: the agent in the job, and MSPTI, which the agent drives.

mod silence;
mod source;

pub use self::source::DeviceSource;
