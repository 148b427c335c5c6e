//! The ranks in the JSON of a summary or a report.
//!
//! A long capture has thousands of steps. They are written straight to the text, as a `Value` takes five times the memory.

use serde::Serialize;
use serde_json::{Value, json};

use crate::analysis::{Breakdown, Listing, RankSummary};

/// One rank, as an object.
#[derive(Serialize)]
pub(super) struct RankJson<'a> {
    /// An object with all members but the steps.
    #[serde(flatten)]
    pub members: Value,
    steps: &'a [Breakdown],
}

#[derive(Serialize)]
struct ResultJson<'a> {
    #[serde(flatten)]
    members: Value,
    ranks: Vec<RankJson<'a>>,
}

/// The text of an object that has these members, and `ranks`.
pub(super) fn with_ranks(members: Value, ranks: Vec<RankJson>) -> String {
    let text = serde_json::to_string_pretty(&ResultJson { members, ranks });
    text.expect("the members are an object, and every key is a string") + "\n"
}

/// The rank's identity, counts and steps, with `top` rows in each listing.
pub(super) fn rank_json(rank_summary: &RankSummary, top: usize) -> RankJson<'_> {
    let RankSummary { rank, summary } = rank_summary;
    let only_this_rank = std::slice::from_ref(rank_summary);
    let members = json!({
        "rank": rank.rank,
        "host": rank.host,
        "pid": rank.pid,
        "device": rank.device,
        "versions": rank.versions,
        "has_own_steps": rank.has_own_steps,
        "kernels": summary.kernels,
        "collectives": summary.collectives,
        "slices": summary.slices,
        "counters": summary.counters,
        "memory": summary.memory.peak_allocated.map(|_| &summary.memory),
        "idle_lines": Listing::IdleLines.top(only_this_rank, top),
        "top_kernels": Listing::Kernels.top(only_this_rank, top),
    });
    RankJson {
        members,
        steps: &summary.steps,
    }
}
