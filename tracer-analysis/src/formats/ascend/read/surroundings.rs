//! What the other files of a capture add to each part of a timeline that is read in parts.

use std::ops::Range;

use anyhow::Result;

use super::communicators::Transfers;
use super::join::{MAX_START_DIFFERENCE, join_table};
use super::sorted_table::SortedTable;
use super::{sidecars, timeline};
use crate::formats::chrome::Document;
use crate::formats::draft::Draft;
use crate::model::{Notice, Rank, Time};

/// All of a capture but its timeline.
pub struct Surroundings {
    rank: Rank,
    pub notices: Vec<Notice>,
    /// msprof may have split the kernel table into several files.
    tables: Vec<SortedTable>,
    transfers: Transfers,
}

impl Surroundings {
    /// `draft` has what the other files say about the rank.
    pub(super) fn new(draft: Draft, tables: Vec<SortedTable>, transfers: Transfers) -> Self {
        Self {
            rank: draft.rank,
            notices: draft.notices,
            tables,
            transfers,
        }
    }

    /// Reads a part of the timeline, whose events begin at these times.
    pub fn read_part(&self, document: &Document, times: &Range<Time>) -> Result<Draft> {
        let new_draft = || Draft {
            rank: self.rank.clone(),
            ..Draft::default()
        };
        let mut draft = new_draft();
        timeline::read(document, &mut draft)?;

        // The slice of a row that is near an edge may be beyond that edge.
        let first_start = times.start.saturating_add_unsigned(MAX_START_DIFFERENCE);
        let starts = first_start..times.end.saturating_sub_unsigned(MAX_START_DIFFERENCE);
        let mut rows = new_draft();
        for table in &self.tables {
            table.read(&starts, &mut rows)?;
        }
        if !rows.slices.is_empty() {
            draft = join_table(draft, rows);
        }
        sidecars::describe_slices(&self.transfers, &mut draft);
        Ok(draft)
    }
}
