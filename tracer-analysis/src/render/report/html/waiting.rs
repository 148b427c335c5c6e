//! The matrix of which rank waits for which.

use std::cmp::Reverse;

use maud::{Markup, html};

use crate::analysis::{RankSummary, Waiting};
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::render::report::analysed::AnalysedCapture;

const MAX_ROWS: usize = 12;
/// With more ranks than this, neighbours share a column.
const MAX_COLUMNS: usize = 64;
const MAX_COLUMN_LABELS: usize = 16;

/// One column of the matrix: a waiting rank, or several neighbours.
struct WaitingRanks<'a> {
    ranks: &'a [RankSummary],
    waiting: &'a [Waiting],
}

impl WaitingRanks<'_> {
    /// The longest that one of these ranks waited for the rank with this index.
    fn waited_for(&self, late_index: usize) -> Time {
        self.waiting
            .iter()
            .filter_map(|waiting| waiting.waited_by_rank.get(&late_index).copied())
            .max()
            .unwrap_or(0)
    }

    fn name(&self) -> String {
        match self.ranks {
            [first, .., last] => tr!(
                "one of ranks {rank}–{other_rank}",
                rank = first.rank.rank,
                other_rank = last.rank.rank
            ),
            _ => format!("rank {}", self.ranks[0].rank.rank),
        }
    }
}

/// The section "Who waits for whom".
pub(super) fn section(capture: &AnalysedCapture) -> Markup {
    let late_indices = most_awaited_ranks(capture);
    html! {
        section #waiting {
            h2 { (phrase("Who waits for whom")) }
            @if late_indices.is_empty() {
                p .aside { (phrase("No two ranks of this capture share a collective in which one waits.")) }
            } @else {
                (matrix(capture, &late_indices))
            }
        }
    }
}

/// The indices of the ranks that others wait for, with the longest total wait first.
fn most_awaited_ranks(capture: &AnalysedCapture) -> Vec<usize> {
    let mut totals: Vec<Time> = vec![0; capture.ranks.len()];
    for waiting in &capture.report.waiting {
        for (late_index, waited) in &waiting.waited_by_rank {
            totals[*late_index] += waited;
        }
    }
    let mut indices: Vec<usize> = (0..totals.len()).filter(|index| totals[*index] > 0).collect();
    indices.sort_by_key(|index| Reverse(totals[*index]));
    indices.truncate(MAX_ROWS);
    indices
}

fn matrix(capture: &AnalysedCapture, late_indices: &[usize]) -> Markup {
    let AnalysedCapture { ranks, report, .. } = capture;
    let ranks_per_column = ranks.len().div_ceil(MAX_COLUMNS).max(1);
    let columns: Vec<WaitingRanks> = ranks
        .chunks(ranks_per_column)
        .zip(report.waiting.chunks(ranks_per_column))
        .map(|(ranks, waiting)| WaitingRanks { ranks, waiting })
        .collect();
    let darkest = darkest_wait(ranks, &columns, late_indices);
    let label_interval = columns.len().div_ceil(MAX_COLUMN_LABELS).next_power_of_two();
    let slow_ranks = report.slow_ranks();
    html! {
        p .aside {
            (phrase("A row is a rank that came last into collectives, "))
            (phrase("and a cell is how long the column's rank waited for it in a step. "))
            (phrase("A rank can be last because it waited elsewhere itself."))
            span .scale { "0" i {} (time(darkest)) }
        }
        div .band .wide style={ "--columns:" (columns.len()) } {
            span .label { (phrase("waiting rank")) }
            @for (index, column) in columns.iter().enumerate() {
                span .tick {
                    @if index % label_interval == 0 { (column.ranks[0].rank.rank) }
                }
            }
            span {}
            @for &late_index in late_indices {
                @let rank = ranks[late_index].rank.rank;
                @let waiting = &report.waiting[late_index];
                span .label .named[slow_ranks.contains(rank.into())] { (phrase("for rank ")) (rank) }
                @for column in &columns {
                    @let waited = column.waited_for(late_index);
                    @let shade = 100 * i128::from(waited) / i128::from(darkest);
                    b style={ "--shade:" (shade) "%" } title={ (column.name()) (phrase(" waits ")) (time(waited)) } {}
                }
                span .sum {
                    (phrase("last into ")) (waiting.last_into) " of " (waiting.shared)
                    (phrase(", and waits ")) (time(waiting.waited))
                }
            }
        }
    }
}

/// The wait that has the darkest shade. It is at least a tenth of a step, so that noise stays pale.
fn darkest_wait(ranks: &[RankSummary], columns: &[WaitingRanks], late_indices: &[usize]) -> Time {
    let mean_steps = ranks.iter().filter_map(|rank| rank.summary.mean());
    let longest_step = mean_steps.map(|step| step.duration).max().unwrap_or(0);
    late_indices
        .iter()
        .flat_map(|late_index| columns.iter().map(|column| column.waited_for(*late_index)))
        .fold((longest_step / 10).max(1), Time::max)
}
