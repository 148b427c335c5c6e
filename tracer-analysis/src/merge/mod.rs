//! Takes sealed steps to a trace, a summary or an export: those of live captures, and those of files.
//!
//! [`Inputs`] turns the paths that the user names into [`TracePart`]s. [`merge`] aligns those, and gives a [`Merger`],
//! which sends their steps to a [`MergeTarget`] such as a [`TraceWriter`].

mod by_summaries;
mod clock_alignment;
mod cluster_export;
mod export;
mod imports;
mod inputs;
mod kernel_file;
mod lone_timeline;
mod merger;
mod outline;
mod overlay;
#[cfg(test)]
mod overlay_tests;
mod overview;
mod part;
mod rounds;
mod selection;
mod step_alignment;
mod summary_builder;
mod target;
#[cfg(test)]
mod tests;
mod trace_writer;
mod written_trace;

pub use self::by_summaries::{HostOutline, SummaryPlan, summarise};
pub use self::cluster_export::export_cluster;
pub use self::export::{Format, export};
pub use self::inputs::Inputs;
pub use self::lone_timeline::LoneTimeline;
pub use self::merger::{Merger, merge};
pub use self::overview::{DrawnRank, TraceOverview};
pub use self::part::TracePart;
pub use self::selection::Selection;
pub use self::target::MergeTarget;
pub use self::trace_writer::TraceWriter;
pub use self::written_trace::WrittenTrace;
