//! The analysis of an inference server. docs/serving.md has every rule.
//!
//! A server's steps differ in kind and in size, so only like steps are compared. The ranks of one *replica* run the same
//! batches. Each step is therefore counted once, on the first rank of its replica.

mod advice;
mod experts;
mod findings;
mod replica;
mod report;
mod slow_steps;
mod tables;

pub(super) use self::findings::{adapt, drop_explained, findings};
pub(super) use self::replica::{Replica, replicas};
pub use self::report::Serving;
pub use self::slow_steps::{SlowDecodeStep, StepCause};
pub use self::tables::{PhaseRow, StepGroup};
