//! The picture of a pipeline's stages over the time of one step.

use maud::{Markup, html};

use crate::analysis::{Bar, Pipeline, Report, StageRow};
use crate::model::language::phrase;
use crate::model::quantity::time;
use crate::model::{RangeSet, Time};
use crate::render::replay::describe_bubble;

/// The width of a row, in the units of its drawing.
const WIDTH: f64 = 1000.0;
const AXIS_LABELS: Time = 5;

/// The section "Pipeline", if the job has one.
pub(super) fn section(report: &Report) -> Markup {
    let Some(pipeline) = &report.pipeline else {
        return html! {};
    };
    let [measured, ideal] = &pipeline.pictures;
    let length = measured.iter().chain(ideal).map(end_of).max().unwrap_or(0).max(1);
    let slow_ranks = report.slow_ranks();
    html! {
        section #pipeline {
            h2 { (phrase("Pipeline")) }
            p .aside { (describe_bubble(pipeline)) (phrase(" Each row is one rank in one step. In the gaps it waits for other stages.")) }
            p .legend .aside { i .p0 {} (phrase("its own work")) i .p3 {} (phrase("collectives within its stage")) }
            p { b { (phrase("As measured")) } }
            (rows(pipeline, measured, length, &slow_ranks, true))
            @if report.replay.as_ref().is_some_and(|result| result.trusted) {
                p { b { (phrase("With even work")) } }
                (rows(pipeline, ideal, length, &RangeSet::default(), false))
            }
        }
    }
}

fn end_of(row: &StageRow) -> Time {
    row.bars.last().map_or(0, |bar| bar.end)
}

fn rows(
    pipeline: &Pipeline,
    rows: &[StageRow],
    length: Time,
    slow_ranks: &RangeSet,
    has_totals: bool,
) -> Markup {
    html! {
        div .stages {
            @for (stage, row) in pipeline.stages.iter().zip(rows) {
                @let is_slow = slow_ranks.contains(row.rank.into());
                span .named[is_slow] {
                    @if let Some(number) = stage.stage { "stage " (number) ", " }
                    "rank " (row.rank)
                }
                svg viewBox={ "0 0 " (WIDTH) " 1" } preserveAspectRatio="none" {
                    @for bar in &row.bars { (rectangle(bar, length, is_slow)) }
                }
                span .aside { @if has_totals { (phrase("computes for ")) (time(stage.computing)) } }
            }
            span {}
            div .axis { @for label in 0..AXIS_LABELS { span { (time(length / AXIS_LABELS * label)) } } }
        }
    }
}

fn rectangle(bar: &Bar, length: Time, is_slow: bool) -> Markup {
    let scaled = |time: Time| format!("{:.1}", time as f64 * WIDTH / length as f64);
    let class = match (bar.is_communication, is_slow) {
        (true, _) => "p3",
        (false, true) => "hot",
        (false, false) => "p0",
    };
    html! {
        rect class=(class) x=(scaled(bar.start)) width=(scaled(bar.end - bar.start)) height="1" {
            title { (time(bar.end - bar.start)) }
        }
    }
}
