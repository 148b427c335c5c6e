//! Finds the captures at a path that the user has named.

use std::path::Path;

use anyhow::Result;

use super::candidate::Candidate;
use super::identify::{InputFile, WHAT_IS_READ, identify};
use super::search::search;
use crate::formats::content::WhileReading;
use crate::model::{Diagnostic, Notice};

/// What msprof-analyze writes. People take it for a capture.
const CLUSTER_SUMMARY_NAMES: [&str; 3] = [
    "cluster_analysis_output",
    "cluster_step_trace_time.csv",
    "cluster_analysis.db",
];

/// The captures at one path.
pub struct FoundInputs {
    /// There is at least one.
    pub inputs: Vec<InputFile>,
    /// What else is there, and was not taken.
    pub passed_over: Vec<Notice>,
}

/// Identifies a file, or searches a directory. It is an error if there is no capture.
pub fn find(path: &Path) -> Result<FoundInputs> {
    if !path.metadata().while_reading(path)?.is_dir() {
        return Ok(FoundInputs {
            inputs: vec![identify(path).while_reading(path)?],
            passed_over: Vec::new(),
        });
    }
    let found = search(path, 0).while_reading(path)?;
    let passed_over = found.passed_over.notices();
    if found.captures.is_empty() {
        return Err(explain_no_capture(path, &passed_over)).while_reading(path);
    }
    let inputs = found
        .captures
        .into_iter()
        .map(Candidate::open)
        .collect::<Result<_>>()?;
    Ok(FoundInputs { inputs, passed_over })
}

fn explain_no_capture(directory: &Path, passed_over: &[Notice]) -> Diagnostic {
    if CLUSTER_SUMMARY_NAMES
        .iter()
        .any(|name| directory.join(name).exists())
    {
        return Diagnostic::new("it holds msprof-analyze's summary, which has no kernels")
            .with_advice("Name the folder with the ranks' own captures.");
    }
    let mut parts = vec!["it holds no capture"];
    parts.extend(passed_over.iter().map(|notice| notice.diagnostic.text.as_str()));
    Diagnostic::new(parts.join("; ")).with_advice(WHAT_IS_READ)
}
