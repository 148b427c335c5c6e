//! What `convert` prints after an export.

use std::path::{Path, PathBuf};

use tracer_analysis::model::CaptureOutcome;
use tracer_analysis::render::export;

use super::status::Status;
use super::terminal;
use super::warnings::Warnings;

/// `files` are what was written at `output`.
pub fn show(files: &[PathBuf], output: &Path, outcome: &CaptureOutcome, json: bool) -> Status {
    Warnings::show_all(outcome, files.len() > 1);
    if json {
        terminal::result(&export::json(files, outcome));
    } else {
        terminal::result(&(export::line(files, output) + "\n"));
    }
    Status::of(outcome.is_complete())
}
