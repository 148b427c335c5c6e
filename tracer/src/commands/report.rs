//! `report`: reads a capture, and finds where its time went.

use std::path::PathBuf;

use anyhow::Result;
use tracer_analysis::analysis::{FindingKind, Report};
use tracer_analysis::merge::{Inputs, Selection};
use tracer_analysis::model::language::Bilingual;
use tracer_analysis::render::report::AnalysedCapture;

use super::documents::Documents;

/// Analyses the selected ranks and steps of these files and directories, as one capture.
pub fn run(captures: &[PathBuf], selection: &Selection, documents: &Documents) -> Result<AnalysedCapture> {
    let inputs = Inputs::find(captures, None)?;
    documents.check(&inputs)?;
    let (ranks, outcome) = inputs.summarize(selection)?;
    let report = Bilingual::of(|| Report::of(&ranks));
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
