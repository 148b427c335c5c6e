//! Where the steps of merged ranks go.

use anyhow::Result;

use crate::model::{Rank, StepData};

/// A trace, a summary or an export that a merge writes to.
pub trait MergeTarget {
    /// Announces a rank. It is called for every rank before any is added.
    fn on_rank_expected(&mut self, _rank: u32) {}

    /// Adds a rank, and returns the index by which its steps are given.
    fn on_rank(&mut self, rank: Rank) -> Result<usize>;

    /// Adds the next step of a rank.
    fn on_step(&mut self, rank_index: usize, step: &StepData) -> Result<()>;
}
