//! A report, as text, JSON and HTML.

pub mod html;
pub mod text;

use serde_json::json;

use super::summary::{self, rank_json};
use crate::analysis::{Listing, RankSummary, Report, Waiting};
use crate::model::CaptureOutcome;

/// What each form of the report is made from.
pub struct Subject<'a> {
    pub ranks: &'a [RankSummary],
    pub report: &'a Report,
    pub outcome: &'a CaptureOutcome,
}

const LISTINGS: [(Listing, &str, &str); 7] = [
    (Listing::IdleLines, "idle_lines", summary::IDLE_LINES),
    (Listing::Kernels, "top_kernels", "top kernels"),
    (
        Listing::OperatorsOnDevice,
        "top_operators",
        "top operators, on the device",
    ),
    (
        Listing::OperatorsOnHost,
        "top_host_operators",
        "top operators and ranges, on the host",
    ),
    (Listing::ModulesOnDevice, "top_modules", summary::MODULES),
    (
        Listing::ModulesOnHost,
        "top_host_modules",
        "top modules, on the host",
    ),
    (Listing::Calls, "top_api_calls", "top API calls"),
];

pub fn json(
    Subject {
        ranks,
        report,
        outcome: ending,
    }: &Subject,
    top: usize,
) -> String {
    let rank = |((it, waiting), group): ((&RankSummary, &Waiting), &usize)| {
        let mut json = rank_json(it, top);
        (json["waiting"], json["peer_group"]) = (json!(waiting), json!(group));
        (json["peak_allocated_bytes"], json["peak_reserved_bytes"]) = it.peaks().map(|it| json!(it)).into();
        json
    };
    let mut result = json!({
        "complete": ending.is_complete(),
        "notices": ending.notices,
        "verdict": report.verdict,
        "findings": report.findings,
        "ranks": ranks.iter().zip(&report.waiting).zip(&report.groups).map(rank).collect::<Vec<_>>(),
        "communicators": report.communicators,
        "arithmetic": summary::inside::arithmetic_json(ranks),
    });
    LISTINGS
        .into_iter()
        .for_each(|(listing, key, _)| result[key] = json!(listing.top(ranks, top)));
    format!("{result:#}\n")
}
