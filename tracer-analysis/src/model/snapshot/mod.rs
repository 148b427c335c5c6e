//! Snapshots of a job's stacks and process groups, from which a hang is diagnosed.

mod job;
mod rank;
mod thread;

pub use self::job::{DeadRank, JobSnapshot};
pub use self::rank::RankSnapshot;
pub use self::thread::{
    BlockedCall, COLLECTIVES_FILE, EngineState, ThreadActivity, ThreadSnapshot, WaitKind,
};
