//! Examines what a job has left in files: its logs, a capture, or both.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::analysis::diagnosis::{Diagnosis, NextStep};
use tracer_analysis::analysis::postmortem::Verdict;
use tracer_analysis::formats::authorship::is_trace;
use tracer_analysis::formats::logs::read_losses_at;
use tracer_analysis::merge::{Inputs, Selection, TraceWriter, merge};
use tracer_analysis::model::language::Bilingual;
use tracer_analysis::model::loss::LossState;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, RangeSet};
use tracer_analysis::render::diagnosis::ExaminedJob;
use tracer_analysis::render::report::AnalysedCapture;

use super::{folder, gone, summaries};
use crate::commands::documents::Documents;
use crate::commands::{postmortem, report};

/// Files with these endings are meant as captures, so one that cannot be read is an error.
const CAPTURE_ENDINGS: [&str; 6] = [".pftrace", ".partial", ".json", ".csv", ".tsv", ".db"];

/// A failure comes first, then the loss, and then the speed.
pub fn examine(paths: &[PathBuf], directory: &Path) -> Result<ExaminedJob> {
    let captures: Vec<PathBuf> = paths.iter().filter(|path| is_capture(path)).cloned().collect();
    let logs: Vec<PathBuf> = paths
        .iter()
        .filter(|path| path.is_dir() || !captures.contains(path))
        .cloned()
        .collect();

    let of_logs = gone::of_logs(postmortem::read(&logs)?, false);
    // A profiler's folder has logs of its own, whose errors do not show that the job failed.
    let is_failure = |job: &ExaminedJob| {
        let verdict = job.run.as_ref().map(|run| run.postmortem.verdict);
        verdict == Some(Verdict::Found) || (verdict.is_some() && captures.len() < paths.len())
    };
    if of_logs.as_ref().is_ok_and(is_failure) {
        return of_logs;
    }
    let losses: Vec<LossState> = logs
        .iter()
        .flat_map(|path| read_losses_at(path))
        .map(LossState::of)
        .collect();
    if let Some(diagnosis) = Bilingual::of(|| Diagnosis::of_losses(&losses)).transpose() {
        return Ok(ExaminedJob::new(diagnosis));
    }
    if !captures.is_empty() {
        return of_captures(&captures, directory);
    }
    let text = "These files show no failure, and no trouble with the loss. They cannot show whether the job is slow or hung.";
    of_logs.map(|job| ExaminedJob {
        diagnosis: Diagnosis::undecided(text, NextStep::WaitLonger),
        ..job
    })
}

/// A console can begin like JSON, so the content of a file shows only that it is one of our traces.
fn is_capture(path: &Path) -> bool {
    if path.is_dir() {
        return Inputs::find(&[path.into()], None).is_ok();
    }
    let name = path.to_string_lossy().to_lowercase();
    let name = name.trim_end_matches(".gz");
    CAPTURE_ENDINGS.iter().any(|ending| name.ends_with(ending)) || is_trace(path)
}

fn of_captures(paths: &[PathBuf], directory: &Path) -> Result<ExaminedJob> {
    let capture = report::run(paths, &Selection::default(), &Documents::default())?;
    let mut job = ExaminedJob::new(Bilingual::of(|| {
        Diagnosis::of_report(&capture.ranks, &capture.report, &capture.outcome)
    }));
    job.outcome = capture.outcome.clone();
    job.ranks = capture.ranks.iter().map(|summary| summary.rank.clone()).collect();
    match write_trace(paths, &capture, &job.diagnosis, &directory.join(folder::TRACE)) {
        Ok(path) => job.trace = Some(path),
        Err(error) => {
            let cause = Diagnostic::of(&error).prefixed("there is no trace");
            job.outcome
                .notices
                .push(Notice::warning(NoticeKind::WriteFailed, cause));
        }
    }
    job.capture = Some(capture);
    Ok(job)
}

fn write_trace(
    captures: &[PathBuf],
    capture: &AnalysedCapture,
    diagnosis: &Diagnosis,
    path: &Path,
) -> Result<PathBuf> {
    let ranks = summaries::ranks_to_show(capture, &[&diagnosis.culprits[..], &diagnosis.suspects].concat());
    let selection = Selection {
        ranks: Some(RangeSet::of_ranks(ranks.iter().map(|rank| rank.rank))),
        steps: None,
    };
    let parts = Inputs::find(captures, None)?.into_parts()?;
    let merger = merge(&parts, &selection)?;
    let mut writer = TraceWriter::create(path, u64::MAX, &merger.provenance())?;
    let outcome = merger.write(&mut writer)?;
    Ok(writer
        .finish_with_report(outcome, &capture.report, &capture.ranks)?
        .path)
}
