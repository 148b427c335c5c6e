//! The use of device memory, which a capture with `--profile-memory` has.

use std::cmp::Reverse;

use crate::analysis::{KeptLine, RankSummary};
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, size};
use crate::model::text::{counted, printable};

const MAX_BLOCKS: usize = 5;
const MAX_KEPT_LINES: usize = 5;

/// The lines that keep device memory, on the rank on which they keep most.
pub(super) struct KeptListing {
    pub title: String,
    /// The largest is first.
    pub lines: Vec<KeptLine>,
}

/// Returns `None` if no rank has enough steps whose blocks were compared.
pub(super) fn kept_listing(ranks: &[RankSummary]) -> Option<KeptListing> {
    let compared = ranks
        .iter()
        .filter_map(|rank| Some((rank, rank.summary.memory.kept.lines()?)));
    let (rank, lines) =
        compared.min_by_key(|(_, lines)| Reverse(lines.first().map(|line| line.bytes_per_step)))?;
    let steps = counted(rank.summary.memory.kept.steps(), "step");
    let title = if lines.is_empty() {
        tr!(
            "No line's allocations stay from step to step, over {steps}",
            steps
        )
    } else if ranks.len() > 1 {
        tr!(
            "Allocations that stay from step to step on rank {rank}, over {steps}",
            rank = rank.rank.rank,
            steps
        )
    } else {
        tr!("Allocations that stay from step to step, over {steps}", steps)
    };
    Some(KeptListing { title, lines })
}

fn kept_lines(ranks: &[RankSummary]) -> Vec<String> {
    let Some(KeptListing { title, lines: kept }) = kept_listing(ranks) else {
        return vec![
            phrase("  What stays from step to step is not known: it takes 3 steps of an optimizer.").into(),
        ];
    };
    let mut lines = vec![format!("  {title}{}", if kept.is_empty() { '.' } else { ':' })];
    for line in kept.iter().take(MAX_KEPT_LINES) {
        lines.push(tr!(
            "  {size} a step  {name}",
            size = format_args!("{:>11}", size(line.bytes_per_step)),
            name = printable(&line.name())
        ));
    }
    if kept.len() > MAX_KEPT_LINES {
        lines.push(tr!("    and {number} more", number = kept.len() - MAX_KEPT_LINES));
    }
    lines
}

/// A paragraph about the rank that allocates most, or nothing if no rank's memory is known.
pub(super) fn lines(ranks: &[RankSummary]) -> Vec<String> {
    let Some(rank) = ranks.iter().max_by_key(|rank| rank.peak_allocated()) else {
        return Vec::new();
    };
    let Some(allocated) = rank.peak_allocated() else {
        return Vec::new();
    };
    let reserved = rank.peak_reserved();

    let mut headline = String::from(phrase("Device memory"));
    if ranks.len() > 1 {
        headline += &tr!(" of rank {rank}", rank = rank.rank.rank);
    }
    headline += &tr!(": up to {size} seen allocated", size = size(allocated));
    if let Some(reserved) = reserved {
        headline += &tr!(", of {size} reserved", size = size(reserved));
    }

    let memory = &rank.summary.memory;
    let mut lines = vec![headline + "."];
    if let Some(bytes) = memory.before {
        lines.push(tr!(
            "  {size} was allocated before recording began; by whom is not known.",
            size = size(bytes)
        ));
    }
    if let Some(bytes) = memory.job_peak {
        lines.push(tr!(
            "  The job's own peak, which misses no instant, is {size}.",
            size = size(bytes)
        ));
    }
    if let Some(share) = memory.fragmentation {
        lines.push(tr!(
            "  Fragmentation: {percent} of the reserved is free in split blocks.",
            percent = percent(share)
        ));
    }

    let blocks = || memory.largest.iter().take(MAX_BLOCKS);
    let sizes: Vec<String> = blocks()
        .map(|block| size(block.bytes) + if block.earlier { "*" } else { "" })
        .collect();
    if !sizes.is_empty() {
        lines.push(tr!("  Largest: {sizes}", sizes = sizes.join(", ")));
    }
    if blocks().any(|block| block.earlier) {
        lines.push(phrase("  * It was there before.").into());
    }
    // An imported capture has only the peaks.
    if memory.peak_allocated.is_some() {
        lines.extend(kept_lines(ranks));
    }
    lines.push(String::new());
    lines
}
