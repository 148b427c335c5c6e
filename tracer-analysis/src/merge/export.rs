//! Sends merged ranks to a format other than our own.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::MergeTarget;
use super::merger::Merger;
use crate::formats::ascend::{self, Layout};
use crate::formats::chrome;
use crate::model::{CaptureOutcome, Rank, StepData};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// One file.
    Chrome,
    /// A folder for each rank, in a directory.
    Ascend(Layout),
}

/// Returns the file or the folders. After an error there are none.
pub fn export(merger: Merger, format: Format, path: &Path) -> Result<(Vec<PathBuf>, CaptureOutcome)> {
    match format {
        Format::Chrome => {
            let mut export = chrome::Export::create(path)?;
            match merger.write(&mut export) {
                Ok(ending) => Ok((vec![export.finish(&ending)?], ending)),
                Err(error) => {
                    export.discard();
                    Err(error)
                }
            }
        }
        Format::Ascend(layout) => {
            let mut export = ascend::Export::create(path, layout)?;
            let ending = merger.write(&mut export)?;
            Ok((export.finish(&ending)?, ending))
        }
    }
}

impl MergeTarget for chrome::Export {
    fn admit(&mut self, rank: Rank) -> Result<usize> {
        self.add_rank(&rank).map_err(|error| self.explain(&error))
    }

    fn take(&mut self, index: usize, unit: &StepData) -> Result<()> {
        self.write(index, unit).map_err(|error| self.explain(&error))
    }
}

impl MergeTarget for ascend::Export {
    fn admit(&mut self, rank: Rank) -> Result<usize> {
        Ok(self.add_rank(rank))
    }

    fn take(&mut self, index: usize, unit: &StepData) -> Result<()> {
        self.write(index, unit)
    }
}
