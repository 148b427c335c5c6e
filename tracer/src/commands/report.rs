//! `report`: reads a capture, and finds where its time went.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::analysis::{FindingKind, Report};
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::output::{Output, OutputOption};
use tracer_analysis::merge::{Inputs, Selection};
use tracer_analysis::render::report::AnalysedCapture;

use super::overwrite::check_inputs_survive;

/// Analyses the selected ranks and steps of these files and directories, as one capture.
///
/// `page` is where the caller will save the HTML report. It is checked first, because reading can take minutes.
pub fn run(captures: &[PathBuf], selection: &Selection, page: Option<&Path>) -> Result<AnalysedCapture> {
    let inputs = Inputs::find(captures, None)?;
    if let Some(page) = page {
        check_inputs_survive(&inputs, page, "--html")?;
        Author::current().check(page)?;
    }
    let (ranks, outcome) = inputs.summarize(selection)?;
    let report = Report::of(&ranks);
    Ok(AnalysedCapture {
        ranks,
        report,
        outcome,
    })
}

/// Whether a finding shows a problem. Start-up, an evaluation and a checkpoint are time that a healthy job spends too.
pub fn has_problem(report: &Report) -> bool {
    report.findings.iter().any(|finding| {
        !matches!(
            finding.kind,
            FindingKind::StartUp | FindingKind::Evaluation | FindingKind::Checkpoint
        )
    })
}

/// Writes the HTML report. If that fails, an earlier file of the same name stays as it was.
pub fn save_page(path: &Path, html: &str) -> Result<()> {
    Output::save(path, OutputOption::Html, html.as_bytes())
}
