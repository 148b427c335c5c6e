//! Finds the captures at a path. A file is known by its content.

use std::fs::{self, File};
use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use encoding_rs::UTF_8;

use super::bytes::{COPY_AGAIN, Content};
use super::search::{Candidate, Found, search};
use super::{Form, Source, reading};
use crate::formats::ascend;
use crate::model::{Diagnostic, Notice};

const SQLITE: &[u8] = b"SQLite format 3\0";
const WHAT_IS_READ: &str = "npu-trace reads its own .pftrace files, *_ascend_pt, *_ascend_ms and PROF_* folders, \
    their kernel tables and databases, and Chrome JSON.";

pub enum Input {
    /// One of ours.
    Trace(PathBuf, File),
    Foreign(Source),
}

impl Input {
    pub fn path(&self) -> &Path {
        match self {
            Self::Trace(path, _) | Self::Foreign(Source { path, .. }) => path,
        }
    }
}

/// With the notices of what was passed over.
pub fn find(path: &Path) -> Result<(Vec<Input>, Vec<Notice>)> {
    if !reading(path, || Ok(fs::metadata(path)?))?.is_dir() {
        return Ok((vec![identify(path)?], Vec::new()));
    }
    let Found {
        captures,
        passed_over,
    } = reading(path, || Ok(search(path, 0)?))?;
    let notices = passed_over.notices();
    reading(path, || {
        let summaries = [
            "cluster_analysis_output",
            "cluster_step_trace_time.csv",
            "cluster_analysis.db",
        ];
        ensure!(
            !captures.is_empty() || summaries.iter().all(|name| !path.join(name).exists()),
            Diagnostic::new("it holds msprof-analyze's summary, which has no kernels")
                .with_advice("Name the folder with the ranks' own captures.")
        );
        let passed: String = notices
            .iter()
            .map(|it| format!("; {}", it.diagnostic.text))
            .collect();
        ensure!(
            !captures.is_empty(),
            Diagnostic::new(format!("it holds no capture{passed}")).with_advice(WHAT_IS_READ)
        );
        Ok(())
    })?;
    Ok((
        captures.into_iter().map(Candidate::open).collect::<Result<_>>()?,
        notices,
    ))
}

/// The form of a file that looks like a capture. A directory holds other JSON, tables and databases too.
pub(super) fn sniff(path: &Path) -> Option<Form> {
    let head = Content::open(path).and_then(|content| content.head()).ok()?;
    let text = UTF_8.decode(&head).0;
    let is_trace_events = text.trim_start().starts_with(['[', '{'])
        && ["\"traceEvents\"", "\"schemaVersion\"", "\"ph\""]
            .iter()
            .any(|mark| text.contains(mark));
    match () {
        () if head.starts_with(SQLITE) => ascend::read::is_capture_database(path).then_some(Form::Database),
        () if is_trace_events => Some(Form::Json),
        () => ascend::read::is_kernel_table(&text).then_some(Form::Table),
    }
}

pub(super) fn identify(path: &Path) -> Result<Input> {
    reading(path, || {
        let content = Content::open(path)?;
        let head = content.head()?;
        let text = UTF_8.decode(&head).0;
        let is_binary = text
            .chars()
            .take(512)
            .any(|c| c.is_control() && !c.is_whitespace());
        let form = match text.trim_start().chars().next() {
            _ if head.starts_with(SQLITE) => Form::Database,
            _ if ascend::read::is_kernel_table(&text) => Form::Table,
            _ if is_binary && head[0] == b'\n' => return Ok(Input::Trace(path.into(), unpacked(content)?)),
            None => bail!(Diagnostic::new("it is empty, so it is not a trace").with_advice(COPY_AGAIN)),
            Some('[' | '{') => Form::Json,
            _ if is_binary => {
                bail!(
                    Diagnostic::new("it is not a trace or a capture, or it is still in an archive")
                        .with_advice(WHAT_IS_READ)
                )
            }
            Some(_) => Form::Table,
        };
        Ok(Input::Foreign(Source {
            path: path.into(),
            form,
        }))
    })
}

fn unpacked(content: Content) -> Result<File> {
    let mut file = if content.is_gzipped {
        tempfile::tempfile()?
    } else {
        content.file.try_clone()?
    };
    if content.is_gzipped {
        content.copy_to(&mut file)?;
    }
    file.rewind()?;
    Ok(file)
}
