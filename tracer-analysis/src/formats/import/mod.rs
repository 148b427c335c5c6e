//! Reads other profilers' captures into the timeline's units. docs/importing.md lists the forms and the limits.

pub(super) mod bytes;
pub(super) mod draft;
mod find;
mod issue;
pub(super) mod passed_over;
mod search;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::draft::Draft;
pub use self::find::{Input, find};
#[cfg(feature = "sqlite")]
pub use super::ascend::read::database::Database;
pub use super::fs::open_regular;
use super::{ascend, chrome};
use crate::model::{Notice, Rank, StepData};

/// The capture of one process, as a rule.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub path: PathBuf,
    pub form: Form,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Form {
    /// Of Ascend PyTorch Profiler, MindSpore or msprof.
    Folder,
    Table,
    Database,
    Json,
}

/// Arguments are most of a timeline, and a report needs few of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detail {
    Figures,
    Everything,
}

pub struct Capture {
    pub rank: Rank,
    pub units: Vec<StepData>,
    pub notices: Vec<Notice>,
}

impl Source {
    /// Whether it is a folder that npu-trace wrote.
    pub fn is_export(&self) -> bool {
        ascend::read::files::is_export(&self.path)
    }

    /// A file that holds several devices or ranks gives a capture for each.
    pub fn read(&self, detail: Detail) -> Result<Vec<Capture>> {
        let drafts = match self.form {
            Form::Folder => vec![ascend::read::folder(&self.path, detail)?],
            Form::Table => vec![ascend::read::lone_table(&self.path)?],
            Form::Database => vec![ascend::read::lone_database(&self.path, detail)?],
            Form::Json => reading(&self.path, || chrome::read(&self.path, detail))?,
        };
        let captures = drafts.into_iter().map(Draft::finish).collect::<Result<Vec<_>>>();
        Ok(reading(&self.path, || captures)?.into_iter().flatten().collect())
    }
}

/// Puts the file's name on whatever goes wrong.
pub(super) fn reading<T>(path: &Path, read: impl FnOnce() -> Result<T>) -> Result<T> {
    read().with_context(|| format!("cannot read {}", path.display()))
}
