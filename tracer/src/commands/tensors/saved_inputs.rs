//! `--save-inputs`. A rank sends the file in pieces, and then the step in which one of its modules failed.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use tracer_analysis::formats::output::Output;
use tracer_analysis::model::{Diagnostic, Name, Notice, NoticeKind};

use crate::exporters::Directory;
use crate::sources::bridge::{PythonEvent, SavedInputs};

/// Writes the files of saved inputs as their pieces arrive.
pub(super) struct InputsWriter {
    folder: PathBuf,
    /// When the run began, as it is written in file names.
    start_time: String,
    /// By rank.
    unfinished: BTreeMap<u32, UnfinishedFile>,
    /// The ranks whose file could not be written. Their further pieces are ignored.
    failed_ranks: BTreeSet<u32>,
    pub files: Vec<InputsFile>,
    pub notices: Vec<Notice>,
}

/// A finished file with the inputs of one module on one rank.
#[derive(Serialize)]
pub struct InputsFile {
    pub rank: u32,
    pub module: Name,
    pub path: String,
}

struct UnfinishedFile {
    output: Output,
    file: File,
}

impl InputsWriter {
    pub fn open(folder: &Path) -> Result<Self> {
        Directory::open(folder)?.check_writable()?;
        Ok(Self {
            folder: folder.into(),
            start_time: jiff::Zoned::now().strftime("%b%d_%H-%M-%S").to_string(),
            unfinished: BTreeMap::new(),
            failed_ranks: BTreeSet::new(),
            files: Vec::new(),
            notices: Vec::new(),
        })
    }

    /// Takes in any event of a rank. A failure becomes a notice.
    pub fn on_event(&mut self, rank: u32, event: &PythonEvent) {
        if self.failed_ranks.contains(&rank) {
            return;
        }
        let written = match event {
            PythonEvent::FilePiece { bytes } => self.append(rank, bytes),
            PythonEvent::Step(report) => match report.table.as_ref().and_then(|table| table.saved.as_ref()) {
                Some(saved) => self.finish(rank, saved),
                None => return,
            },
            _ => return,
        };
        if let Err(error) = written {
            self.failed_ranks.insert(rank);
            if let Some(unfinished) = self.unfinished.remove(&rank) {
                unfinished.output.discard();
            }
            let notice = Notice::warning(NoticeKind::WriteFailed, Diagnostic::of(&error));
            self.notices.push(notice.for_ranks([rank]));
        }
    }

    fn append(&mut self, rank: u32, encoded_piece: &str) -> Result<()> {
        let unfinished = match self.unfinished.entry(rank) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let name = format!("{}-rank{rank}-{}.pt", self.start_time, std::process::id());
                let (output, file) = Output::create(&self.folder.join(name))?;
                entry.insert(UnfinishedFile { output, file })
            }
        };
        let piece = BASE64_STANDARD.decode(encoded_piece)?;
        unfinished
            .file
            .write_all(&piece)
            .context("cannot save the module's inputs")
    }

    fn finish(&mut self, rank: u32, saved: &SavedInputs) -> Result<()> {
        let Some(unfinished) = self.unfinished.remove(&rank) else {
            return Ok(());
        };
        let path = unfinished.output.finish()?;
        self.files.push(InputsFile {
            rank,
            module: saved.module.clone(),
            path: path.to_string_lossy().into(),
        });
        if !saved.is_whole {
            let text = format!("some inputs of {} are saved only as their shapes", saved.module);
            let advice = "At most 1 GiB of inputs is kept at a time. Name the module with --targets.";
            let notice = Notice::warning(NoticeKind::NotSeen, text).with_advice(advice);
            self.notices.push(notice.for_ranks([rank]));
        }
        Ok(())
    }
}
