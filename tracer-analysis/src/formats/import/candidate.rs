//! A capture that a search has found, and may still pass over.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::identify::{InputFile, identify};
use super::source::{CaptureForm, ForeignCapture};
use crate::formats::ascend::names::host_in_folder_name;
use crate::formats::ascend::read::files;
use crate::formats::authorship::has_written;
use crate::formats::content::{WhileReading, unpacked_name};
use crate::formats::perfetto::{TraceItem, TraceReader};
use crate::model::Rank;

/// A file or a folder that holds a capture.
pub struct Candidate {
    pub path: PathBuf,
    /// `None` for a trace of npu-trace's.
    pub form: Option<CaptureForm>,
    /// npu-trace made it from another capture, by `convert` or as an export.
    pub is_derived: bool,
}

impl Candidate {
    pub fn trace(path: &Path) -> Self {
        Self {
            path: path.into(),
            form: None,
            is_derived: has_written("convert", path),
        }
    }

    pub fn foreign(path: &Path, form: CaptureForm) -> Self {
        let is_derived = match form {
            CaptureForm::Folder => files::is_export(path),
            _ => has_written("convert", path),
        };
        Self {
            path: path.into(),
            form: Some(form),
            is_derived,
        }
    }

    /// The last part of the path, without `.gz`.
    pub fn name(&self) -> String {
        unpacked_name(&self.path)
    }

    pub fn open(self) -> Result<InputFile> {
        match self.form {
            Some(form @ CaptureForm::Folder) => Ok(InputFile::Foreign(ForeignCapture {
                path: self.path,
                form,
            })),
            _ => identify(&self.path).while_reading(&self.path),
        }
    }

    /// The ranks of a trace, which is read to its end for them. Other captures give none.
    pub fn ranks(&self) -> Vec<Rank> {
        let Ok(InputFile::Trace(_, file)) = identify(&self.path) else {
            return Vec::new();
        };
        TraceReader::new(BufReader::new(file))
            .filter_map(|item| match item {
                Ok(TraceItem::Rank(_, rank)) => Some(rank),
                _ => None,
            })
            .collect()
    }

    /// Whether the candidate only shows these processes again, in another form.
    pub fn is_copy_of(&self, ranks: &[Rank]) -> bool {
        let is_among_ranks = |own: &Rank| ranks.iter().any(|rank| is_same_process(rank, own));
        match self.form {
            None => self.is_derived && self.ranks().iter().all(is_among_ranks),
            Some(CaptureForm::Folder) => {
                let name = self.name();
                ranks.iter().any(|rank| is_folder_name_of(&name, rank))
            }
            Some(_) => self.is_derived,
        }
    }
}

fn is_same_process(first: &Rank, second: &Rank) -> bool {
    first.host == second.host && first.pid == second.pid && first.rank == second.rank
}

/// A profiler's folder has the pid in its name. One that was exported in msprof's layout has the rank and the host.
fn is_folder_name_of(name: &str, rank: &Rank) -> bool {
    let has_pid = |pid: u32| name.contains(&format!("_{pid}_"));
    let has_rank_and_host = name.starts_with(&format!("PROF_{:06}_", rank.rank))
        && name.contains(&host_in_folder_name(&rank.host));
    has_pid(rank.pid) || has_pid(rank.inner_pid) || has_rank_and_host
}
