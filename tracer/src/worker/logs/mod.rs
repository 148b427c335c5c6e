//! Reduces the logs on this host to a summary, which is all that leaves the host.

mod host;
mod kernel;
mod trainers;

pub use self::host::{HostLogs, PodLogs, ReadHostLogs};
pub use self::trainers::{ReadTrainerLogs, TrainerLogs, read_dead, read_running};
