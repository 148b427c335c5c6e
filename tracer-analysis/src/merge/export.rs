//! Sends merged ranks to a format other than our own.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::merger::Merger;
use super::target::MergeTarget;
use crate::formats::ascend::{AscendExport, Layout};
use crate::formats::chrome::ChromeExport;
use crate::model::{CaptureOutcome, Rank, StepData};

/// A format that a trace can be exported in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// One file of Chrome's trace events.
    Chrome,
    /// A directory with one of the vendor's folders for each rank.
    Ascend(Layout),
}

/// Returns the file or the folders that were written, and the merge's outcome. After an error nothing is left.
pub fn export(merger: Merger, format: Format, path: &Path) -> Result<(Vec<PathBuf>, CaptureOutcome)> {
    match format {
        Format::Chrome => {
            let mut export = ChromeExport::create(path)?;
            match merger.write(&mut export) {
                Ok(outcome) => Ok((vec![export.finish(&outcome)?], outcome)),
                Err(error) => {
                    export.discard();
                    Err(error)
                }
            }
        }
        Format::Ascend(layout) => {
            let mut export = AscendExport::create(path, layout)?;
            let outcome = merger.write(&mut export)?;
            Ok((export.finish(&outcome)?, outcome))
        }
    }
}

impl MergeTarget for ChromeExport {
    fn on_rank(&mut self, rank: Rank) -> Result<usize> {
        self.add_rank(rank)
    }

    fn on_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.write(rank_index, step)
    }
}

impl MergeTarget for AscendExport {
    fn on_rank(&mut self, rank: Rank) -> Result<usize> {
        Ok(self.add_rank(rank))
    }

    fn on_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.write(rank_index, step)
    }
}
