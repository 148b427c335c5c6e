//! Exports any number of ranks into one directory, each in a folder of its own.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::layout::Layout;
use super::rank_folder::RankFolder;
use crate::formats::folder::Folders;
use crate::model::{CaptureOutcome, Diagnose, Diagnostic, Rank, StepData};

/// An export that is being written. Nothing of it stays if it is dropped before [`Self::finish`].
pub struct AscendExport {
    layout: Layout,
    /// Declared before `folders`, so that the files are closed before their folders are removed.
    ranks: Vec<ExportedRank>,
    folders: Folders,
}

struct ExportedRank {
    rank: Rank,
    /// The folder is made with the first step, since its name holds that step's time.
    folder: Option<RankFolder>,
}

impl AscendExport {
    pub fn create(directory: &Path, layout: Layout) -> Result<Self> {
        #[cfg(not(feature = "sqlite"))]
        anyhow::ensure!(layout != Layout::Db, crate::formats::ascend::no_sqlite::refusal());
        Ok(Self {
            layout,
            ranks: Vec::new(),
            folders: Folders::within(directory)?,
        })
    }

    /// Returns the index by which the rank's steps are written.
    pub fn add_rank(&mut self, rank: Rank) -> usize {
        self.ranks.push(ExportedRank { rank, folder: None });
        self.ranks.len() - 1
    }

    pub fn write(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.write_step(rank_index, step)
            .diagnose(|| write_failure(self.folders.path()))
    }

    /// Returns a folder for each rank that had a step.
    pub fn finish(self, outcome: &CaptureOutcome) -> Result<Vec<PathBuf>> {
        for ExportedRank { rank, folder } in self.ranks {
            if let Some(folder) = folder {
                folder
                    .finish(&rank, outcome)
                    .diagnose(|| write_failure(self.folders.path()))?;
            }
        }
        self.folders.finish()
    }

    fn write_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        let ExportedRank { rank, folder } = &mut self.ranks[rank_index];
        let folder = match folder {
            Some(folder) => folder,
            None => folder.insert(RankFolder::create(
                &mut self.folders,
                self.layout,
                rank,
                step.start,
            )?),
        };
        folder.write(step)
    }
}

pub fn write_failure(directory: &Path) -> Diagnostic {
    Diagnostic::new(format!("cannot write in {}", directory.display()))
        .with_advice("Free some space, or name another directory with -o.")
}
