//! One of the traces that are merged.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::sync::mpsc;
use std::{panic, thread};

use anyhow::{Context, Result};

use super::outline::{PartOutline, RankOutline};
use crate::formats::perfetto::{TraceItem, TraceReader};
use crate::model::{CaptureOutcome, Time};

const READ_BUFFER_BYTES: usize = 64 << 10;

/// A trace that is to be merged, and what is known about it beside its content.
pub struct TracePart {
    /// What messages call the part: its path, or the name of its host.
    pub name: String,
    /// The trace. It is read twice, unless it was imported.
    pub file: File,
    /// What to add to the part's times to get those of a clock that all parts were compared with, and the error of that.
    pub clock: Option<(Time, Time)>,
    /// The part's step numbers were agreed with the other parts' during the capture, and need no aligning.
    pub has_aligned_steps: bool,
    /// How the part's capture ended, if that did not go into the file.
    pub outcome: CaptureOutcome,
    /// The outline of the file's one rank, if that was imported. The rank in it replaces the file's, because it was
    /// settled only after the file was written.
    pub(super) imported: Option<RankOutline>,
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
            imported: None,
        }
    }

    pub(super) fn outline(&self) -> Result<PartOutline> {
        match &self.imported {
            Some(rank) => Ok(PartOutline::of_import(rank.clone())),
            None => PartOutline::read(self.items()?),
        }
    }

    /// Reads the trace from its start.
    pub(super) fn items(&self) -> Result<impl Iterator<Item = Result<TraceItem>>> {
        let context = || format!("cannot read {}", self.name);
        (&self.file).rewind().with_context(context)?;
        let reader = TraceReader::new(BufReader::with_capacity(READ_BUFFER_BYTES, &self.file));
        Ok(reader.map(move |item| item.with_context(context)))
    }

    /// Gives `take` each item of the trace, while another thread reads the next.
    pub(super) fn read_ahead(&self, mut take: impl FnMut(TraceItem) -> Result<()>) -> Result<()> {
        thread::scope(|scope| {
            let (sender, items) = mpsc::sync_channel(1);
            let read = move || -> Result<()> {
                for item in self.items()? {
                    if sender.send(item?).is_err() {
                        break;
                    }
                }
                Ok(())
            };
            let Ok(reader) = thread::Builder::new().spawn_scoped(scope, read) else {
                return self.items()?.try_for_each(|item| take(item?));
            };
            items.into_iter().try_for_each(take)?;
            reader
                .join()
                .unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }
}
