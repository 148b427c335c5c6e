//! One of the traces that are merged.

use std::fs::File;
use std::io::{BufReader, Seek};

use anyhow::{Context, Result};

use crate::formats::perfetto::{TraceItem, TraceReader};
use crate::model::{CaptureOutcome, Rank, Time};

const READ_BUFFER_BYTES: usize = 64 << 10;

/// A trace that is to be merged, and what is known about it beside its content.
pub struct TracePart {
    /// What messages call the part: its path, or the name of its host.
    pub name: String,
    /// The trace. It is read twice.
    pub file: File,
    /// What to add to the part's times to get those of a clock that all parts were compared with, and the error of that.
    pub clock: Option<(Time, Time)>,
    /// The part's step numbers were agreed with the other parts' during the capture, and need no aligning.
    pub has_aligned_steps: bool,
    /// How the part's capture ended, if that did not go into the file.
    pub outcome: CaptureOutcome,
    /// Replaces the file's one rank, if that was settled only after the file was written.
    pub rank: Option<Rank>,
}

impl TracePart {
    /// A part of which nothing is known but its content.
    pub fn new(name: String, file: File) -> Self {
        Self {
            name,
            file,
            clock: None,
            has_aligned_steps: false,
            outcome: CaptureOutcome::default(),
            rank: None,
        }
    }

    /// Reads the trace from its start.
    pub(super) fn items(&self) -> Result<impl Iterator<Item = Result<TraceItem>>> {
        let context = || format!("cannot read {}", self.name);
        (&self.file).rewind().with_context(context)?;
        let reader = TraceReader::new(BufReader::with_capacity(READ_BUFFER_BYTES, &self.file));
        Ok(
            reader.map(move |item| match (item.with_context(context)?, &self.rank) {
                (TraceItem::Rank(id, _), Some(rank)) => Ok(TraceItem::Rank(id, rank.clone())),
                (item, _) => Ok(item),
            }),
        )
    }
}
