//! Reads a rank's capture from the best of what its folder holds: the timeline, else the database, else the table.

mod communicators;
#[cfg_attr(not(feature = "sqlite"), path = "no_database.rs")]
pub mod database;
pub mod files;
mod kernels;
mod sidecars;
mod table;
mod timeline;

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};

pub use self::database::is_capture_database;
use self::files::{Files, is_database, is_table, is_timeline, rank_in_name};
pub use self::kernels::is_kernel_table;
pub use self::timeline::is_vendors;
use super::{MSPROF_FOLDER, OUTPUT_FOLDER};
use crate::formats::chrome::events::Document;
use crate::formats::import::draft::Draft;
use crate::formats::import::passed_over::{PassedOver, Reason};
use crate::formats::import::{Detail, bytes, reading};
use crate::model::{Diagnostic, Notice, NoticeKind};

pub fn folder(path: &Path, detail: Detail) -> Result<Draft> {
    let is_output = fs::canonicalize(path)
        .is_ok_and(|path| path.ends_with(OUTPUT_FOLDER) || path.ends_with(MSPROF_FOLDER));
    let root = if is_output { path.join("..") } else { path.into() };
    let files = Files::of(&root);
    let (mut failures, mut passed_over) = (Vec::new(), PassedOver::default());
    // Anywhere else, a file with an earlier time in its name may be another rank's.
    let is_msprofs = |path: &Path| {
        path.ancestors().any(|it| {
            it.ends_with(MSPROF_FOLDER)
                || it
                    .file_name()
                    .is_some_and(|name| name.as_encoded_bytes().starts_with(b"PROF_"))
        })
    };
    let mut attempt = |is_wanted: fn(&str) -> bool, read: &dyn Fn(&Path, &mut Draft) -> Result<()>| {
        let (choice, mut draft) = (files.choose(is_wanted), Draft::default());
        for path in choice.older {
            passed_over.add(
                if is_msprofs(path) {
                    Reason::Older
                } else {
                    Reason::OtherCapture
                },
                path.into(),
            );
        }
        choice
            .of_others
            .into_iter()
            .for_each(|path| passed_over.add(Reason::OtherCapture, path.into()));
        let outcome = choice
            .chosen
            .into_iter()
            .try_for_each(|path| reading(path, || read(path, &mut draft)));
        outcome
            .map_err(|error| failures.push(error))
            .ok()
            .map(|()| draft)
            .filter(|it| !it.pieces.is_empty())
    };
    let from_timeline = |path: &Path, draft: &mut Draft| {
        timeline::read(&Document::parse(&bytes::text_of(path)?, detail)?, draft)
    };
    let table = attempt(is_table, &|path, draft| kernels::read(path, draft));
    let mut draft = attempt(is_timeline, &from_timeline);
    if draft.as_ref().is_none_or(|draft| !draft.has_work()) {
        draft = attempt(is_database, &|path, draft| database::read(path, detail, draft)).or(draft);
    }

    let mut draft = match (draft, table) {
        (Some(draft), Some(table)) => kernels::join(draft, table),
        (Some(draft), None) | (None, Some(draft)) => draft,
        (None, None) if !failures.is_empty() => return Err(failures.swap_remove(0)),
        (None, None) => bail!(Diagnostic::new(format!("cannot read {}: it holds no kernel table, timeline or database with anything in it", path.display())).with_advice("If it has not been parsed yet, run torch_npu.profiler.profiler.analyse() or msprof --export=on on it.")),
    };
    draft
        .notices
        .extend(failures.iter().map(unreadable).chain(passed_over.notices()));
    sidecars::read(&root, &files, &mut draft);
    Ok(draft)
}

fn unreadable(error: &anyhow::Error) -> Notice {
    Notice::warning(NoticeKind::FileUnreadable, Diagnostic::of(error))
}

/// A file that is named by itself is read by itself, but for what its name and the files beside it say of its rank.
fn lone(path: &Path, read: impl FnOnce(&mut Draft) -> Result<()>) -> Result<Draft> {
    let mut draft = Draft::default();
    read(&mut draft)?;
    let folder = fs::canonicalize(path)?
        .parent()
        .map(Path::to_owned)
        .unwrap_or_default();
    match folder
        .parent()
        .filter(|_| folder.ends_with(OUTPUT_FOLDER) || folder.ends_with(MSPROF_FOLDER))
    {
        Some(root) => sidecars::read(root, &Files::of(root), &mut draft),
        None => sidecars::read(Path::new(""), &Files::default(), &mut draft),
    }
    draft.set_rank(rank_in_name(path).filter(|_| draft.rank.is_rank_inferred));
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
