//! Lists one directory, and finds the files in it that hold a capture.

use std::collections::BTreeSet;
use std::fs::{self, FileType};
use std::io;
use std::path::{Path, PathBuf};

use super::candidate::Candidate;
use super::identify::guess_form;
use super::source::CaptureForm;
use crate::formats::ascend::read::files;
use crate::formats::authorship::is_trace;
use crate::formats::content::unpacked_name;
use crate::formats::passed_over::{PassedOver, SkipReason};

/// A Mac's archiver and a file system make these.
const IGNORED_NAMES: [&str; 2] = ["__MACOSX", "lost+found"];
const ARCHIVE_ENDINGS: [&str; 6] = [".tar", ".tgz", ".zip", ".7z", ".tar.xz", ".tar.zst"];
const FOREIGN_ENDINGS: [&str; 3] = [".json", ".db", ".csv"];

/// A file or a folder in a directory.
pub struct DirectoryEntry {
    /// The name without `.gz`.
    pub name: String,
    pub path: PathBuf,
    /// The type after following links. It is `None` for a link that leads nowhere.
    pub file_type: Option<FileType>,
}

/// The files of one directory that hold a capture.
#[derive(Default)]
pub struct CaptureFiles {
    /// The traces of npu-trace's.
    pub traces: Vec<Candidate>,
    /// The files of other profilers, and exports in their formats.
    pub foreign: Vec<Candidate>,
}

/// Lists what is not hidden, in an order in which `rank2` comes before `rank10`.
pub fn list(directory: &Path) -> io::Result<Vec<DirectoryEntry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = unpacked_name(&path);
        if !name.starts_with('.') && !IGNORED_NAMES.contains(&name.as_str()) {
            let file_type = path.metadata().ok().map(|metadata| metadata.file_type());
            entries.push(DirectoryEntry {
                name,
                path,
                file_type,
            });
        }
    }
    entries.sort_by_cached_key(|entry| (natural_sort_key(&entry.name), entry.path.clone()));
    // A file may have been unpacked beside its gzipped original.
    entries.dedup_by(|packed, plain| packed.name == plain.name);
    Ok(entries)
}

/// Splits a name into numbers and single other bytes, each with its length. A longer number then sorts later.
fn natural_sort_key(name: &str) -> Vec<(usize, Vec<u8>)> {
    name.as_bytes()
        .chunk_by(|first, second| first.is_ascii_digit() && second.is_ascii_digit())
        .map(|run| (run.len(), run.to_vec()))
        .collect()
}

/// Every file is looked into only in the directory that the user named. Below it, a file needs a known ending.
pub fn capture_files(
    entries: &[DirectoryEntry],
    is_named_directory: bool,
    passed_over: &mut PassedOver,
) -> CaptureFiles {
    let mut found = CaptureFiles::default();
    let mut unfinished = Vec::new();
    for DirectoryEntry {
        name,
        path,
        file_type,
    } in entries
    {
        let Some(file_type) = file_type else {
            passed_over.add(SkipReason::Unreadable, path);
            continue;
        };
        if !file_type.is_file() {
            continue;
        }
        let lowercase_name = name.to_lowercase();
        let has_ending = |endings: &[&str]| endings.iter().any(|ending| lowercase_name.ends_with(ending));
        if has_ending(&[".partial"]) {
            if is_trace(path) {
                unfinished.push(path.as_path());
            }
        } else if has_ending(&ARCHIVE_ENDINGS) {
            passed_over.add(SkipReason::Archive, path);
        } else if has_ending(&[".pftrace"]) || (is_named_directory && is_trace(path)) {
            found.traces.push(Candidate::trace(path));
        } else if (is_named_directory || has_ending(&FOREIGN_ENDINGS))
            && let Some(form) = form_of(name, path)
        {
            found.foreign.push(Candidate::foreign(path, form));
        }
    }
    add_unfinished_traces(unfinished, &mut found.traces, passed_over);
    found
}

/// What a killed capture has left is read, unless the same name has been written since.
fn add_unfinished_traces(
    mut unfinished: Vec<&Path>,
    traces: &mut Vec<Candidate>,
    passed_over: &mut PassedOver,
) {
    unfinished.sort_by_cached_key(|path| path.metadata().and_then(|metadata| metadata.modified()).ok());
    let mut taken_names: BTreeSet<String> = traces.iter().map(Candidate::name).collect();
    for path in unfinished.into_iter().rev() {
        if taken_names.insert(finished_name(path)) {
            traces.push(Candidate::trace(path));
        } else {
            passed_over.add(SkipReason::Older, path);
        }
    }
}

/// Gives `job.pftrace` for `job.pftrace.partial` and for `job.pftrace.2.partial`.
fn finished_name(partial: &Path) -> String {
    let name = unpacked_name(&partial.with_extension(""));
    match name.rsplit_once('.') {
        Some((stem, number)) if stem.ends_with(".pftrace") && number.parse::<u32>().is_ok() => stem.into(),
        _ => name,
    }
}

/// A file with a capture's name counts whatever is in it, so that a damaged one is reported.
fn form_of(name: &str, path: &Path) -> Option<CaptureForm> {
    if files::is_timeline(name) || name.ends_with("trace.json") {
        Some(CaptureForm::Json)
    } else if files::is_table(name) {
        Some(CaptureForm::Table)
    } else if files::is_database(name) || (name.starts_with("msmonitor_") && name.ends_with(".db")) {
        Some(CaptureForm::Database)
    } else {
        guess_form(path)
    }
}
