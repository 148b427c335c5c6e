//! Who waits for whom.

use maud::{Markup, html};

use crate::model::Time;
use crate::model::quantity::time;
use crate::render::report::Subject;

const MAX_ROWS: usize = 12;
/// Of more ranks, neighbours share a column.
const MAX_COLUMNS: usize = 64;

pub fn matrix(Subject { ranks, report, .. }: &Subject) -> Markup {
    let mut causes = vec![0; ranks.len()];
    report
        .waiting
        .iter()
        .flat_map(|it| &it.waited_by_rank)
        .for_each(|(last, time)| causes[*last] += time);
    let mut rows: Vec<usize> = (0..ranks.len()).filter(|place| causes[*place] > 0).collect();
    rows.sort_by_key(|place| -causes[*place]);
    rows.truncate(MAX_ROWS);
    let width = ranks.len().div_ceil(MAX_COLUMNS).max(1);
    let columns: Vec<_> = report.waiting.chunks(width).zip(ranks.chunks(width)).collect();
    let waited = |last: usize, column: usize| {
        columns[column]
            .0
            .iter()
            .filter_map(|it| it.waited_by_rank.get(&last).copied())
            .max()
            .unwrap_or(0)
    };
    let step = ranks
        .iter()
        .filter_map(|it| it.summary.mean())
        .map(|it| it.duration)
        .max()
        .unwrap_or(0);
    let most: Time = rows
        .iter()
        .flat_map(|last| (0..columns.len()).map(|column| waited(*last, column)))
        .fold((step / 10).max(1), Time::max);
    let name = |column: usize| match columns[column].1 {
        [first, .., last] => format!("one of ranks {}–{}", first.rank.rank, last.rank.rank),
        only => format!("rank {}", only[0].rank.rank),
    };
    let (slow, tick) = (
        report.slow_ranks(),
        columns.len().div_ceil(16).next_power_of_two(),
    );
    html! {
        section #waiting {
            h2 { "Who waits for whom" }
            @if rows.is_empty() {
                p .aside { "No two ranks of this capture share a collective in which one waits." }
            } @else {
                p .aside {
                    "A row is a rank that came last into collectives, and a cell is how long the column's rank waited for it in a step. "
                    "A rank can be last because it waited elsewhere itself."
                    span .scale { "0" i {} (time(most)) }
                }
                div .band .wide style={ "--columns:" (columns.len()) } {
                    span .label { "waiting rank" }
                    @for (column, (_, ranks)) in columns.iter().enumerate() { span .tick { @if column % tick == 0 { (ranks[0].rank.rank) } } }
                    span {}
                    @for last in &rows {
                        @let (rank, own) = (ranks[*last].rank.rank, &report.waiting[*last]);
                        span .label .named[slow.contains(rank.into())] { "for rank " (rank) }
                        @for column in 0..columns.len() {
                            @let waited = waited(*last, column);
                            b style={ "--shade:" (100 * i128::from(waited) / i128::from(most)) "%" } title={ (name(column)) " waits " (time(waited)) } {}
                        }
                        span .sum { "last into " (own.last_into) " of " (own.shared) ", and waits " (time(own.waited)) }
                    }
                }
            }
        }
    }
}
