//! Finds the captures at a path that the user has named.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::candidate::Candidate;
use super::identify::{InputFile, WHAT_IS_READ, identify};
use super::search::search;
use crate::formats::ascend::cluster::find_summary;
use crate::formats::content::WhileReading;
use crate::model::{Diagnostic, Notice};

/// The captures at one path.
#[derive(Default)]
pub struct FoundInputs {
    /// There is at least one, unless there is a summary.
    pub inputs: Vec<InputFile>,
    /// What else is there, and was not taken.
    pub passed_over: Vec<Notice>,
    /// The main file of msprof-analyze's summary, if no capture is there.
    pub summary: Option<PathBuf>,
}

/// Identifies a file, or searches a directory. It is an error if there is no capture.
pub fn find(path: &Path) -> Result<FoundInputs> {
    let only_summary = find_summary(path).map(|file| FoundInputs {
        summary: Some(file),
        ..FoundInputs::default()
    });
    if !path.metadata().while_reading(path)?.is_dir() {
        return match only_summary {
            Some(found) => Ok(found),
            None => Ok(FoundInputs {
                inputs: vec![identify(path).while_reading(path)?],
                ..FoundInputs::default()
            }),
        };
    }
    let found = search(path, 0).while_reading(path)?;
    let passed_over = found.passed_over.notices();
    if found.captures.is_empty() {
        return only_summary
            .ok_or_else(|| explain_no_capture(&passed_over))
            .while_reading(path);
    }
    let inputs = found
        .captures
        .into_iter()
        .map(Candidate::open)
        .collect::<Result<_>>()?;
    Ok(FoundInputs {
        inputs,
        passed_over,
        summary: None,
    })
}

fn explain_no_capture(passed_over: &[Notice]) -> Diagnostic {
    let mut parts = vec!["it holds no capture"];
    parts.extend(passed_over.iter().map(|notice| notice.diagnostic.text.as_str()));
    Diagnostic::new(parts.join("; ")).with_advice(WHAT_IS_READ)
}
