//! Findings as text.

use crate::analysis::{Finding, Report};
use crate::model::quantity::{percent, time};
use crate::model::text::{self, printable, shorten};

/// Whose it is, unless it is everyone's or its text says so.
pub fn whose(finding: &Finding, ranks: usize) -> Option<String> {
    let is_said = finding.ranks.len() == ranks || (finding.cause.is_some() && finding.ranks.len() == 1);
    (!is_said).then(|| shorten(&finding.numbers().labelled("rank"), 60))
}

/// The verdict and the first findings. A slow rank always has its evidence and its advice.
pub fn lines(report: &Report, ranks: usize, most: usize, in_full: bool, width: usize) -> Vec<String> {
    let wrap = |text: &str, indent: usize| {
        format!(
            "{:indent$}{}",
            "",
            text::wrap(&printable(text), indent, indent, width)
        )
    };
    let mut lines = vec![wrap(&report.verdict.text, 0)];
    for finding in report.findings.iter().take(most) {
        let cost = finding
            .cost
            .zip(finding.share)
            .map_or("-".into(), |(cost, share)| {
                format!("{} {:>4}", time(cost), percent(share))
            });
        let whose = whose(finding, ranks)
            .map(|whose| format!(" ({whose})"))
            .unwrap_or_default();
        let is_full = in_full || finding.cause.is_some();
        lines.extend(in_full.then(String::new));
        lines.push(format!(
            "{cost:>14}  {}",
            wrap(&format!("{}{whose}", finding.text), 16).trim_start()
        ));
        if is_full {
            let worst = finding
                .rank
                .filter(|_| finding.ranks.len() > 1)
                .map(|rank| format!("On rank {rank}: "))
                .unwrap_or_default();
            lines.extend(
                [
                    format!("{worst}{}", finding.evidence),
                    format!("Try: {}", finding.advice),
                ]
                .map(|it| wrap(&it, 16)),
            );
        }
    }
    lines
}
