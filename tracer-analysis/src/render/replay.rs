//! The replay of a job and its pipeline, in words.

use super::table::{Column, Table};
use crate::analysis::{Pipeline, PipelineStage, ReplayResult, Report};
use crate::model::RangeSet;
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
        Column::left("ranks").width(MAX_RANK_LIST_WIDTH),
        Column::right("computing").width(11),
        Column::right("waits for stages").width(18),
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
    let mut text = format!(
        "A step takes {}, and its replay {}.",
        time(result.step),
        time(result.replayed)
    );
    if let Some((ideal, slowdown)) = result.ideal.zip(result.slowdown) {
        text += &format!(
            " With even work, no pauses and typical transfers it would take {}: the slowdown is {slowdown:.3}.",
            time(ideal)
        );
    }
    if result.lacks_ranks {
        text += &format!(
            " Only {} of the job could be replayed, so the costs are estimates.",
            counted(result.ranks, "rank")
        );
    }
    if result.unmatched_steps > 0 {
        text += &format!(
            " In {}, the collectives could not be matched. These are left out.",
            counted(result.unmatched_steps, "step")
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
        format!(
            "{} of each step is in calls that could not be matched across ranks",
            time(result.unmatched)
        )
    } else {
        format!(
            "it takes {}, and the measured step {}",
            time(result.replayed),
            time(result.step)
        )
    };
    Some(format!(
        "The replay of the step cannot be trusted: {reason}. So no cost is given for a rank, a stage or a link."
    ))
}

pub(super) fn describe_bubble(pipeline: &Pipeline) -> String {
    format!(
        "The pipeline's bubble is {} of a step. Its schedule alone would give {}.",
        percent(pipeline.bubble),
        percent(pipeline.ideal_bubble)
    )
}

fn rank_list(stage: &PipelineStage) -> String {
    shorten(
        &RangeSet::of_ranks(stage.ranks.iter().copied()).to_string(),
        MAX_RANK_LIST_WIDTH,
    )
}
