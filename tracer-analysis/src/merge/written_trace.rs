//! A finished trace, and how its file gets its name.

use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Result, bail};

use crate::analysis::{RankSummary, Report};
use crate::formats::output::Output;
use crate::model::language::Bilingual;
use crate::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind};

/// The error for an empty capture quotes at most this many of its warnings.
const MAX_QUOTED_WARNINGS: usize = 3;

/// A finished trace, and the summary of what is in it.
#[derive(Default)]
pub struct WrittenTrace {
    /// Where the trace is. It is empty for a trace that was sent on.
    pub path: PathBuf,
    /// The size of the trace.
    pub bytes: u64,
    /// The summary of each rank, in order of rank.
    pub ranks: Vec<RankSummary>,
    /// How the capture ended, with the notices that writing has added.
    pub outcome: CaptureOutcome,
    /// The folders that the trace has been exported to.
    pub exports: Vec<PathBuf>,
    /// The trace has been removed, as only the exports were wanted.
    pub is_removed: bool,
    pub(crate) report: OnceLock<Bilingual<Report>>,
}

impl WrittenTrace {
    /// The report on the trace's own ranks, in the current language. It is made only once.
    pub fn report(&self) -> &Report {
        self.report
            .get_or_init(|| Bilingual::of(|| Report::of(&self.ranks)))
    }
}

/// Gives the file its name. A trace with nothing in it never replaces an earlier file.
pub(super) fn publish(output: Output, has_content: bool, outcome: &CaptureOutcome) -> Result<PathBuf> {
    if !has_content && let Some(earlier) = output.superseded_file() {
        output.discard();
        let mut text = format!("nothing was recorded, so {} stays as it was", earlier.display());
        let warnings = outcome.notices.iter().filter(|notice| notice.incomplete);
        for warning in warnings.take(MAX_QUOTED_WARNINGS) {
            text += &format!("; {}", warning.diagnostic.text);
        }
        bail!(Diagnostic::new(text));
    }
    output.finish()
}

/// After a failure to write, returns the unfinished file and adds a warning. It is an error if no step is in the file.
pub(super) fn keep_flushed_steps(
    output: Output,
    error: &io::Error,
    steps_flushed: usize,
    outcome: &mut CaptureOutcome,
) -> Result<PathBuf> {
    let mut failure = output.write_failure(error);
    if steps_flushed == 0 {
        output.discard();
        bail!(failure);
    }
    failure.text += &format!("; the file holds the first {steps_flushed} steps or spans");
    outcome
        .notices
        .push(Notice::warning(NoticeKind::WriteFailed, failure));
    Ok(output.unfinished_path().into())
}
