//! One rank in the JSON of a summary or a report.

use serde_json::{Value, json};

use crate::analysis::{Listing, RankSummary};

/// The rank's identity, counts and steps, with `top` rows in each listing.
pub(super) fn rank_json(rank_summary: &RankSummary, top: usize) -> Value {
    let RankSummary { rank, summary } = rank_summary;
    let only_this_rank = std::slice::from_ref(rank_summary);
    json!({
        "rank": rank.rank,
        "host": rank.host,
        "pid": rank.pid,
        "device": rank.device,
        "versions": rank.versions,
        "has_own_steps": rank.has_own_steps,
        "kernels": summary.kernels,
        "collectives": summary.collectives,
        "slices": summary.slices,
        "steps": summary.steps,
        "counters": summary.counters,
        "memory": summary.memory.peak_allocated.map(|_| &summary.memory),
        "idle_lines": Listing::IdleLines.top(only_this_rank, top),
        "top_kernels": Listing::Kernels.top(only_this_rank, top),
    })
}
