//! What ties the ranks of a job together: which of their steps are the same, which collectives, and their clocks.
//!
//! Training is periodic, so ranks that are a whole step apart look aligned. Nothing here goes by a count of steps.

mod clocks;
mod collectives;
mod identity;
mod steps;
mod sync_points;
#[cfg(test)]
mod tests;

pub use self::clocks::{Anchors, ClockOffset, solve_clocks};
pub use self::collectives::CollectiveMatcher;
pub use self::identity::{Collective, CollectiveId, CollectiveKind, collectives_in};
pub use self::steps::{StepAlignment, StepMatcher, unaligned, weakly_aligned};
pub use self::sync_points::{SyncBasis, SyncPoint, SyncPointFinder};
