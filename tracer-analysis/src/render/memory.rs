//! The use of device memory, which a capture with `--profile-memory` has.

use crate::analysis::RankSummary;
use crate::model::quantity::{percent, size};

const MAX_BLOCKS: usize = 5;

/// A paragraph about the rank that allocates most, or nothing if no rank's memory is known.
pub(super) fn lines(ranks: &[RankSummary]) -> Vec<String> {
    let Some(rank) = ranks.iter().max_by_key(|rank| rank.peak_allocated()) else {
        return Vec::new();
    };
    let Some(allocated) = rank.peak_allocated() else {
        return Vec::new();
    };
    let reserved = rank.peak_reserved();

    let mut headline = String::from("Device memory");
    if ranks.len() > 1 {
        headline += &format!(" of rank {}", rank.rank.rank);
    }
    headline += &format!(": up to {} seen allocated", size(allocated));
    if let Some(reserved) = reserved {
        headline += &format!(", of {} reserved", size(reserved));
    }

    let memory = &rank.summary.memory;
    let mut lines = vec![headline + "."];
    if let Some(bytes) = memory.before {
        lines.push(format!(
            "  {} was allocated before recording began; by whom is not known.",
            size(bytes)
        ));
    }
    if let Some(bytes) = memory.job_peak {
        lines.push(format!(
            "  The job's own peak, which misses no instant, is {}.",
            size(bytes)
        ));
    }
    if let Some(share) = memory.fragmentation {
        lines.push(format!(
            "  Fragmentation: {} of the reserved is free in split blocks.",
            percent(share)
        ));
    }

    let blocks = || memory.largest.iter().take(MAX_BLOCKS);
    let sizes: Vec<String> = blocks()
        .map(|block| size(block.bytes) + if block.earlier { "*" } else { "" })
        .collect();
    if !sizes.is_empty() {
        lines.push(format!("  Largest: {}", sizes.join(", ")));
    }
    if blocks().any(|block| block.earlier) {
        lines.push("  * It was there before.".into());
    }
    lines.push(String::new());
    lines
}
