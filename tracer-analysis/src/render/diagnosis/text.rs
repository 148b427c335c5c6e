//! The diagnosis for a terminal. It fits on one screen, and ends with the answer.

use std::path::Path;

use super::examined::ExaminedJob;
use crate::analysis::diagnosis::State;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::text::{padded, printable, shorten, wrap};
use crate::render::values::rank_set;
use crate::render::{findings, postmortem};

const LABEL_WIDTH: usize = 8;
const MAX_OTHER_FINDINGS: usize = 3;
const MAX_LOG_LINES: usize = 2;
/// Text that is not for a terminal is still laid out for one.
const MAX_WIDTH: usize = 160;

/// The explanation, and then a line for each part of the answer.
pub fn text(job: &ExaminedJob, next: &str, directory: &Path, width: usize) -> String {
    let width = width.min(MAX_WIDTH);
    let diagnosis = &job.diagnosis;
    let mut explanation = vec![wrap(&printable(&diagnosis.text), 0, 0, width)];
    explanation.extend(evidence(job, width));
    let advice = diagnosis.advice.iter();
    explanation.extend(advice.map(|advice| wrap(&printable(&tr!("Try: {advice}", advice)), 0, 0, width)));

    let mut rows = answer(job, width - LABEL_WIDTH.min(width));
    rows.push((phrase("folder"), directory.display().to_string()));
    rows.push((phrase("next"), next.into()));
    let rows = rows
        .iter()
        .map(|(label, value)| padded(label, LABEL_WIDTH) + &printable(value));
    let paragraphs = [explanation, other_findings(job, width), rows.collect()];
    let paragraphs = paragraphs.iter().filter(|lines| !lines.is_empty());
    paragraphs
        .map(|lines| lines.join("\n") + "\n")
        .collect::<Vec<_>>()
        .join("\n")
}

/// The parts of the answer that are known, each with its label.
pub(super) fn answer(job: &ExaminedJob, width: usize) -> Vec<(&'static str, String)> {
    let diagnosis = &job.diagnosis;
    let cost = diagnosis.cost.zip(diagnosis.share);
    let parts = [
        (
            phrase("state"),
            Some(phrase(&diagnosis.state.to_string()).to_uppercase()),
        ),
        (phrase("culprit"), culprits(job, width)),
        (phrase("suspect"), ranks(job, &diagnosis.suspects, width)),
        (
            phrase("cause"),
            diagnosis.cause.as_ref().map(|cause| cause.replace('_', " ")),
        ),
        (phrase("where"), diagnosis.location.clone()),
        (
            phrase("cost"),
            cost.map(|(cost, share)| {
                tr!(
                    "{time} in each step, which is {percent}",
                    time = time(cost),
                    percent = percent(share)
                )
            }),
        ),
    ];
    parts
        .into_iter()
        .filter_map(|(label, value)| Some((label, value?)))
        .collect()
}

/// Logs may identify a process without giving its rank.
fn culprits(job: &ExaminedJob, width: usize) -> Option<String> {
    match job.run.as_ref().map(|run| &run.postmortem.culprits[..]) {
        Some([only]) => Some(only.to_string()),
        _ => ranks(job, &job.diagnosis.culprits, width),
    }
}

fn ranks(job: &ExaminedJob, numbers: &[u32], width: usize) -> Option<String> {
    let set = rank_set(numbers);
    let mut named = job.ranks.iter().filter(|rank| set.contains(rank.rank.into()));
    let text = match named.next() {
        Some(only) if numbers.len() == 1 => only.title(),
        Some(first) if !first.host.is_empty() && named.all(|rank| rank.host == first.host) => {
            format!("{} · {}", set.labelled("rank"), first.host)
        }
        _ => set.labelled("rank"),
    };
    (!numbers.is_empty()).then(|| shorten(&text, width))
}

/// The decisive lines of the logs, or the line of code at which the culprit stands.
fn evidence(job: &ExaminedJob, width: usize) -> Vec<String> {
    let of_logs = job
        .run
        .iter()
        .flat_map(|run| &run.postmortem.evidence)
        .take(MAX_LOG_LINES);
    let mut lines: Vec<String> = of_logs
        .flat_map(|line| postmortem::evidence(line, width))
        .collect();
    let mut seen = job.hang.iter().flat_map(|(snapshot, _)| &snapshot.ranks);
    let culprit = seen.find(|rank| job.diagnosis.culprits.first() == Some(&rank.rank.rank));
    let source = culprit.and_then(|rank| rank.main_thread().source.as_ref());
    lines.extend(source.map(|source| shorten(&printable(&format!("    {source}")), width)));
    lines
}

fn other_findings(job: &ExaminedJob, width: usize) -> Vec<String> {
    let Some(capture) = &job.capture else {
        return Vec::new();
    };
    let explanation = job.diagnosis.text.to_lowercase();
    let all = capture.report.findings.iter();
    let others = all.filter(|finding| !explanation.starts_with(&finding.text.to_lowercase()));
    let mut lines: Vec<String> = others
        .take(MAX_OTHER_FINDINGS)
        .map(|finding| findings::line(finding, capture.ranks.len(), width))
        .collect();
    if !lines.is_empty() {
        let title = match job.diagnosis.state {
            State::Healthy => phrase("What could make it faster:"),
            _ => phrase("Also found:"),
        };
        lines.insert(0, title.into());
    }
    lines
}
