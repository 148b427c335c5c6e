//! Takes sealed units to a trace, a summary or an export: those of live captures, and those of files.

mod export;
mod inputs;
mod merger;
mod summary_builder;
mod trace_writer;

use anyhow::Result;

pub use self::export::{Format, export};
pub use self::inputs::Inputs;
pub use self::merger::{Selection, TracePart, merge};
use self::summary_builder::SummaryBuilder;
pub use self::trace_writer::{TraceWriter, WrittenTrace};
pub use crate::formats::fs::is_same_file;
use crate::model::{Rank, StepData};

/// Where the units of merged ranks go.
pub trait MergeTarget {
    /// Called for every rank before any is admitted.
    fn expect(&mut self, _rank: u32) {}
    /// Returns the number by which its units are given.
    fn admit(&mut self, rank: Rank) -> Result<usize>;
    fn take(&mut self, index: usize, unit: &StepData) -> Result<()>;
}
