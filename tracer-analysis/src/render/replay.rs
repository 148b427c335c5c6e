//! The replay of a job and its pipeline, in words.

use super::table::{Column, Table};
use crate::analysis::{Pipeline, PipelineStage, ReplayResult, Report};
use crate::model::RangeSet;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::text::{counted, shorten, wrap};

const MAX_RANK_LIST_WIDTH: usize = 24;
/// With more stages than this, the terminal has no table of them.
const MAX_STAGE_ROWS: usize = 32;

/// The replay and the pipeline, each followed by an empty line.
pub(super) fn lines(report: &Report, width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(result) = &report.replay {
        lines.extend([wrap(&describe(result), 0, 0, width), String::new()]);
    }
    let Some(pipeline) = &report.pipeline else {
        return lines;
    };
    lines.push(wrap(&describe_bubble(pipeline), 0, 0, width));
    let mut table = Table::new([
        Column::left("stage").width(6),
        Column::left(phrase("ranks")).width(MAX_RANK_LIST_WIDTH),
        Column::right(phrase("computing")).width(11),
        Column::right(phrase("waits for stages")).width(18),
    ]);
    for stage in &pipeline.stages {
        let number = stage.stage.map_or("?".into(), |number| number.to_string());
        table.push([
            number,
            rank_list(stage),
            time(stage.computing),
            time(stage.bubble),
        ]);
    }
    if pipeline.stages.len() <= MAX_STAGE_ROWS {
        lines.extend(table.lines());
    }
    lines.push(String::new());
    lines
}

/// Compares the measured step with its replay, and with the ideal step.
pub(super) fn describe(result: &ReplayResult) -> String {
    let mut text = tr!(
        "A step takes {time}, and its replay {other_time}.",
        time = time(result.step),
        other_time = time(result.replayed)
    );
    if let Some((ideal, slowdown)) = result.ideal.zip(result.slowdown) {
        text += &tr!(
            " With even work, no pauses and typical transfers it would take {time}: the slowdown is {slowdown}.",
            time = time(ideal),
            slowdown = format_args!("{slowdown:.3}")
        );
    }
    if result.lacks_ranks {
        text += &tr!(
            " Only {ranks} of the job could be replayed, so the costs are estimates.",
            ranks = counted(result.ranks, "rank")
        );
    }
    if result.unmatched_steps > 0 {
        text += &tr!(
            " In {steps}, the collectives could not be matched. These are left out.",
            steps = counted(result.unmatched_steps, "step")
        );
    }
    text
}

/// Says why the comparisons of ranks have no costs, if they have none.
pub(super) fn doubt(result: &ReplayResult) -> Option<String> {
    if result.trusted {
        return None;
    }
    let reason = if result.is_close {
        tr!(
            "{time} of each step is in calls that could not be matched across ranks",
            time = time(result.unmatched)
        )
    } else {
        tr!(
            "it takes {time}, and the measured step {other_time}",
            time = time(result.replayed),
            other_time = time(result.step)
        )
    };
    Some(tr!(
        "The replay of the step cannot be trusted: {reason}. So no cost is given for a rank, a stage or a link.",
        reason
    ))
}

pub(super) fn describe_bubble(pipeline: &Pipeline) -> String {
    tr!(
        "The pipeline's bubble is {percent} of a step. Its schedule alone would give {other_percent}.",
        percent = percent(pipeline.bubble),
        other_percent = percent(pipeline.ideal_bubble)
    )
}

fn rank_list(stage: &PipelineStage) -> String {
    shorten(
        &RangeSet::of_ranks(stage.ranks.iter().copied()).to_string(),
        MAX_RANK_LIST_WIDTH,
    )
}
