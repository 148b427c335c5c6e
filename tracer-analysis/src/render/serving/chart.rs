//! The chart of a server's steps: the time of each, over the time of the capture.
//!
//! The chart is a grid, and a cell is drawn if any step falls into it. So its size does not grow with the number of
//! steps, and a single slow step still shows.

use std::collections::BTreeSet;

use maud::{Markup, html};

use crate::analysis::{EngineStep, RankSummary, Serving};
use crate::model::Time;
use crate::model::language::phrase;
use crate::model::quantity::time;
use crate::model::serving::BatchKind;

const COLUMNS: i64 = 360;
const ROWS: i64 = 60;
const TIME_LABELS: Time = 6;
/// The number of lines across the chart, each with the time of a step.
const LEVELS: i64 = 4;

/// Where steps are drawn. The scale of their times is logarithmic.
struct Scale {
    start: Time,
    length: Time,
    min_log: f64,
    max_log: f64,
}

impl Scale {
    fn of(steps: &[&EngineStep]) -> Option<Self> {
        let start = steps.iter().map(|step| step.span.0).min()?;
        let end = steps.iter().map(|step| step.span.1).max()?;
        let durations = || steps.iter().map(|step| step.duration.max(1));
        Some(Self {
            start,
            length: (end - start).max(1),
            min_log: (durations().min()? as f64 / 1.2).ln(),
            max_log: (durations().max()? as f64 * 1.2).ln(),
        })
    }

    fn cell(&self, step: &EngineStep) -> (i64, i64) {
        let across = (step.span.0 - self.start) as f64 / self.length as f64;
        let down = (self.max_log - (step.duration.max(1) as f64).ln()) / (self.max_log - self.min_log);
        ((across * COLUMNS as f64) as i64, (down * ROWS as f64) as i64)
    }

    /// The time of a step that is drawn on this line. The first line is at the top.
    fn duration_at(&self, level: i64) -> Time {
        (self.max_log - (self.max_log - self.min_log) * level as f64 / LEVELS as f64).exp() as Time
    }
}

/// The section "Steps over time", or nothing if there are no steps.
pub(super) fn section(serving: &Serving, ranks: &[RankSummary]) -> Markup {
    let leaders: BTreeSet<u32> = serving.replicas.iter().map(|replica| replica.leader).collect();
    let shown = ranks.iter().filter(|rank| leaders.contains(&rank.rank.rank));
    let steps: Vec<&EngineStep> = shown.flat_map(|rank| &rank.summary.engine.steps).collect();
    let Some(scale) = Scale::of(&steps) else {
        return html! {};
    };
    html! {
        section #steps {
            h2 { (phrase("Steps over time")) }
            p .legend {
                @for group in &serving.kinds { i .(group.kind) {} (group.kind) " " }
                span .aside { (phrase(" The height is the time of a step, on a logarithmic scale.")) }
            }
            div .chart {
                div .levels { @for level in 0..LEVELS { span { (time(scale.duration_at(level))) } } }
                svg viewBox={ "0 0 " (COLUMNS) " " (ROWS) } preserveAspectRatio="none" role="img"
                    aria-label="The time of every step"
                {
                    @for group in serving.kinds.iter().rev() {
                        path .(group.kind) d=(path(&steps, group.kind, &scale)) {}
                    }
                }
                div {}
                div .axis { @for label in 0..TIME_LABELS { span { (time(scale.length / TIME_LABELS * label)) } } }
            }
        }
    }
}

fn path(steps: &[&EngineStep], kind: BatchKind, scale: &Scale) -> String {
    let of_kind = steps.iter().filter(|step| step.batch.kind == kind);
    let cells: BTreeSet<(i64, i64)> = of_kind.map(|step| scale.cell(step)).collect();
    cells.iter().map(|(x, y)| format!("M{x} {y}h1v1h-1z")).collect()
}
