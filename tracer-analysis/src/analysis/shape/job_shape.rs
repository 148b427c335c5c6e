//! Puts the parts of a job's shape together.

use super::groups::Groups;
use super::inferred_layout::Stages;
use super::layout::JobLayout;
use super::matrix::Matrix;
use super::mfu::Mfu;
use crate::analysis::ranks::PairTransfers;
use crate::analysis::summary::RankSummary;

/// How a job is built, whether or not anything is wrong with it.
pub struct Shape {
    /// The degrees of parallelism.
    pub layout: JobLayout,
    /// The bytes between ranks, if any are known.
    pub matrix: Option<Matrix>,
    /// The use of the chip's peak, if any FLOPs are known.
    pub mfu: Option<Mfu>,
}

impl Shape {
    /// `stages` has the pipeline stage of each of `ranks`.
    pub(in crate::analysis) fn of(
        ranks: &[RankSummary],
        stages: &[Option<u32>],
        stage_count: Option<u32>,
        transfers: &[PairTransfers],
    ) -> Self {
        let groups = Groups::of(ranks);
        let stages = Stages::new(&groups, stages, stage_count);
        Self {
            layout: JobLayout::of(&groups, stages),
            matrix: Matrix::of(&groups, transfers),
            mfu: Mfu::of(ranks),
        }
    }
}
