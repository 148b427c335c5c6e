//! Chooses the reader for another profiler's capture.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use log::info;

use super::large_timeline::LargeTimeline;
use super::part_reader::PartReader;
use super::rank_stream::RankStream;
use crate::formats::ascend::read as ascend;
use crate::formats::chrome::{self, Document, LargeFile};
use crate::formats::content::{Content, MAX_BYTES, WhileReading, check_size};
use crate::formats::draft::{Detail, Draft};

/// A larger timeline is read in parts.
const LARGE_BYTES: u64 = 256 << 20;
/// The same limit for a gzipped timeline. Any smaller one unpacks to what can be read at once.
const LARGE_GZIPPED_BYTES: u64 = 32 << 20;
/// About how much of a large timeline is in one part.
const PART_BYTES: u64 = 32 << 20;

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
    pub fn read(&self, detail: Detail) -> Result<Vec<RankStream>> {
        match self.read_if_large(detail)? {
            Some(rank) => Ok(vec![rank]),
            None => self.read_whole(detail),
        }
    }

    /// Starts to read the capture in parts. Returns `None` if it is to be read at once.
    pub fn read_if_large(&self, detail: Detail) -> Result<Option<RankStream>> {
        let Some((path, content)) = self.large_timeline() else {
            return Ok(None);
        };
        let may_be_read_whole = content.file_bytes <= MAX_BYTES;
        match self.read_in_parts(&path, content, PART_BYTES, detail) {
            Ok(rank) => Ok(Some(rank)),
            // More can be done with all of a file at hand: it can be repaired, or divided among its devices.
            Err(error) if may_be_read_whole || self.form == CaptureForm::Folder => {
                info!("{error:#}");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn large_timeline(&self) -> Option<(PathBuf, Content)> {
        let path = match self.form {
            CaptureForm::Folder => ascend::timeline_in_folder(&self.path)?,
            CaptureForm::Json => self.path.clone(),
            CaptureForm::Table | CaptureForm::Database => return None,
        };
        let content = Content::open(&path).ok()?;
        let limit = if content.is_gzipped {
            LARGE_GZIPPED_BYTES
        } else {
            LARGE_BYTES
        };
        (content.file_bytes > limit).then_some((path, content))
    }

    /// Reads a timeline of any size in parts of about this size.
    #[cfg(test)]
    pub fn read_in_parts_of(&self, part_bytes: u64) -> Result<RankStream> {
        self.read_in_parts(
            &self.path,
            Content::open(&self.path)?,
            part_bytes,
            Detail::Everything,
        )
    }

    /// `content` is that of the capture's timeline, which is at `path`.
    pub(super) fn read_in_parts(
        &self,
        path: &Path,
        content: Content,
        part_bytes: u64,
        detail: Detail,
    ) -> Result<RankStream> {
        let file = LargeFile::open(content, part_bytes).while_reading(path)?;
        ensure!(file.parts.len() > 1, "{} has only one part", path.display());
        ensure!(
            !file.is_cut_off() || check_size(file.bytes()).is_err(),
            "{} is cut off, and all of it is needed to see which steps are whole",
            path.display()
        );
        let is_vendor_timeline = file.read_part(&file.parts[0], detail, |document| {
            ensure!(
                !chrome::is_export(document),
                "an export is read only up to {} GiB",
                MAX_BYTES >> 30
            );
            Ok(ascend::is_vendor_timeline(document))
        });
        let surroundings = match (self.form, is_vendor_timeline.while_reading(path)?) {
            (CaptureForm::Folder, _) => Some(ascend::read_around_timeline(&self.path, detail)),
            (_, true) => Some(ascend::read_around_lone_timeline(path).while_reading(path)?),
            (_, false) => None,
        };
        RankStream::in_parts(LargeTimeline::start(PartReader {
            path: path.into(),
            file,
            surroundings,
            detail,
        })?)
    }

    pub(super) fn read_whole(&self, detail: Detail) -> Result<Vec<RankStream>> {
        let path = &self.path;
        let drafts = match self.form {
            // The errors of a folder name the file in it.
            CaptureForm::Folder => vec![ascend::read_folder(path, detail)?],
            CaptureForm::Table => vec![ascend::read_lone_table(path, detail).while_reading(path)?],
            CaptureForm::Database => vec![ascend::read_lone_database(path, detail).while_reading(path)?],
            CaptureForm::Json => {
                chrome::read_document(path, detail, |document| read_trace_events(path, document))
                    .while_reading(path)?
            }
        };
        let mut ranks = Vec::new();
        for draft in drafts {
            ranks.extend(
                draft
                    .finish()
                    .while_reading(path)?
                    .into_iter()
                    .map(RankStream::whole),
            );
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
