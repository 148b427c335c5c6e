//! `run`: starts a job, and traces it from its first step.
//!
//! There are three processes of ours:
//!
//! - The parent is the one that the user started. It stays the job's parent and does nothing else.
//! - The tracer is a forked child beside the job. Whatever happens to it, the job keeps its signals and its exit
//!   status is passed on.
//! - The sweeper removes our temporary files if the parent cannot.

mod end_rule;
mod follower;
mod gate;
mod outcome;
mod parent;
mod pipe;
mod scanner;
mod sweeper;
mod tentative_sink;
mod tracer;

pub use self::gate::Gate;
pub use self::parent::{ExitStatuses, LaunchFailure, launch};
pub use self::pipe::ParentSignals;
pub use self::sweeper::sweep;
pub use self::tracer::{Run, Traced};
