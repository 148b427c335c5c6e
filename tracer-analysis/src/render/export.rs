//! The result of an export to another profiler's format.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::model::CaptureOutcome;
use crate::model::text::printable;

/// One line, with no newline, that names the only file, or else the directory that holds the ranks' folders.
pub fn line(files: &[PathBuf], directory: &Path) -> String {
    let line = match files {
        [only] => format!("Export: {}", only.display()),
        _ => format!(
            "Export: {} ranks' folders in {}",
            files.len(),
            Path::new(".").join(directory).display()
        ),
    };
    printable(&line)
}

/// The files of an export and its notices, as JSON.
pub fn json(files: &[PathBuf], outcome: &CaptureOutcome) -> String {
    let files: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
    let result = json!({
        "files": files,
        "complete": outcome.is_complete(),
        "notices": outcome.notices,
    });
    format!("{result:#}\n")
}
