//! What ties the ranks of a job together: which of their steps are the same, which collectives, and their clocks.
//!
//! Training is periodic, so ranks that are a whole step apart look aligned. Nothing here goes by a count of steps.

mod clocks;
mod collectives;
mod identity;
mod marks;
mod steps;
#[cfg(test)]
mod tests;

pub use clocks::{Anchors, ClockOffset, solve_clocks};
pub use collectives::Matcher;
pub use identity::{Collective, Identity, Kind, collectives_in};
pub use marks::{Basis, Mark, Marks};
pub use steps::{Alignment, StepMatcher, unaligned, weakly_aligned};
