//! The map of ranks by steps. Each cell has a shade for every figure, and the style sheet shows the chosen one.

use std::collections::BTreeSet;

use maud::{Markup, html};

use crate::analysis::{Breakdown, RankSummary, Report};
use crate::model::Time;
use crate::model::quantity::time;
use crate::render::report::Subject;

/// More ranks than this continue in another band.
const BAND: usize = 128;
/// Steps are put together into rows until there are no more cells than this, or rows than that.
const MAX_CELLS: usize = 16_384;
const MAX_ROWS: usize = 40;
const FIGURES: [&str; 5] = [
    "late by",
    "idle",
    "computing",
    "exposed communication",
    "duration",
];

type Cell = [Option<Time>; FIGURES.len()];

/// The largest of each figure in these steps, so that one bad step stays visible.
fn cell(rank: &RankSummary, place: usize, report: &Report, steps: &[Option<u64>]) -> Cell {
    let total = rank.summary.mean().filter(|_| steps == [None]);
    let units = rank
        .summary
        .whole_steps()
        .filter(|it| steps.contains(&it.step))
        .chain(&total);
    let figures = |it: &Breakdown| {
        let late = report.lateness[place].get(&it.step).map(|late| (*late).max(0));
        [
            late,
            it.idle,
            it.computing,
            it.exposed_communication,
            Some(it.duration),
        ]
    };
    units.map(figures).fold(Cell::default(), |most, next| {
        std::array::from_fn(|it| most[it].max(next[it]))
    })
}

pub fn map(Subject { ranks, report, .. }: &Subject) -> Markup {
    let steps: BTreeSet<_> = ranks
        .iter()
        .flat_map(|it| it.summary.whole_steps())
        .map(|it| it.step)
        .collect();
    let steps = if steps.is_empty() {
        vec![None]
    } else {
        Vec::from_iter(steps)
    };
    let most_rows = (MAX_CELLS / ranks.len().max(1)).clamp(1, MAX_ROWS);
    let rows: Vec<&[Option<u64>]> = steps.chunks(steps.len().div_ceil(most_rows)).collect();
    let cells: Vec<Vec<Cell>> = rows
        .iter()
        .map(|steps| {
            ranks
                .iter()
                .enumerate()
                .map(|(place, it)| cell(it, place, report, steps))
                .collect()
        })
        .collect();
    let all = |figure: usize| cells.iter().flatten().filter_map(move |cell| cell[figure]);
    // A scale is never so narrow that noise looks like a fault.
    let narrowest = (all(FIGURES.len() - 1).max().unwrap_or(0) / 10).max(1);
    let scales: [(Time, Time); FIGURES.len()] = std::array::from_fn(|figure| {
        let least = all(figure).min().filter(|_| figure > 0).unwrap_or(0);
        (least, all(figure).max().unwrap_or(0).max(least + narrowest))
    });
    let chosen = (0..FIGURES.len())
        .find(|figure| all(*figure).next().is_some())
        .unwrap_or(0);
    let label = |steps: &[Option<u64>]| match steps {
        [Some(first), .., Some(last)] => format!("steps {first}–{last}"),
        [Some(only)] => format!("step {only}"),
        _ => "all".into(),
    };
    let shades = |cell: &Cell| -> String {
        let shade = |(figure, (time, (least, most))): (usize, (&Option<Time>, (Time, Time)))| {
            Some(format!(
                "--{figure}:{}%;",
                100 * i128::from((*time)? - least) / i128::from(most - least)
            ))
        };
        cell.iter().zip(scales).enumerate().filter_map(shade).collect()
    };
    let tip = |rank: &RankSummary, steps, cell: &Cell| {
        let figures = FIGURES
            .iter()
            .zip(cell)
            .map(|(name, it)| format!("\n{name} {}", it.map_or("unknown".into(), time)));
        format!(
            "rank {}, {}{}",
            rank.rank.rank,
            label(steps),
            figures.collect::<String>()
        )
    };
    let (columns, slow) = (ranks.len().clamp(1, BAND), report.slow_ranks());
    let tick = columns.div_ceil(16).next_power_of_two();
    html! {
        section #heat {
            h2 { "Ranks by steps" }
            p .aside {
                "A rank is late by as much as its own part of a step is longer than that of the typical rank with the same work. Hatched cells are unknown."
                @if rows.len() < steps.len() { " A row of several steps shows the worst." }
            }
            @for (figure, name) in FIGURES.iter().enumerate() {
                input type="radio" name="figure" id={ "f" (figure) } checked[figure == chosen];
                label for={ "f" (figure) } { (name) }
            }
            @for (figure, (least, most)) in scales.iter().enumerate() {
                span class={ "scale s" (figure) } { (time(*least)) i {} (time(*most)) }
            }
            @for first in (0..ranks.len()).step_by(BAND) {
                @let band = first..ranks.len().min(first + BAND);
                div .band .wide[columns <= 32] style={ "--columns:" (columns) } {
                    span .label { "rank" }
                    @for place in band.clone() {
                        @let rank = ranks[place].rank.rank;
                        span .tick .named[slow.contains(rank.into())] { @if place % tick == 0 { (rank) } }
                    }
                    @for (steps, cells) in rows.iter().zip(&cells) {
                        span .label { (label(steps)) }
                        @for place in band.clone() { b style=(shades(&cells[place])) title=(tip(&ranks[place], steps, &cells[place])) {} }
                    }
                }
            }
        }
    }
}
