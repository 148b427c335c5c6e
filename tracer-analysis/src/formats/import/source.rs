//! Chooses the reader for another profiler's capture.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::formats::ascend::read as ascend;
use crate::formats::chrome::{self, Document};
use crate::formats::content::WhileReading;
use crate::formats::draft::{Detail, Draft, ImportedRank};

/// A capture that is not one of npu-trace's traces. Usually it is of one process.
#[derive(Clone, Debug, PartialEq)]
pub struct ForeignCapture {
    pub path: PathBuf,
    pub form: CaptureForm,
}

/// How another profiler's capture is stored.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum CaptureForm {
    /// A folder of Ascend PyTorch Profiler, MindSpore or msprof.
    Folder,
    /// A kernel table in CSV.
    Table,
    /// An SQLite database.
    Database,
    /// Chrome's trace events.
    Json,
}

impl ForeignCapture {
    /// Whether the capture is a folder that npu-trace wrote.
    pub fn is_export(&self) -> bool {
        ascend::files::is_export(&self.path)
    }

    /// Reads the capture. A file that holds several devices or ranks gives a rank for each.
    pub fn read(&self, detail: Detail) -> Result<Vec<ImportedRank>> {
        let path = &self.path;
        let drafts = match self.form {
            // The errors of a folder name the file in it.
            CaptureForm::Folder => vec![ascend::read_folder(path, detail)?],
            CaptureForm::Table => vec![ascend::read_lone_table(path).while_reading(path)?],
            CaptureForm::Database => vec![ascend::read_lone_database(path, detail).while_reading(path)?],
            CaptureForm::Json => {
                chrome::read_document(path, detail, |document| read_trace_events(path, document))
                    .while_reading(path)?
            }
        };
        let mut ranks = Vec::new();
        for draft in drafts {
            ranks.extend(draft.finish().while_reading(path)?);
        }
        Ok(ranks)
    }
}

fn read_trace_events(path: &Path, document: &Document) -> Result<Vec<Draft>> {
    let mut drafts = if chrome::is_export(document) {
        chrome::read_export(document)?
    } else if ascend::is_vendor_timeline(document) {
        vec![ascend::read_lone_timeline(path, document)?]
    } else {
        vec![chrome::read_kineto(document)?]
    };
    if document.is_cut_off {
        for draft in &mut drafts {
            draft.note_cut(path);
        }
    }
    Ok(drafts)
}
