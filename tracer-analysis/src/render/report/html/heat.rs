//! The heat map of ranks by steps. A cell has a shade for every metric, and the style sheet shows the chosen one.

use std::collections::BTreeSet;
use std::ops::Range;

use maud::{Markup, html};

use crate::analysis::{Breakdown, RankSummary};
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::render::report::analysed::AnalysedCapture;
use crate::render::values::or_unknown;

/// More ranks than this continue in another band, below the first.
const RANKS_PER_BAND: usize = 128;
/// A band of up to this many ranks has wide cells.
const MAX_WIDE_COLUMNS: usize = 32;
const MAX_COLUMN_LABELS: usize = 16;
/// Steps share rows until the map has no more cells than this.
const MAX_CELLS: usize = 16_384;
/// Steps share rows until the map has no more rows than this.
const MAX_ROWS: usize = 40;

const METRICS: [&str; 5] = [
    "late by",
    "idle",
    "computing",
    "exposed communication",
    "duration",
];
/// The index of "late by" in [`METRICS`].
const LATENESS: usize = 0;
/// The index of "duration" in [`METRICS`].
const DURATION: usize = 4;

/// The value of each of [`METRICS`], for one rank in one row.
type HeatCell = [Option<Time>; METRICS.len()];

/// One or more steps, with a cell for each rank.
struct HeatRow {
    label: String,
    cells: Vec<HeatCell>,
}

/// The values of a metric that have the palest and the darkest shade.
struct Scale {
    min: Time,
    max: Time,
}

/// The section "Ranks by steps".
pub(super) fn section(capture: &AnalysedCapture) -> Markup {
    let rank_count = capture.ranks.len();
    let steps = step_numbers(&capture.ranks);
    let max_rows = (MAX_CELLS / rank_count.max(1)).clamp(1, MAX_ROWS);
    let rows: Vec<HeatRow> = steps
        .chunks(steps.len().div_ceil(max_rows))
        .map(|steps| HeatRow {
            label: row_label(steps),
            cells: (0..rank_count)
                .map(|index| worst_values(capture, index, steps))
                .collect(),
        })
        .collect();
    let scales = scales(&rows);
    let first_known_metric = (0..METRICS.len())
        .find(|metric| values_of(&rows, *metric).next().is_some())
        .unwrap_or(LATENESS);
    html! {
        section #heat {
            h2 { (phrase("Ranks by steps")) }
            p .aside {
                (phrase("A rank is late by as much as its own part of a step is longer than that of the typical rank "))
                (phrase("with the same work. Hatched cells are unknown."))
                @if rows.len() < steps.len() { (phrase(" A row of several steps shows the worst.")) }
            }
            @for (metric, name) in METRICS.iter().enumerate() {
                input type="radio" name="figure" id={ "f" (metric) } checked[metric == first_known_metric];
                label for={ "f" (metric) } { (phrase(name)) }
            }
            @for (metric, scale) in scales.iter().enumerate() {
                span class={ "scale s" (metric) } { (time(scale.min)) i {} (time(scale.max)) }
            }
            @for first in (0..rank_count).step_by(RANKS_PER_BAND) {
                (band(capture, first..rank_count.min(first + RANKS_PER_BAND), &rows, &scales))
            }
        }
    }
}

/// The numbers of all whole steps. If there is none, a single `None` stands for the whole capture.
fn step_numbers(ranks: &[RankSummary]) -> Vec<Option<u64>> {
    let numbers: BTreeSet<Option<u64>> = ranks
        .iter()
        .flat_map(|rank| rank.summary.whole_steps())
        .map(|step| step.step)
        .collect();
    if numbers.is_empty() {
        vec![None]
    } else {
        Vec::from_iter(numbers)
    }
}

fn row_label(steps: &[Option<u64>]) -> String {
    match steps {
        [Some(first), .., Some(last)] => tr!("steps {first}–{last}", first, last),
        [Some(only)] => format!("step {only}"),
        _ => phrase("all").into(),
    }
}

/// The largest value of each metric in these steps of one rank, so that one bad step stays visible.
fn worst_values(capture: &AnalysedCapture, rank_index: usize, steps: &[Option<u64>]) -> HeatCell {
    let summary = &capture.ranks[rank_index].summary;
    let whole_capture = summary.mean().filter(|_| steps == [None]);
    let is_in_row = |step: &&Breakdown| steps.contains(&step.step);

    let mut worst = HeatCell::default();
    for step in summary.whole_steps().filter(is_in_row).chain(&whole_capture) {
        let lateness = capture.report.lateness[rank_index].get(&step.step);
        let values = [
            lateness.map(|lateness| (*lateness).max(0)),
            step.idle,
            step.computing,
            step.exposed_communication,
            Some(step.duration),
        ];
        for (worst, value) in worst.iter_mut().zip(values) {
            *worst = value.max(*worst);
        }
    }
    worst
}

fn values_of(rows: &[HeatRow], metric: usize) -> impl Iterator<Item = Time> {
    rows.iter()
        .flat_map(|row| &row.cells)
        .filter_map(move |cell| cell[metric])
}

/// A scale spans at least a tenth of the longest step, so that noise does not look like a fault.
fn scales(rows: &[HeatRow]) -> [Scale; METRICS.len()] {
    let longest_step = values_of(rows, DURATION).max().unwrap_or(0);
    let min_span = (longest_step / 10).max(1);
    std::array::from_fn(|metric| {
        let min = match metric {
            LATENESS => 0,
            _ => values_of(rows, metric).min().unwrap_or(0),
        };
        let max = values_of(rows, metric).max().unwrap_or(0).max(min + min_span);
        Scale { min, max }
    })
}

/// The part of the map that has the ranks with these indices.
fn band(capture: &AnalysedCapture, indices: Range<usize>, rows: &[HeatRow], scales: &[Scale]) -> Markup {
    let rank_at = |index: usize| capture.ranks[index].rank.rank;
    let columns = capture.ranks.len().clamp(1, RANKS_PER_BAND);
    let label_interval = columns.div_ceil(MAX_COLUMN_LABELS).next_power_of_two();
    let slow_ranks = capture.report.slow_ranks();
    html! {
        div .band .wide[columns <= MAX_WIDE_COLUMNS] style={ "--columns:" (columns) } {
            span .label { "rank" }
            @for index in indices.clone() {
                span .tick .named[slow_ranks.contains(rank_at(index).into())] {
                    @if index % label_interval == 0 { (rank_at(index)) }
                }
            }
            @for row in rows {
                span .label { (row.label) }
                @for index in indices.clone() {
                    @let cell = &row.cells[index];
                    b style=(shades(cell, scales)) title=(tooltip(rank_at(index), &row.label, cell)) {}
                }
            }
        }
    }
}

/// A CSS variable for each metric that is known, with its position on the scale as a percentage.
fn shades(cell: &HeatCell, scales: &[Scale]) -> String {
    let mut style = String::new();
    for (metric, scale) in scales.iter().enumerate() {
        if let Some(value) = cell[metric] {
            let shade = 100 * i128::from(value - scale.min) / i128::from(scale.max - scale.min);
            style += &format!("--{metric}:{shade}%;");
        }
    }
    style
}

fn tooltip(rank: u32, row_label: &str, cell: &HeatCell) -> String {
    let mut text = format!("rank {rank}, {row_label}");
    for (name, value) in METRICS.iter().zip(cell) {
        text += &format!("\n{} {}", phrase(name), or_unknown(value.map(time)));
    }
    text
}
