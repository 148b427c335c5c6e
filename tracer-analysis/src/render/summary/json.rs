//! The summary of a trace, for programs.

use serde_json::json;

use crate::analysis::Report;
use crate::merge::WrittenTrace;
use crate::render::rank_json::{rank_json, with_ranks};

const LISTING_ROWS: usize = 20;

/// The summary of a trace, as JSON.
pub fn json(trace: &WrittenTrace, report: &Report) -> String {
    let outcome = &trace.outcome;
    let exports: Vec<_> = trace.exports.iter().map(|path| path.to_string_lossy()).collect();
    let ranks = trace
        .ranks
        .iter()
        .map(|rank| rank_json(rank, LISTING_ROWS))
        .collect();
    let result = json!({
        "file": (!trace.is_removed).then(|| trace.path.to_string_lossy()),
        "bytes": trace.bytes,
        "exports": exports,
        "complete": outcome.is_complete(),
        "verdict": report.verdict,
        "findings": report.findings,
        "rl": report.rl,
        "serving": report.serving,
        "collectives": outcome.collectives,
        "clocks": outcome.clocks,
        "lost": outcome.lost,
        "notices": outcome.notices,
        "overhead": outcome.overhead,
    });
    with_ranks(result, ranks)
}
