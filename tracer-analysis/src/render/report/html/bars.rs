//! How each rank's typical step divides.

use maud::{Markup, html};

use crate::analysis::Breakdown;
use crate::model::Time;
use crate::model::quantity::time;
use crate::render::report::Subject;

const PARTS: [&str; 6] = [
    "computing",
    "overlapped",
    "fused kernels",
    "exposed communication",
    "copies",
    "idle",
];
/// With more ranks, all are drawn side by side, and only the extremes have bars.
const MAX_BARS: usize = 32;

fn parts(step: &Breakdown) -> [Time; PARTS.len()] {
    let overlapped = step.overlapped.unwrap_or(0);
    [
        step.computing.unwrap_or(0) - overlapped,
        overlapped,
        step.fused.unwrap_or(0),
        step.exposed_communication.unwrap_or(0),
        step.copying.unwrap_or(0),
        step.idle.unwrap_or(0),
    ]
}

pub fn breakdown(Subject { ranks, report, .. }: &Subject) -> Markup {
    let steps: Vec<(u32, Breakdown)> = ranks
        .iter()
        .filter_map(|it| Some((it.rank.rank, it.summary.mean()?)))
        .collect();
    let longest = steps
        .iter()
        .map(|(_, step)| step.period())
        .max()
        .unwrap_or(0)
        .max(1) as f64;
    let mut shown: Vec<&(u32, Breakdown)> = steps.iter().collect();
    if steps.len() > MAX_BARS {
        shown.sort_by_key(|(_, step)| step.in_exchanges());
        shown = shown[..6]
            .iter()
            .chain([&shown[shown.len() / 2]])
            .chain(&shown[shown.len() - 2..])
            .copied()
            .collect();
    }
    let slow = report.slow_ranks();
    let is_drawn = |(part, _): &(usize, &&str)| steps.iter().any(|(_, step)| parts(step)[*part] > 0);
    html! {
        section #breakdown {
            h2 { "Where a step goes" }
            p .legend { @for (part, name) in PARTS.iter().enumerate().filter(is_drawn) { i class={ "p" (part) } {} (name) " " } }
            @if steps.len() > MAX_BARS {
                (columns(&steps, longest))
                p .aside { "Above, every rank. Below, the six with the least exposed communication, the median, and the two with the most." }
            }
            div .bars {
                @for (rank, step) in shown {
                    span .named[slow.contains((*rank).into())] { "rank " (rank) }
                    div .bar {
                        @for (part, length) in parts(step).into_iter().enumerate().filter(|(_, length)| *length > 0) {
                            @let width = 100.0 * length as f64 / longest;
                            i class={ "p" (part) } style=(format!("width:{width:.2}%")) title={ (PARTS[part]) " " (time(length)) } {
                                @if width > 8.0 { (time(length)) }
                            }
                        }
                        @if step.idle.is_none() { span .aside { " the rest is unknown" } }
                    }
                    span { (time(step.period())) }
                }
            }
        }
    }
}

/// A path for each part, with a column one unit wide for each rank.
fn columns(steps: &[(u32, Breakdown)], longest: f64) -> Markup {
    let path = |part: usize| -> String {
        let column = |(x, (_, step)): (usize, &(u32, Breakdown))| {
            let parts = parts(step).map(|time| 100.0 * time as f64 / longest);
            format!(
                "M{x} {:.2}v{:.2}h1v{:.2}z",
                100.0 - parts[..part].iter().sum::<f64>(),
                -parts[part],
                parts[part]
            )
        };
        steps.iter().enumerate().map(column).collect()
    };
    html! {
        svg viewBox={ "0 0 " (steps.len()) " 100" } preserveAspectRatio="none" role="img" aria-label="The typical step of every rank" {
            @for part in 0..PARTS.len() { path class={ "p" (part) } d=(path(part)) {} }
        }
        div .axis { @for (rank, _) in steps.iter().step_by(steps.len().div_ceil(8)) { span { "rank " (rank) } } }
    }
}
