//! A job that npu-trace starts itself.
//!
//! The process that the user started stays the job's parent and does nothing else. The tracing is done by a child
//! beside the job, so that whatever happens to that, the job keeps its signals and its exit status is passed on.

mod follower;
mod gate;
mod parent;
mod sweeper;

pub use self::follower::{Follower, ending};
pub use self::gate::Gate;
pub use self::parent::{ParentSignals, run};
pub use self::sweeper::sweep;
