//! `--save-inputs`: the file that a rank sends in pieces, before the step in which one of its modules failed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use tracer_analysis::formats::output::Output;
use tracer_analysis::model::metrics::RankLabel;
use tracer_analysis::model::{Diagnostic, Name, Notice, NoticeKind};

use crate::exporters::Directory;
use crate::sources::bridge::{PythonEvent, Saved};

pub struct Inputs {
    folder: PathBuf,
    /// When the run began.
    time: String,
    /// By rank. `None` after a failure.
    open: BTreeMap<u32, Option<(Output, File)>>,
    pub files: Vec<InputsFile>,
    pub notices: Vec<Notice>,
}

#[derive(Serialize)]
pub struct InputsFile {
    pub rank: u32,
    pub module: Name,
    pub path: String,
}

impl Inputs {
    pub fn open(folder: &Path) -> Result<Self> {
        Directory::open(folder)?.check_writable()?;
        let time = jiff::Zoned::now().strftime("%b%d_%H-%M-%S").to_string();
        Ok(Self {
            folder: folder.into(),
            time,
            open: BTreeMap::new(),
            files: Vec::new(),
            notices: Vec::new(),
        })
    }

    pub fn hear(&mut self, who: &RankLabel, news: &PythonEvent) {
        let outcome = match news {
            PythonEvent::Piece { bytes } => self.add(who, bytes),
            PythonEvent::Step(step) => step
                .sheet
                .iter()
                .filter_map(|it| it.saved.as_ref())
                .try_for_each(|it| self.finish(who, it)),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            self.open
                .insert(who.rank, None)
                .flatten()
                .into_iter()
                .for_each(|it| it.0.discard());
            self.notices
                .push(Notice::warning(NoticeKind::WriteFailed, Diagnostic::of(&error)).for_ranks([who.rank]));
        }
    }

    fn add(&mut self, who: &RankLabel, piece: &str) -> Result<()> {
        if !self.open.contains_key(&who.rank) {
            let name = format!("{}-rank{}-{}.pt", self.time, who.rank, std::process::id());
            self.open
                .insert(who.rank, Some(Output::create(&self.folder.join(name))?));
        }
        let Some(Some((_, file))) = self.open.get_mut(&who.rank) else {
            return Ok(());
        };
        file.write_all(&BASE64_STANDARD.decode(piece)?)
            .context("cannot save the module's inputs")
    }

    fn finish(&mut self, who: &RankLabel, saved: &Saved) -> Result<()> {
        let Some((output, _)) = self.open.remove(&who.rank).flatten() else {
            return Ok(());
        };
        let path = output.finish()?.to_string_lossy().into();
        self.files.push(InputsFile {
            rank: who.rank,
            module: saved.module.clone(),
            path,
        });
        if !saved.is_whole {
            let text = format!("some inputs of {} are saved only as their shapes", saved.module);
            let advice = "At most 1 GiB of inputs is kept at a time. Name the module with --targets.";
            self.notices.push(
                Notice::warning(NoticeKind::NotSeen, text)
                    .with_advice(advice)
                    .for_ranks([who.rank]),
            );
        }
        Ok(())
    }
}
