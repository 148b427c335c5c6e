//! The verdict and the findings of a report, as text.

use super::replay;
use crate::analysis::{Finding, FindingKind, Report};
use crate::model::language::tr;
use crate::model::quantity::{percent, time};
use crate::model::text::{printable, shorten, wrap};

/// The width of the column that has each finding's cost.
const COST_WIDTH: usize = 14;
/// The column at which a finding's text, evidence and advice start.
const TEXT_COLUMN: usize = COST_WIDTH + 2;
const MAX_RANK_LIST_WIDTH: usize = 60;

/// The verdict, and then the first `max_findings` findings of a capture that has `rank_count` ranks.
///
/// With `in_full`, every finding has its evidence and its advice. One that compares ranks always has them.
pub fn lines(
    report: &Report,
    rank_count: usize,
    max_findings: usize,
    in_full: bool,
    width: usize,
) -> Vec<String> {
    let mut lines = vec![wrap(&printable(&report.verdict.text), 0, 0, width)];
    for finding in report.findings.iter().take(max_findings) {
        if in_full {
            lines.push(String::new());
        }
        lines.push(line(finding, rank_count, width));
        if in_full || finding.kind.compares_ranks() {
            lines.push(with_cost("", &evidence(finding), width));
            lines.push(with_cost(
                "",
                &tr!("Try: {advice}", advice = finding.advice),
                width,
            ));
        }
    }
    if let Some(doubt) = report.replay.as_ref().and_then(replay::doubt) {
        lines.push(wrap(&printable(&doubt), 0, 0, width));
    }
    lines
}

/// A finding with its cost, and without its evidence.
pub(super) fn line(finding: &Finding, rank_count: usize, width: usize) -> String {
    let text = match affected_ranks(finding, rank_count) {
        Some(ranks) => format!("{} ({ranks})", finding.text),
        None => finding.text.clone(),
    };
    with_cost(&cost(finding), &text, width)
}

fn with_cost(cost: &str, text: &str, width: usize) -> String {
    format!(
        "{cost:>COST_WIDTH$}  {}",
        wrap(&printable(text), TEXT_COLUMN, TEXT_COLUMN, width)
    )
}

/// Names the ranks of a finding, unless it is about all ranks or it names them itself.
pub(super) fn affected_ranks(finding: &Finding, rank_count: usize) -> Option<String> {
    let is_about_all = finding.ranks.len() == rank_count;
    if is_about_all || finding.kind.compares_ranks() {
        return None;
    }
    Some(shorten(&finding.rank_set().labelled("rank"), MAX_RANK_LIST_WIDTH))
}

/// The evidence of a finding. If the finding is about several ranks, this says which one it comes from.
pub(super) fn evidence(finding: &Finding) -> String {
    let is_about_one = finding.kind == FindingKind::SlowRank || !finding.kind.compares_ranks();
    match finding.rank {
        Some(rank) if finding.ranks.len() > 1 && is_about_one => {
            tr!("On rank {rank}: {evidence}", rank, evidence = finding.evidence)
        }
        _ => finding.evidence.clone(),
    }
}

fn cost(finding: &Finding) -> String {
    match finding.cost.zip(finding.share) {
        Some((cost, share)) => format!("{} {:>4}", time(cost), percent(share)),
        None => "-".into(),
    }
}
