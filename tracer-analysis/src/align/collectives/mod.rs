//! Matches each collective across the ranks of a trace, and counts those that cannot be.
//!
//! A rank is a member of the communicators that it is seen to use. A collective is matched if each member that
//! should show it does, with the same operation and size and in the same step. A batch of transfers does not name its
//! peers, so it is matched if another member has a transfer in that step.

mod coverage;
mod matcher;
mod result;
mod signature;
mod transfers;
mod unchecked;

pub use self::matcher::CollectiveMatcher;
