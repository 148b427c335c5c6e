//! Recognises a file by its content.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::source::{CaptureForm, ForeignCapture};
use crate::formats::ascend::read::{is_capture_database, is_kernel_table};
use crate::formats::content::{Content, bad_copy, decode};
use crate::model::Diagnostic;

/// The advice for a path that holds no capture.
pub const WHAT_IS_READ: &str = "npu-trace reads its own .pftrace files, *_ascend_pt, *_ascend_ms and PROF_* folders, \
    their kernel tables and databases, and Chrome JSON.";
const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
/// A Perfetto trace begins with the key of its first packet.
const PERFETTO_MAGIC: &[u8] = b"\x0a";
/// A file is binary if there is a control character among this many of its first characters.
const BINARY_CHECK_CHARACTERS: usize = 512;
/// Any number of other keys may come before this one.
const EVENTS_KEY: &str = "\"traceEvents\"";
/// Most files of trace events have one of these near their start.
const TRACE_EVENT_KEYS: [&str; 3] = [EVENTS_KEY, "\"schemaVersion\"", "\"ph\""];

/// A file or a folder that is to be read.
pub enum InputFile {
    /// A trace of npu-trace's. The file is unpacked.
    Trace(PathBuf, File),
    Foreign(ForeignCapture),
}

impl InputFile {
    pub fn path(&self) -> &Path {
        match self {
            Self::Trace(path, _) => path,
            Self::Foreign(capture) => &capture.path,
        }
    }
}

/// Recognises a file that is meant to be a capture. Unknown text counts as a table, whose reader says what it lacks.
pub fn identify(path: &Path) -> Result<InputFile> {
    let content = Content::open(path)?;
    let head = content.head()?;
    let text = decode(&head);
    let is_binary = text
        .chars()
        .take(BINARY_CHECK_CHARACTERS)
        .any(|character| character.is_control() && !character.is_whitespace());

    let form = if head.starts_with(SQLITE_MAGIC) {
        CaptureForm::Database
    } else if is_kernel_table(&text) {
        CaptureForm::Table
    } else if is_binary && head.starts_with(PERFETTO_MAGIC) {
        return Ok(InputFile::Trace(path.into(), content.into_unpacked_file()?));
    } else if text.trim_start().is_empty() {
        bail!(bad_copy("it is empty, so it is not a trace"));
    } else if starts_like_json(&text) {
        CaptureForm::Json
    } else if is_binary {
        bail!(
            Diagnostic::new("it is not a trace or a capture, or it is still in an archive")
                .with_advice(WHAT_IS_READ)
        );
    } else {
        CaptureForm::Table
    };
    Ok(InputFile::Foreign(ForeignCapture {
        path: path.into(),
        form,
    }))
}

/// The form of a file in a directory, if it looks like a capture. A directory holds other JSON, tables and databases too.
pub fn guess_form(path: &Path) -> Option<CaptureForm> {
    let content = Content::open(path).ok()?;
    let head = content.head().ok()?;
    let text = decode(&head);
    let has_events = || {
        TRACE_EVENT_KEYS.iter().any(|key| text.contains(key))
            || (text.trim_start().starts_with('{') && content.contains(EVENTS_KEY.as_bytes()))
    };
    if head.starts_with(SQLITE_MAGIC) {
        is_capture_database(path).then_some(CaptureForm::Database)
    } else if starts_like_json(&text) && has_events() {
        Some(CaptureForm::Json)
    } else {
        is_kernel_table(&text).then_some(CaptureForm::Table)
    }
}

fn starts_like_json(text: &str) -> bool {
    text.trim_start().starts_with(['[', '{'])
}
