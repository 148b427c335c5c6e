//! The summary of one rank: all that is kept of its steps once their slices are gone.

mod collectives;
mod competitors;
mod counters;
mod engine_steps;
mod flops;
mod gaps;
mod host_waits;
mod idleness;
pub(crate) mod kept_memory;
mod launch_times;
mod launches;
mod lines;
mod listing;
pub(crate) mod memory;
mod one_offs;
mod packing;
mod patterns;
mod rank_summary;
mod reductions;
mod rl_phases;
mod step_flops;
mod stretches;
mod timeline;
mod totals;

pub(super) use self::collectives::{CollectiveCall, CollectiveRecord};
pub use self::engine_steps::{EngineStep, EngineSteps};
pub use self::flops::Arithmetic;
pub(super) use self::idleness::{StepIdleness, worst_stretch};
pub(super) use self::lines::LineTotals;
pub use self::listing::{Listing, ListingRow};
pub use self::rank_summary::{RankSummary, Summary};
pub(super) use self::reductions::Reductions;
pub use self::step_flops::FlopsSource;
pub(super) use self::step_flops::StepFlops;
pub(super) use self::timeline::Kernel;
pub(super) use self::totals::{SliceTotal, SliceTotals};
