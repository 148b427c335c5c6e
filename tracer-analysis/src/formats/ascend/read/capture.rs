//! Reads the capture of one rank, from its folder or from one file of it.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::communicators::Transfers;
#[cfg(feature = "sqlite")]
use super::database;
use super::files::{self, FolderFiles, root_of};
use super::join::join_table;
use super::sorted_table::SortedTable;
use super::surroundings::Surroundings;
use super::{kernel_table, sidecars, timeline};
#[cfg(not(feature = "sqlite"))]
use crate::formats::ascend::no_sqlite as database;
use crate::formats::ascend::schema::MSPROF_FOLDER;
use crate::formats::chrome::{Document, read_document};
use crate::formats::content::WhileReading;
use crate::formats::draft::{Detail, Draft};
use crate::formats::passed_over::{PassedOver, SkipReason};
use crate::model::Diagnostic;

/// Reads the main files of one folder, and remembers which it could not read and which it left out.
struct FolderReader {
    files: FolderFiles,
    errors: Vec<anyhow::Error>,
    passed_over: PassedOver,
}

/// Whether an SQLite file holds a capture.
pub fn is_capture_database(path: &Path) -> bool {
    database::is_capture_database(path)
}

/// Reads a rank's folder, or the folder of results in it. A damaged file becomes a notice if another can be read.
pub fn read_folder(path: &Path, detail: Detail) -> Result<Draft> {
    let root = root_of(path);
    let mut reader = FolderReader::new(&root);

    let table = reader.read_newest(files::is_table, |path, draft| {
        kernel_table::read(path, detail, draft)
    });
    let mut events = reader.read_newest(files::is_timeline, |path, draft| {
        read_document(path, detail, |document| {
            if document.is_cut_off {
                draft.note_cut(path);
            }
            timeline::read(document, draft)
        })
    });
    if events
        .as_ref()
        .is_none_or(|draft| draft.is_cut_off || !draft.has_work())
    {
        let mut from_database = reader.read_newest(files::is_database, |path, draft| {
            database::read(path, detail, draft)
        });
        if let Some((database, timeline)) = from_database.as_mut().zip(events.as_mut()) {
            database.notices.append(&mut timeline.notices);
        }
        events = from_database.or(events);
    }

    let mut draft = match (events, table) {
        (Some(events), Some(table)) => join_table(events, table),
        (Some(draft), None) | (None, Some(draft)) => draft,
        (None, None) => {
            let first_error = reader.errors.into_iter().next();
            return Err(first_error.unwrap_or_else(|| nothing_to_read(path).into()));
        }
    };
    draft
        .notices
        .extend(reader.errors.iter().map(sidecars::unreadable_file));
    draft.notices.extend(reader.passed_over.notices());
    sidecars::read(&root, &reader.files, &mut draft);
    Ok(draft)
}

/// The timeline of a rank's folder, if that is one file.
pub fn timeline_in_folder(path: &Path) -> Option<PathBuf> {
    let files = FolderFiles::list(&root_of(path));
    match files.choose(files::is_timeline).newest[..] {
        [timeline] => Some(timeline.into()),
        _ => None,
    }
}

/// Reads all of a rank's folder but its timeline.
pub fn read_around_timeline(path: &Path, detail: Detail) -> Surroundings {
    let root = root_of(path);
    let mut reader = FolderReader::new(&root);
    let mut draft = Draft::default();
    let paths = reader.newest(files::is_table);
    let open = |path: &PathBuf| SortedTable::open(path, detail, &mut draft.rank).while_reading(path);
    let tables = paths
        .iter()
        .map(open)
        .collect::<Result<_>>()
        .unwrap_or_else(|error| {
            reader.errors.push(error);
            Vec::new()
        });
    // This only notes the timelines that are passed over.
    reader.newest(files::is_timeline);
    draft
        .notices
        .extend(reader.errors.iter().map(sidecars::unreadable_file));
    draft.notices.extend(reader.passed_over.notices());
    let transfers = sidecars::read(&root, &reader.files, &mut draft);
    Surroundings::new(draft, tables, transfers)
}

/// Reads what says which rank a timeline is of, if the timeline was named by itself.
pub fn read_around_lone_timeline(path: &Path) -> Result<Surroundings> {
    let mut draft = Draft::default();
    let transfers = read_around_lone_file(path, &mut draft)?;
    Ok(Surroundings::new(draft, Vec::new(), transfers))
}

/// Reads a kernel table that was named by itself.
pub fn read_lone_table(path: &Path, detail: Detail) -> Result<Draft> {
    read_lone_file(path, |draft| kernel_table::read(path, detail, draft))
}

/// Reads a database that was named by itself.
pub fn read_lone_database(path: &Path, detail: Detail) -> Result<Draft> {
    read_lone_file(path, |draft| database::read(path, detail, draft))
}

/// Reads a timeline that was named by itself.
pub fn read_lone_timeline(path: &Path, document: &Document) -> Result<Draft> {
    read_lone_file(path, |draft| timeline::read(document, draft))
}

/// Only the file gives slices. Its name, and the small files of the capture that it is in, may say which rank it is.
fn read_lone_file(path: &Path, read: impl FnOnce(&mut Draft) -> Result<()>) -> Result<Draft> {
    let mut draft = Draft::default();
    read(&mut draft)?;
    read_around_lone_file(path, &mut draft)?;
    Ok(draft)
}

fn read_around_lone_file(path: &Path, draft: &mut Draft) -> Result<Transfers> {
    let real_path = path.canonicalize()?;
    let output_folder = real_path
        .parent()
        .filter(|folder| files::is_output_folder(folder));
    let transfers = match output_folder.and_then(Path::parent) {
        Some(root) => sidecars::read(root, &FolderFiles::list(root), draft),
        None => sidecars::read(Path::new(""), &FolderFiles::default(), draft),
    };
    if draft.rank.is_rank_inferred {
        draft.set_rank(files::rank_in_name(path));
    }
    Ok(transfers)
}

impl FolderReader {
    fn new(root: &Path) -> Self {
        Self {
            files: FolderFiles::list(root),
            errors: Vec::new(),
            passed_over: PassedOver::default(),
        }
    }

    /// Returns the newest files of one kind, and notes that the others are passed over.
    fn newest(&mut self, is_wanted: fn(&str) -> bool) -> Vec<PathBuf> {
        let choice = self.files.choose(is_wanted);
        for path in choice.older {
            // Outside msprof's folders, a file with an earlier time in its name may be another rank's.
            let reason = if is_in_msprof_folder(path) {
                SkipReason::Older
            } else {
                SkipReason::OtherCapture
            };
            self.passed_over.add(reason, path);
        }
        for path in choice.of_other_captures {
            self.passed_over.add(SkipReason::OtherCapture, path);
        }
        choice.newest.into_iter().map(PathBuf::from).collect()
    }

    /// Reads the newest files of one kind into one draft. Returns `None` if that fails, or gives no slice.
    fn read_newest(
        &mut self,
        is_wanted: fn(&str) -> bool,
        read: impl Fn(&Path, &mut Draft) -> Result<()>,
    ) -> Option<Draft> {
        let mut draft = Draft::default();
        for path in self.newest(is_wanted) {
            if let Err(error) = read(&path, &mut draft).while_reading(&path) {
                self.errors.push(error);
                return None;
            }
        }
        (!draft.slices.is_empty()).then_some(draft)
    }
}

fn is_in_msprof_folder(path: &Path) -> bool {
    path.iter()
        .any(|name| name == MSPROF_FOLDER || name.as_encoded_bytes().starts_with(b"PROF_"))
}

fn nothing_to_read(folder: &Path) -> Diagnostic {
    let advice = "If it has not been parsed yet, run torch_npu.profiler.profiler.analyse() or msprof --export=on on it.";
    Diagnostic::new("it holds no kernel table, timeline or database with anything in it")
        .prefixed(format_args!("cannot read {}", folder.display()))
        .with_advice(advice)
}
