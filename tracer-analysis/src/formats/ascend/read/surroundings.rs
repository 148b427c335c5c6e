//! What the other files of a capture add to each part of a timeline that is read in parts.

use std::ops::Range;

use anyhow::Result;

use super::communicators::Transfers;
use super::join::{MAX_START_DIFFERENCE, join_table};
use super::{sidecars, timeline};
use crate::formats::chrome::Document;
use crate::formats::draft::{Draft, DraftSlice};
use crate::model::{Notice, Rank, Time};

/// All of a capture but its timeline.
pub struct Surroundings {
    rank: Rank,
    pub notices: Vec<Notice>,
    /// The rows of the kernel table, in order of start.
    rows: Vec<DraftSlice>,
    transfers: Transfers,
}

impl Surroundings {
    /// `draft` has what the other files say about the rank.
    pub(super) fn new(draft: Draft, mut rows: Vec<DraftSlice>, transfers: Transfers) -> Self {
        rows.sort_by_key(|row| row.slice.start);
        Self {
            rank: draft.rank,
            notices: draft.notices,
            rows,
            transfers,
        }
    }

    /// Reads a part of the timeline, whose events begin at these times.
    pub fn read_part(&self, document: &Document, times: &Range<Time>) -> Result<Draft> {
        let new_draft = |slices| Draft {
            rank: self.rank.clone(),
            slices,
            ..Draft::default()
        };
        let mut draft = new_draft(Vec::new());
        timeline::read(document, &mut draft)?;

        // The slice of a row that is near an edge may be beyond that edge.
        let count_before = |time| self.rows.partition_point(|row| row.slice.start < time);
        let first = count_before(times.start.saturating_add_unsigned(MAX_START_DIFFERENCE));
        let end = count_before(times.end.saturating_sub_unsigned(MAX_START_DIFFERENCE));
        if first < end {
            draft = join_table(draft, new_draft(self.rows[first..end].to_vec()));
        }
        sidecars::describe_slices(&self.transfers, &mut draft);
        Ok(draft)
    }
}
