//! Reads a rank's capture from the best of what its folder holds: the timeline, else the database, else the table.

mod communicators;
mod database;
mod kernels;
mod sidecars;
mod table;
mod timeline;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

pub use self::timeline::is_vendors;
use super::{MSPROF_FOLDER, OUTPUT_FOLDER};
use crate::error::describe;
use crate::formats::chrome::events::Document;
use crate::formats::import::draft::Draft;
use crate::formats::import::{Detail, bytes, reading};
use crate::timeline::Notice;

/// The files of a capture's folder, and of the folders that its profiler makes in it.
struct Files(Vec<(String, PathBuf)>);

fn is_timeline(name: &str) -> bool {
    name == "trace_view.json"
        || (name.starts_with("msprof_") && name.ends_with(".json") && !name.starts_with("msprof_tx"))
}

fn is_table(name: &str) -> bool {
    name == "kernel_details.csv" || (name.starts_with("op_summary") && name.ends_with(".csv"))
}

fn is_database(name: &str) -> bool {
    let makers = ["ascend_pytorch_profiler", "ascend_mindspore_profiler", "msprof_"];
    name.ends_with(".db") && makers.iter().any(|maker| name.starts_with(maker))
}

/// `names` are those of its entries.
pub fn is_capture_folder(path: &Path, names: &[String]) -> bool {
    let own = path.file_name().unwrap_or_default().to_string_lossy();
    let is_part = |name: &str| {
        [OUTPUT_FOLDER, MSPROF_FOLDER].contains(&name)
            || name.starts_with("profiler_info")
            || is_timeline(name)
            || is_table(name)
            || is_database(name)
    };
    // A directory of ranks may have any name, that of a rank's folder too.
    let is_ranks = |name: &str| name.ends_with("_ascend_pt") || name.ends_with("_ascend_ms");
    !names.iter().any(|name| is_ranks(name))
        && (is_ranks(&own)
            || own.starts_with("PROF_")
            || names.iter().any(|name| is_part(name.trim_end_matches(".gz"))))
}

impl Files {
    fn of(root: &Path) -> Self {
        let list = |path: &Path| {
            fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()).collect::<Vec<_>>()
        };
        let name = |path: &Path| {
            path.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(".gz").to_owned()
        };
        let mut paths = list(root);
        let is_inner = |name: String| {
            [OUTPUT_FOLDER, MSPROF_FOLDER, "analyze"].contains(&&*name) || name.starts_with("device_")
        };
        paths.extend(
            paths.iter().filter(|path| is_inner(name(path))).flat_map(|path| list(path)).collect::<Vec<_>>(),
        );
        let mut files: Vec<_> = paths.into_iter().map(|path| (name(&path), path)).collect();
        files.sort();
        files.dedup_by(|packed, plain| packed.0 == plain.0);
        Self(files)
    }

    fn named(&self, name: &str) -> Option<&Path> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, path)| &**path)
    }

    /// msprof adds files at each export, and cuts large ones into slices. These are the newest, all slices of it.
    fn newest(&self, is_wanted: fn(&str) -> bool) -> Vec<&Path> {
        let series = |name: &str| {
            name.split_once("_slice_").map(|(_, rest)| rest.split('_').next().unwrap_or_default().to_owned())
        };
        let wanted: Vec<_> = self.0.iter().filter(|(name, _)| is_wanted(name)).collect();
        let last_of_series = wanted.chunk_by(|a, b| series(&a.0) == series(&b.0)).filter_map(<[_]>::last);
        let (slices, whole): (Vec<&(String, PathBuf)>, _) =
            last_of_series.copied().partition(|(name, _)| series(name).is_some());
        (if slices.is_empty() { whole } else { slices }).into_iter().map(|(_, path)| &**path).collect()
    }
}

pub fn folder(path: &Path, detail: Detail) -> Result<Draft> {
    let is_output = fs::canonicalize(path)
        .is_ok_and(|path| path.ends_with(OUTPUT_FOLDER) || path.ends_with(MSPROF_FOLDER));
    let root = if is_output { path.join("..") } else { path.into() };
    let files = Files::of(&root);
    let mut failures = Vec::new();
    let mut attempt = |paths: Vec<&Path>, read: &dyn Fn(&Path, &mut Draft) -> Result<()>| {
        let mut draft = Draft::default();
        let outcome = paths.into_iter().try_for_each(|path| reading(path, || read(path, &mut draft)));
        outcome.map_err(|error| failures.push(error)).ok().map(|()| draft).filter(|it| !it.pieces.is_empty())
    };
    let from_timeline = |path: &Path, draft: &mut Draft| {
        timeline::read(&Document::parse(&bytes::text_of(path)?, detail)?, draft)
    };
    let table = attempt(files.newest(is_table), &|path, draft| kernels::read(path, draft));
    let mut draft = attempt(files.newest(is_timeline), &from_timeline);
    if draft.as_ref().is_none_or(|draft| !draft.has_work()) {
        draft =
            attempt(files.newest(is_database), &|path, draft| database::read(path, detail, draft)).or(draft);
    }

    let mut draft = match (draft, table) {
        (Some(draft), Some(table)) => kernels::join(draft, table),
        (Some(draft), None) | (None, Some(draft)) => draft,
        (None, None) if !failures.is_empty() => return Err(failures.swap_remove(0)),
        (None, None) => bail!(
            "cannot read {}: it holds no kernel table, timeline or database with anything in it\n\
             If it has not been parsed yet, run torch_npu.profiler.profiler.analyse() or msprof --export=on on it.",
            path.display()
        ),
    };
    draft.notices.extend(failures.iter().map(unreadable));
    sidecars::read(&root, &files, &mut draft);
    Ok(draft)
}

fn unreadable(error: &anyhow::Error) -> Notice {
    Notice::of_error("file_unreadable", &describe(error))
}

/// A file that is named by itself is read by itself, but for what the files beside it say of its rank.
fn lone(path: &Path, read: impl FnOnce(&mut Draft) -> Result<()>) -> Result<Draft> {
    let mut draft = Draft::default();
    read(&mut draft)?;
    let folder = fs::canonicalize(path)?.parent().map(Path::to_owned).unwrap_or_default();
    match folder.parent().filter(|_| folder.ends_with(OUTPUT_FOLDER) || folder.ends_with(MSPROF_FOLDER)) {
        Some(root) => sidecars::read(root, &Files::of(root), &mut draft),
        None => sidecars::read(Path::new(""), &Files(Vec::new()), &mut draft),
    }
    Ok(draft)
}

pub fn lone_table(path: &Path) -> Result<Draft> {
    reading(path, || lone(path, |draft| kernels::read(path, draft)))
}

pub fn lone_database(path: &Path, detail: Detail) -> Result<Draft> {
    reading(path, || lone(path, |draft| database::read(path, detail, draft)))
}

pub fn lone_timeline(path: &Path, document: &Document) -> Result<Draft> {
    lone(path, |draft| timeline::read(document, draft))
}
