//! Says where the time went. This module does no I/O, and docs/report.md has every rule.
//!
//! Each rank's steps are added to a [`Summary`], whether they come from a live capture, a stored trace or an imported
//! one. A [`Report`] or a [`Comparison`] is then made from the summaries of all ranks.
//!
//! - `breakdown` divides the time of one step.
//! - `summary` keeps what the rest needs of one rank.
//! - `ranks` compares ranks, to find a slow rank or link.
//! - `rules` has the findings that look at one rank at a time.
//! - `shape` has the parallel layout, the communication matrix and the MFU.
//! - [`hang`] diagnoses a hang from snapshots, and uses none of the others.

mod advice;
mod breakdown;
mod comparison;
mod copies;
mod finding;
pub mod hang;
mod host_activity;
mod host_phases;
mod kernel_class;
mod lone_rank;
mod microseconds;
mod ranks;
mod report;
mod rules;
mod shape;
mod statistics;
mod summary;
#[cfg(test)]
mod tests;
mod typical_steps;
mod verdict;
mod workload;

pub use self::breakdown::Breakdown;
pub use self::comparison::{Change, Comparison, Section};
pub use self::finding::{Cause, Finding, FindingKind};
pub use self::ranks::{Communicator, Waiting};
pub use self::report::Report;
pub use self::shape::{JobLayout, LayoutSource, Matrix, MatrixCell, MatrixSource, Mfu, Peak, Shape};
pub(crate) use self::summary::memory;
pub use self::summary::{Arithmetic, FlopsSource, Listing, ListingRow, RankSummary, Summary};
pub use self::verdict::{SlowRankVerdict, VerdictKind};
