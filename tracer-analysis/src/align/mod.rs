//! Aligns the ranks of a job: finds which of their steps and collectives are the same, and how their clocks differ.
//!
//! Training is periodic, so ranks that are a whole step apart look aligned. Therefore nothing here trusts a rank's
//! own count of steps.

mod clocks;
mod collectives;
mod identity;
mod steps;
mod sync_points;
#[cfg(test)]
mod tests;

pub(crate) use self::clocks::{ClockAnchors, ClockOffset, solve_clocks};
pub(crate) use self::collectives::CollectiveMatcher;
pub use self::identity::CollectiveKind;
pub(crate) use self::identity::{CollectiveId, collectives_in};
pub use self::steps::{StepAlignment, StepMatcher, aligned_by_time_notice, not_aligned_notice};
pub use self::sync_points::{SyncBasis, SyncPoint, SyncPointFinder};
