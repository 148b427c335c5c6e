//! The part of the statistics that is read.

use super::folder_time::TimeRange;
use crate::model::RangeSet;

/// The part of the statistics that the user wants. What is `None` or empty leaves nothing out.
#[derive(Clone, Default)]
pub struct TensorSelection {
    /// The ranks.
    pub ranks: Option<RangeSet>,
    /// The steps.
    pub steps: Option<RangeSet>,
    /// The times of the runs.
    pub times: TimeRange,
    /// The kinds of row, such as `grad_reduced`.
    pub kinds: Vec<String>,
}

impl TensorSelection {
    pub(super) fn has_rank(&self, rank: u32) -> bool {
        self.ranks
            .as_ref()
            .is_none_or(|ranks| ranks.contains(rank.into()))
    }

    pub(super) fn has_step(&self, step: u64) -> bool {
        self.steps.as_ref().is_none_or(|steps| steps.contains(step))
    }

    pub(super) fn has_kind(&self, kind: &str) -> bool {
        self.kinds.is_empty() || self.kinds.iter().any(|wanted| wanted.eq_ignore_ascii_case(kind))
    }
}
