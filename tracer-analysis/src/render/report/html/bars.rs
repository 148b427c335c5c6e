//! A bar for each rank that shows where the time of its mean step goes.

use maud::{Markup, html};

use crate::analysis::Breakdown;
use crate::model::Time;
use crate::model::language::phrase;
use crate::model::quantity::time;
use crate::render::report::analysed::AnalysedCapture;

/// The segments of a bar. The style sheet has a colour for each index.
const SEGMENTS: [&str; 6] = [
    "computing",
    "overlapped",
    "fused kernels",
    "exposed communication",
    "copies",
    "idle",
];
/// With more ranks, all are drawn as columns of one chart, and only a few have bars.
const MAX_BARS: usize = 32;
/// How many ranks with the least exposed communication have bars then. The page says the number in words.
const LEAST_WAITING_BARS: usize = 6;
/// How many ranks with the most exposed communication have bars then. The page says the number in words.
const MOST_WAITING_BARS: usize = 2;
/// A segment of up to this percentage of the longest bar has no room for its time.
const MAX_UNLABELLED_PERCENT: f64 = 8.0;
const MAX_AXIS_LABELS: usize = 8;

/// The mean step of one rank.
struct Bar {
    rank: u32,
    step: Breakdown,
}

impl Bar {
    /// The length of each of [`SEGMENTS`].
    fn segments(&self) -> [Time; SEGMENTS.len()] {
        let step = &self.step;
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
}

/// The section "Where a step goes".
pub(super) fn section(capture: &AnalysedCapture) -> Markup {
    let bars: Vec<Bar> = capture
        .ranks
        .iter()
        .filter_map(|rank| {
            Some(Bar {
                rank: rank.rank.rank,
                step: rank.summary.mean()?,
            })
        })
        .collect();
    let longest = bars.iter().map(|bar| bar.step.period()).fold(1, Time::max);
    let slow_ranks = capture.report.slow_ranks();
    html! {
        section #breakdown {
            h2 { (phrase("Where a step goes")) }
            p .legend {
                @for (index, name) in SEGMENTS.iter().enumerate() {
                    @if bars.iter().any(|bar| bar.segments()[index] > 0) {
                        i class={ "p" (index) } {} (phrase(name)) " "
                    }
                }
            }
            @if bars.len() > MAX_BARS {
                (column_chart(&bars, longest))
                p .aside {
                    (phrase("Above, every rank. Below, the six with the least exposed communication, "))
                    (phrase("the median, and the two with the most."))
                }
            }
            div .bars {
                @for bar in shown_bars(&bars) {
                    span .named[slow_ranks.contains(bar.rank.into())] { "rank " (bar.rank) }
                    (draw_bar(bar, longest))
                    span { (time(bar.step.period())) }
                }
            }
        }
    }
}

/// All bars, or if they are too many, those of the ranks that wait least, typically and most.
fn shown_bars(bars: &[Bar]) -> Vec<&Bar> {
    let mut all: Vec<&Bar> = bars.iter().collect();
    if all.len() <= MAX_BARS {
        return all;
    }
    all.sort_by_key(|bar| bar.step.exposed_or_fused());
    let least_waiting = &all[..LEAST_WAITING_BARS];
    let median = all[all.len() / 2];
    let most_waiting = &all[all.len() - MOST_WAITING_BARS..];
    [least_waiting, &[median], most_waiting].concat()
}

fn percent_of(length: Time, longest: Time) -> f64 {
    100.0 * length as f64 / longest as f64
}

fn draw_bar(bar: &Bar, longest: Time) -> Markup {
    html! {
        div .bar {
            @for (index, length) in bar.segments().into_iter().enumerate() {
                @if length > 0 {
                    @let width = percent_of(length, longest);
                    i class={ "p" (index) }
                        style=(format!("width:{width:.2}%"))
                        title={ (phrase(SEGMENTS[index])) " " (time(length)) }
                    {
                        @if width > MAX_UNLABELLED_PERCENT { (time(length)) }
                    }
                }
            }
            @if bar.step.idle.is_none() { span .aside { (phrase(" the rest is unknown")) } }
        }
    }
}

/// A chart that is 100 high, and in which each rank has a column of width 1.
fn column_chart(bars: &[Bar], longest: Time) -> Markup {
    html! {
        svg viewBox={ "0 0 " (bars.len()) " 100" }
            preserveAspectRatio="none"
            role="img"
            aria-label="The typical step of every rank"
        {
            @for index in 0..SEGMENTS.len() {
                path class={ "p" (index) } d=(segment_path(bars, index, longest)) {}
            }
        }
        div .axis {
            @for bar in bars.iter().step_by(bars.len().div_ceil(MAX_AXIS_LABELS)) {
                span { "rank " (bar.rank) }
            }
        }
    }
}

/// The SVG path that draws one segment in the columns of all ranks.
fn segment_path(bars: &[Bar], segment: usize, longest: Time) -> String {
    let mut path = String::new();
    for (x, bar) in bars.iter().enumerate() {
        let heights = bar.segments().map(|length| percent_of(length, longest));
        let bottom = 100.0 - heights[..segment].iter().sum::<f64>();
        let height = heights[segment];
        path += &format!("M{x} {bottom:.2}v{:.2}h1v{height:.2}z", -height);
    }
    path
}
