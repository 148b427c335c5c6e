//! The report for programs.

use serde_json::json;

use super::analysed::AnalysedCapture;
use super::shape::{matrix_json, mfu_json};
use crate::render::rank_json::{RankJson, rank_json, with_ranks};
use crate::render::{flops, listings};

/// The report as JSON, with `top` rows in each listing.
pub fn json(capture: &AnalysedCapture, top: usize) -> String {
    let AnalysedCapture {
        ranks,
        report,
        outcome,
    } = capture;
    let rank_entries = (0..ranks.len())
        .map(|index| rank_entry(capture, index, top))
        .collect();
    let mut result = json!({
        "complete": outcome.is_complete(),
        "notices": outcome.notices,
        "verdict": report.verdict,
        "findings": report.findings,
        "rl": report.rl,
        "serving": report.serving,
        "replay": report.replay,
        "pipeline": report.pipeline,
        "layout": report.shape.layout,
        "mfu": report.shape.mfu.as_ref().map(mfu_json),
        "communication_matrix": report.shape.matrix.as_ref().map(matrix_json),
        "communicators": report.communicators,
        "arithmetic": flops::json(ranks),
    });
    for listing in listings::ALL {
        result[listings::json_key(listing)] = json!(listing.top(ranks, top));
    }
    with_ranks(result, rank_entries)
}

fn rank_entry<'a>(capture: &'a AnalysedCapture, index: usize, top: usize) -> RankJson<'a> {
    let rank = &capture.ranks[index];
    let peak_allocated = rank.peak_allocated();
    let peak_reserved = rank.peak_reserved();
    let mut entry = rank_json(rank, top);
    let is_waiting_known = rank.rank.cluster_totals().is_none();
    entry.members["waiting"] = json!(is_waiting_known.then_some(&capture.report.waiting[index]));
    entry.members["peer_group"] = json!(capture.report.groups[index]);
    entry.members["stage"] = json!(capture.report.stages[index]);
    entry.members["peak_allocated_bytes"] = json!(peak_allocated);
    entry.members["peak_reserved_bytes"] = json!(peak_reserved);
    entry
}
