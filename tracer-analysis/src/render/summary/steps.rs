//! The summary's table of where the time of a step goes.

use crate::analysis::{Breakdown, RankSummary};
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::render::overview;
use crate::render::table::{Column, Table};

/// A longer table shows only its first and last rows.
const MAX_ROWS: usize = 16;
/// From this many whole steps on, the table of one rank ends with their mean.
const MIN_STEPS_FOR_MEAN: usize = 3;

/// A row for each step if there is one rank, and otherwise a row for each rank.
pub(super) fn table(ranks: &[RankSummary]) -> Table {
    match ranks {
        [only] => by_step(&only.summary.steps),
        _ => by_rank(ranks),
    }
}

fn by_step(steps: &[Breakdown]) -> Table {
    let mut table = empty_table("step", phrase("duration"));
    for step in steps {
        table.push(cells(step_label(step), step));
    }
    elide(&mut table);

    let last_label = match steps.iter().filter_map(Breakdown::whole_step).count() {
        MIN_STEPS_FOR_MEAN.. => "mean",
        0 if steps.len() > 1 => phrase("total"),
        _ => return table,
    };
    if let Some(mean) = Breakdown::mean(steps) {
        table.push(cells(last_label.into(), &mean));
    }
    table
}

/// A rank's row has the mean of its whole steps, or else the total of all that was recorded.
fn by_rank(ranks: &[RankSummary]) -> Table {
    let has_many_steps = overview::shared_step_numbers(ranks).count() > 1;
    let mut table = empty_table(
        "rank",
        if has_many_steps {
            phrase("mean step")
        } else {
            phrase("duration")
        },
    );
    for RankSummary { rank, summary } in ranks {
        let mut label = rank.rank.to_string();
        if rank.has_own_steps && summary.steps.iter().any(|step| step.step.is_some()) {
            label += phrase(" (apart)");
        }
        match summary.mean() {
            Some(mean) => table.push(cells(label, &mean)),
            None => table.push([label, phrase("nothing recorded").into()]),
        }
    }
    elide(&mut table);
    table
}

fn empty_table(label_title: &str, duration_title: &str) -> Table {
    Table::new([
        Column::left(label_title).width(11),
        Column::right(duration_title).width(11),
        Column::right(phrase("computing")).width(18),
        Column::right(phrase("exposed comm.")).width(20),
        Column::right(phrase("idle")).width(18),
    ])
}

fn elide(table: &mut Table) {
    table.elide_middle(MAX_ROWS, |hidden| tr!("({hidden} more: see --json)", hidden));
}

fn step_label(step: &Breakdown) -> String {
    let Some(number) = step.step else {
        return phrase("no step").into();
    };
    let suffix = if step.partial {
        phrase(" (part)")
    } else if step.skipped {
        phrase(" (skip)")
    } else if step.phases.evaluation.is_some() {
        phrase(" (eval)")
    } else if step.phases.checkpoint.is_some() {
        phrase(" (save)")
    } else {
        ""
    };
    tr!("{number}{suffix}", number, suffix)
}

fn cells(label: String, step: &Breakdown) -> [String; 5] {
    [
        label,
        time(step.duration),
        time_and_share(step.computing, step),
        time_and_share(step.exposed_communication, step),
        time_and_share(step.idle, step),
    ]
}

/// The share is of the device's time, which the three columns, fused kernels and copies add up to.
/// If records are missing, that time is not known, and there is no share.
fn time_and_share(part: Option<Time>, step: &Breakdown) -> String {
    let Some(part) = part else {
        return phrase("unknown").into();
    };
    match step.on_device().filter(|total| *total > 0) {
        Some(total) => format!("{} {:>3.0}%", time(part), 100.0 * part as f64 / total as f64),
        None if step.missing_device_records > 0 => tr!("about {time}", time = time(part)),
        // The spaces stand where the share would, so that the times of all rows align.
        None => format!("{}     ", time(part)),
    }
}
