//! `cluster_analysis_output`: the summary of all ranks that `msprof-analyze cluster` writes, and MindStudio Insight opens.
//!
//! It is made from the small tables of each rank, which are either [read](RankTables::read) as the vendor's profiler
//! wrote them, or [computed](ComputedTables) from the rank's steps.

mod computed;
mod export;
mod groups;
mod matrix;
mod rank_tables;
#[cfg(feature = "sqlite")]
mod read_database;
mod read_rank;
mod read_summary;
mod step_table;
mod totals;
#[cfg(feature = "sqlite")]
mod write_database;
mod write_text;

pub use self::computed::ComputedTables;
pub use self::export::write_summary;
pub use self::rank_tables::RankTables;
pub use self::read_summary::{SummarisedRank, find_summary, read_summary};
