//! The diagnosis for programs.

use std::path::Path;

use serde_json::{Value, json};

use super::examined::ExaminedJob;
use crate::analysis::diagnosis::State;

/// The answer, with the verdict of the analysis that gave it.
pub fn json(job: &ExaminedJob, next: &str, directory: &Path) -> Value {
    let report = job.capture.as_ref().map(|capture| &capture.report);
    let mut findings = Vec::from_iter(own_finding(job));
    findings.extend(
        report
            .iter()
            .flat_map(|report| &report.findings)
            .map(|finding| json!(finding)),
    );

    let mut result = json!(job.diagnosis);
    result["findings"] = findings.into();
    result["next"] = next.into();
    result["directory"] = directory.to_string_lossy().into();
    result["trace"] = json!(job.trace.as_deref().map(Path::to_string_lossy));
    result["rank_count"] = job.ranks.len().into();
    result["verdict"] = json!(report.map(|report| &report.verdict));
    result["hang"] = json!(job.hang.as_ref().map(|(_, hang)| hang));
    result["postmortem"] = json!(job.run.as_ref().map(|run| &run.postmortem));
    result["complete"] = job.outcome.is_complete().into();
    result["notices"] = json!(job.outcome.notices);
    result
}

/// A problem that no report has found, in the form of a report's findings.
fn own_finding(job: &ExaminedJob) -> Option<Value> {
    let diagnosis = &job.diagnosis;
    let mut of_report = job.capture.iter().flat_map(|capture| &capture.report.findings);
    let is_listed = diagnosis.state == State::Slow
        || of_report.any(|finding| Some(finding.kind.to_string()) == diagnosis.cause);
    (diagnosis.state.is_problem() && !is_listed).then(|| {
        json!({
            "kind": diagnosis.cause,
            "rank": diagnosis.culprits.first(),
            "ranks": diagnosis.culprits,
            "cause": null,
            "cost_us": null,
            "share": null,
            "text": diagnosis.text,
            "evidence": diagnosis.location.as_deref().unwrap_or_default(),
            "advice": diagnosis.advice.as_deref().unwrap_or_default(),
        })
    })
}
