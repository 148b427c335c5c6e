//! The summary of one rank: all that is kept of its steps once their slices are gone.

mod collectives;
mod counters;
mod flops;
mod host_waits;
mod idleness;
mod lines;
mod listing;
pub mod memory;
mod patterns;
mod rank_summary;
mod totals;

pub(super) use self::collectives::CollectiveRecord;
pub use self::flops::Arithmetic;
pub(super) use self::idleness::{StepIdleness, worst_stretch};
pub(super) use self::lines::LineTotals;
pub use self::listing::{Listing, ListingRow};
pub use self::rank_summary::{RankSummary, Summary};
pub(super) use self::totals::{SliceTotal, SliceTotals};
