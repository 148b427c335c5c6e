//! The report for a terminal: the answers first, then the numbers behind them.

use super::analysed::AnalysedCapture;
use super::shape;
use crate::analysis::{Breakdown, Communicator, RankSummary, is_server};
use crate::model::language::{phrase, tr};
use crate::model::quantity::{size, time};
use crate::model::{MILLISECOND, Time};
use crate::render::table::{Column, Table};
use crate::render::values::or_unknown;
use crate::render::{findings, flops, listings, memory, overview, replay, rl, serving};

/// With more steps than this, a rank has one row, for its mean step. With more ranks than this, only some have one.
const MAX_ROWS: usize = 32;
/// Of too many ranks, the table shows this many of the latest. Those wait least for the others.
const LATEST_RANKS: usize = 8;
/// Of too many ranks, the table also shows this many of the earliest.
const EARLIEST_RANKS: usize = 4;

/// The report as text, with `top` rows in each listing and its sentences wrapped to `width` columns.
pub fn text(capture: &AnalysedCapture, top: usize, width: usize) -> String {
    let AnalysedCapture {
        ranks,
        report,
        outcome,
    } = capture;
    let mut lines = vec![overview::headline(ranks), String::new()];
    lines.extend(findings::lines(report, ranks.len(), usize::MAX, true, width));
    if !report.findings.is_empty() {
        let has_steps = ranks
            .iter()
            .any(|rank| rank.summary.whole_steps().next().is_some());
        let period = if is_server(ranks) {
            phrase("a typical decode step")
        } else if let Some(rl) = &report.rl {
            if rl.has_whole_steps() {
                phrase("a mean step")
            } else {
                phrase("the whole capture")
            }
        } else if has_steps {
            phrase("a typical step")
        } else {
            phrase("the whole capture")
        };
        lines.push(String::new());
        lines.push(tr!("Costs and counts are for {period}, and may overlap.", period));
    }
    lines.push(String::new());
    if let Some(rl) = &report.rl {
        lines.extend(rl::phase_lines(rl, width));
        lines.extend(rl::detail_lines(rl));
    }
    if let Some(server) = &report.serving {
        lines.extend(serving::lines(server, top, width));
    }
    if !is_server(ranks) {
        lines.extend(shape::summary_lines(&report.shape, width));
        lines.extend(replay::lines(report, width));
        lines.extend(steps(capture));
    }
    lines.extend(communicators(&report.communicators, top));
    lines.extend(shape::matrix_lines(&report.shape, top, width));
    for listing in listings::ALL {
        lines.extend(listings::lines(listing, ranks, top));
    }
    lines.extend(flops::lines(ranks, top));
    lines.extend(memory::lines(ranks));
    if !outcome.is_complete() {
        lines.push(phrase("The capture is incomplete: see the warnings.").into());
    }
    lines.join("\n").trim_end().to_owned() + "\n"
}

/// The table of steps, with its notes and an empty line.
fn steps(capture: &AnalysedCapture) -> Vec<String> {
    let ranks = &capture.ranks;
    let all_steps = || ranks.iter().flat_map(|rank| &rank.summary.steps);
    let mut notes = Vec::new();
    let mut table = empty_step_table();
    if all_steps().count() <= MAX_ROWS {
        for rank in ranks {
            for step in &rank.summary.steps {
                table.push(step_cells(rank, step_label(step), step));
            }
        }
        if all_steps().any(|step| step.partial && step.step.is_some()) {
            notes.push(phrase("* Only a part of it was recorded.").into());
        }
    } else {
        let shown = shown_ranks(capture);
        for rank in &shown {
            if let Some(mean) = rank.summary.mean() {
                table.push(step_cells(rank, mean_label(rank), &mean));
            }
        }
        if shown.len() < ranks.len() {
            notes.push(tr!(
                "These are the {latest_ranks} ranks that wait least and the {earliest_ranks} that wait most.",
                latest_ranks = LATEST_RANKS,
                earliest_ranks = EARLIEST_RANKS
            ));
        }
        notes.push(phrase("For each step and rank, use --ranks and --steps, --json or --html.").into());
    }
    if all_steps().any(|step| step.is_inferred) {
        notes.push(
            phrase("Where the capture lacks a step's start on the host, its duration is the device's.")
                .into(),
        );
    }
    if all_steps().any(|step| step.missing_device_records > 0) {
        notes.push(
            phrase("Where idle is unknown, records are missing, and the other figures are lower bounds.")
                .into(),
        );
    }

    let mut lines = vec![phrase("steps, in ms").to_owned()];
    lines.extend(table.lines());
    lines.extend(overview::other_device_time(ranks));
    lines.extend(overview::host_phases(ranks));
    lines.extend(notes);
    lines.push(String::new());
    lines
}

/// All ranks, or the earliest and the latest if they are too many. They are in order of rank.
fn shown_ranks(capture: &AnalysedCapture) -> Vec<&RankSummary> {
    let count = capture.ranks.len();
    let mut indices: Vec<usize> = (0..count).collect();
    if count > MAX_ROWS {
        indices.sort_by_key(|index| capture.report.lateness[*index].values().sum::<Time>());
        indices.drain(EARLIEST_RANKS..count - LATEST_RANKS);
        indices.sort_unstable();
    }
    indices.into_iter().map(|index| &capture.ranks[index]).collect()
}

fn empty_step_table() -> Table {
    let labels = [
        Column::left("rank").width(4),
        Column::left("step").width(5).gap(1),
    ];
    let times = [
        phrase("duration"),
        phrase("computing"),
        phrase("comm."),
        phrase("overlap"),
        phrase("idle"),
        "stage",
        phrase("bubble"),
    ]
    .map(|title| Column::right(title).width(10));
    Table::new(labels.into_iter().chain(times))
}

fn step_cells(rank: &RankSummary, label: String, step: &Breakdown) -> Vec<String> {
    let times = [
        Some(step.duration),
        step.computing,
        step.communication,
        step.overlapped,
        step.idle,
        step.stage,
        step.bubble,
    ];
    let in_milliseconds = |time: Time| format!("{:.2}", time as f64 / MILLISECOND as f64);
    let mut cells = vec![rank.rank.rank.to_string(), label];
    cells.extend(times.map(|time| or_unknown(time.map(in_milliseconds))));
    cells
}

fn step_label(step: &Breakdown) -> String {
    match step.step {
        Some(number) if step.partial => format!("{number}*"),
        Some(number) => number.to_string(),
        None => phrase("none").into(),
    }
}

/// Says what the only row of a rank stands for.
fn mean_label(rank: &RankSummary) -> String {
    let whole_steps: Vec<&Breakdown> = rank.summary.whole_steps().collect();
    match whole_steps[..] {
        [] => phrase("all").into(),
        [only] => step_label(only),
        _ => "mean".into(),
    }
}

/// A table of the first `top` communicators and an empty line, or nothing if there is none to show.
fn communicators(communicators: &[Communicator], top: usize) -> Vec<String> {
    let mut table = Table::new([
        Column::left(phrase("communicators, mean member"))
            .width(26)
            .shorten_to(26),
        Column::right(phrase("ranks")).width(6),
        Column::right(phrase("count")).width(7),
        Column::right(phrase("bytes")).width(11),
        Column::right(phrase("transfer")).width(11),
        Column::right(phrase("waiting")).width(11),
        Column::right("GB/s").width(8),
    ]);
    for communicator in communicators.iter().take(top) {
        let name = match &communicator.role {
            Some(role) => format!("{role}: {}", communicator.name),
            None => communicator.name.to_string(),
        };
        table.push([
            name,
            communicator.ranks.len().to_string(),
            communicator.count.to_string(),
            or_unknown(communicator.bytes.map(|bytes| size(bytes as u64))),
            or_unknown(communicator.transfer.map(time)),
            or_unknown(communicator.waiting.map(time)),
            or_unknown(communicator.bandwidth_gb_per_s.map(|rate| format!("{rate:.2}"))),
        ]);
    }
    if top > 0 && communicators.len() > top {
        table.push_line(tr!(
            "({number} more: raise --top)",
            number = communicators.len() - top
        ));
    }
    table.paragraph()
}
