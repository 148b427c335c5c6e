//! Finds the captures at a path. A file is known by its content, and a folder by the names in it.

use std::fs::{self, File};
use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use encoding_rs::UTF_8;

use super::bytes::{COPY_AGAIN, Content};
use super::{Form, Source, reading};
use crate::formats::ascend::read::is_capture_folder;

/// How far below the named directory captures are looked for.
const MAX_DEPTH: u32 = 4;
const WHAT_IS_READ: &str = "npu-trace reads its own .pftrace files, *_ascend_pt, *_ascend_ms and PROF_* folders, \
    their kernel tables and databases, and Chrome JSON.";

pub enum Input {
    /// One of ours.
    Trace(PathBuf, File),
    Foreign(Source),
}

pub fn find(path: &Path) -> Result<Vec<Input>> {
    if !reading(path, || Ok(fs::metadata(path)?))?.is_dir() {
        return Ok(vec![identify(path)?]);
    }
    let mut inputs = Vec::new();
    search(path, 0, &mut inputs)?;
    reading(path, || {
        let summaries = ["cluster_analysis_output", "cluster_step_trace_time.csv", "cluster_analysis.db"];
        ensure!(
            !inputs.is_empty() || summaries.iter().all(|name| !path.join(name).exists()),
            "it holds msprof-analyze's summary, which has no kernels\nName the folder with the ranks' own captures."
        );
        ensure!(!inputs.is_empty(), "it holds no capture\n{WHAT_IS_READ}");
        Ok(inputs)
    })
}

/// The captures nearest to the top are the ones that are meant. Traces of ours go before their exports.
fn search(directory: &Path, depth: u32, inputs: &mut Vec<Input>) -> Result<()> {
    let mut entries: Vec<PathBuf> =
        reading(directory, || fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect())?;
    entries.sort();
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    entries.retain(|path| !name(path).starts_with('.'));
    let files = |is_wanted: fn(&str) -> bool| -> Vec<&PathBuf> {
        entries
            .iter()
            .filter(|path| is_wanted(name(path).trim_end_matches(".gz")) && path.is_file())
            .collect()
    };

    let mut found = files(|name| name.ends_with(".pftrace"));
    if found.is_empty() {
        if is_capture_folder(directory, &entries.iter().map(|path| name(path)).collect::<Vec<_>>()) {
            inputs.push(Input::Foreign(Source { path: directory.into(), form: Form::Folder }));
            return Ok(());
        }
        let before = inputs.len();
        for below in entries.iter().filter(|path| depth < MAX_DEPTH && path.is_dir()) {
            search(below, depth + 1, inputs)?;
        }
        if inputs.len() > before {
            return Ok(());
        }
        found = files(|name| {
            name.ends_with(".json") || (name.starts_with("msmonitor_") && name.ends_with(".db"))
        });
        found.retain(|path| name(path).contains("trace.json") || looks_like_a_capture(path));
    }
    for path in found {
        inputs.push(identify(path)?);
    }
    Ok(())
}

/// A directory of traces may hold other JSON too.
fn looks_like_a_capture(path: &Path) -> bool {
    let head = Content::open(path).and_then(|content| content.head()).unwrap_or_default();
    let head = UTF_8.decode(&head).0;
    ["\"traceEvents\"", "\"schemaVersion\"", "\"ph\"", "SQLite format"].iter().any(|mark| head.contains(mark))
}

fn identify(path: &Path) -> Result<Input> {
    reading(path, || {
        let content = Content::open(path)?;
        let head = content.head()?;
        let text = UTF_8.decode(&head).0;
        let is_binary = text.chars().any(|c| c.is_control() && !c.is_whitespace());
        let form = match text.trim_start().chars().next() {
            _ if head.starts_with(b"SQLite format 3\0") => Form::Database,
            _ if is_binary && head[0] == b'\n' => return Ok(Input::Trace(path.into(), unpacked(content)?)),
            None => bail!("it is empty, so it is not a trace\n{COPY_AGAIN}"),
            _ if is_binary => {
                bail!("it is not a trace or a capture, or it is still in an archive\n{WHAT_IS_READ}")
            }
            Some('[' | '{') => Form::Json,
            Some(_) => Form::Table,
        };
        Ok(Input::Foreign(Source { path: path.into(), form }))
    })
}

fn unpacked(content: Content) -> Result<File> {
    if !content.is_gzipped {
        return Ok(content.file);
    }
    let mut file = tempfile::tempfile()?;
    content.copy_to(&mut file)?;
    file.rewind()?;
    Ok(file)
}
