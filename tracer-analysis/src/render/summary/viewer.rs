//! Advice on how to open a trace, and how to select a part of one that is too big for a browser.

use std::collections::BTreeSet;

use crate::analysis::RankSummary;
use crate::merge::WrittenTrace;
use crate::model::text::quoted;
use crate::model::{RangeSet, Time};
use crate::render::values::rank_set;

/// An estimate of what the Perfetto UI can show. It holds a whole trace in the memory of one browser tab.
pub const MAX_BROWSER_SLICES: u64 = 2_000_000;

/// Says where to open the trace, or gives the command that makes a smaller one.
pub(super) fn how_to_open(trace: &WrittenTrace) -> Vec<String> {
    if count_slices(&trace.ranks) <= MAX_BROWSER_SLICES {
        return vec![format!(
            "Open it at https://ui.perfetto.dev, or with: npu-trace open {}",
            quoted(&trace.path.to_string_lossy())
        )];
    }
    let ranks = representative_ranks(&trace.ranks);
    let has_all_ranks = ranks.len() == trace.ranks.len();
    let steps = steps_that_fit(&ranks);
    if has_all_ranks && steps.is_none() {
        return vec![
            "It may be too big for a browser. Open it with Perfetto's trace_processor --httpd.".into(),
        ];
    }

    let mut command = format!("  npu-trace convert {}", quoted(&trace.path.to_string_lossy()));
    if !has_all_ranks {
        command += &format!(" --ranks {}", rank_set(ranks.iter().map(|rank| &rank.rank.rank)));
    }
    if let Some(steps) = steps {
        command += &format!(" --steps {steps}");
    }
    let selection = if has_all_ranks {
        "its first steps"
    } else {
        "the ranks that wait least, typically and most"
    };
    vec![
        format!("It is too big for a browser. To open {selection}:"),
        command + " -o part.pftrace",
    ]
}

fn count_slices<'a>(ranks: impl IntoIterator<Item = &'a RankSummary>) -> u64 {
    ranks.into_iter().map(|rank| rank.summary.slices).sum()
}

/// The ranks that wait least, typically and most. The one that waits least is the one that the others wait for.
fn representative_ranks(ranks: &[RankSummary]) -> Vec<&RankSummary> {
    let mut by_waiting: Vec<&RankSummary> = ranks.iter().collect();
    by_waiting.sort_by_key(|rank| {
        let waiting = rank.summary.mean().and_then(|step| step.exposed_or_fused());
        waiting.unwrap_or(Time::MAX)
    });
    let indices = BTreeSet::from([0, ranks.len() / 2, ranks.len() - 1]);
    indices.into_iter().map(|index| by_waiting[index]).collect()
}

/// The first steps of these ranks that fit into a browser, and at least one. It is `None` if that is all of them.
fn steps_that_fit(ranks: &[&RankSummary]) -> Option<RangeSet> {
    let steps = &ranks[0].summary.steps;
    let numbers: Vec<u64> = steps.iter().filter_map(|step| step.step).collect();
    let slices = count_slices(ranks.iter().copied()).max(1);
    let count = (numbers.len() as u64 * MAX_BROWSER_SLICES / slices).max(1) as usize;
    (count < numbers.len()).then(|| numbers[..count].iter().copied().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Breakdown, Summary};
    use crate::model::Rank;

    /// Rank 17 waits least. The others wait the longer, the higher their number is.
    fn rank_with_four_steps(rank: u32, slices: u64) -> RankSummary {
        let step = |number| Breakdown {
            step: Some(number),
            exposed_communication: Some(if rank == 17 { 1 } else { 100 + i64::from(rank) }),
            fused: Some(0),
            ..Breakdown::default()
        };
        let mut summary = Summary::default();
        summary.steps = (10..14).map(step).collect();
        summary.slices = slices;
        let rank = Rank {
            rank,
            ..Rank::default()
        };
        RankSummary { rank, summary }
    }

    fn last_line(rank_count: u32, slices_per_rank: u64) -> String {
        let ranks = (0..rank_count).map(|rank| rank_with_four_steps(rank, slices_per_rank));
        let trace = WrittenTrace {
            path: "my job's.pftrace".into(),
            ranks: ranks.collect(),
            ..WrittenTrace::default()
        };
        how_to_open(&trace).pop().unwrap()
    }

    #[test]
    fn a_trace_that_is_too_big_comes_with_the_command_that_selects_a_part() {
        assert!(last_line(64, 1000).starts_with("Open it"));
        assert_eq!(
            last_line(64, 100_000),
            r"  npu-trace convert 'my job'\''s.pftrace' --ranks 17,32,63 -o part.pftrace"
        );
        assert!(last_line(1, 4_000_000).ends_with("' --steps 10-11 -o part.pftrace"));
    }
}
