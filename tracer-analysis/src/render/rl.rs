//! The phases of reinforcement learning, as text and as HTML.

use maud::{Markup, html};

use super::table::{Column, Table};
use crate::analysis::{Generation, PhaseShare, ReinforcementLearning, RlStep};
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::rl::RlPhase;
use crate::model::text::wrap;
use crate::model::{RangeSet, Time};

/// A longer table of ranks or of steps shows only its first and last rows.
const MAX_ROWS: usize = 16;
/// The page has a bar for at most this many steps, and for as many ranks.
const MAX_BARS: usize = 64;
/// Sampling alone makes phases overlap a little. Less than this share of a step is not shown.
const MIN_OVERLAP_SHARE: f64 = 0.02;
/// A segment of up to this percentage of the longest bar has no room for its time.
const MAX_UNLABELLED_PERCENT: f64 = 8.0;
/// Above this share of a step that nothing explains, a note says what it may be.
const MAX_UNKNOWN_SHARE: f64 = 0.1;

fn title(rl: &ReinforcementLearning) -> &'static str {
    match rl.steps.len() {
        _ if !rl.has_whole_steps() => phrase("phases, in a part of a step"),
        1 => phrase("phases of the step"),
        _ => phrase("phases of a mean step"),
    }
}

fn shown_overlap(phase: &PhaseShare, step_time: Time) -> Option<String> {
    (phase.overlapped as f64 > MIN_OVERLAP_SHARE * step_time as f64).then(|| time(phase.overlapped))
}

/// The sentences under the table of phases.
fn notes(rl: &ReinforcementLearning) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(generation) = &rl.generation {
        notes.push(tr!(
            "Behind the longest generation, a device stands idle for {time} on average: \
             {percent} of {period}.",
            time = time(generation.idle),
            percent = percent(generation.idle_share),
            period = rl.period()
        ));
        let without_ranks = PhaseShare::time_of(&rl.phases, RlPhase::Generation) - generation.time;
        if without_ranks as f64 > MAX_UNKNOWN_SHARE * rl.step_time as f64 {
            notes.push(tr!("For {time} of the generation, no traced rank generates. The job may wait for tools, for rewards, \
                 or for its controller to notice the answers.", time = time(without_ranks)));
        }
    }
    if (rl.phases.iter()).any(|phase| phase.phase.is_none() && phase.share > MAX_UNKNOWN_SHARE) {
        notes.push(
            phrase(
                "In the time of \"other\", no known function ran. It may be on a host that was not traced, \
             or need a name from --engines FILE.",
            )
            .into(),
        );
    }
    notes
}

/// The table of phases, with its notes and an empty line.
pub(super) fn phase_lines(rl: &ReinforcementLearning, width: usize) -> Vec<String> {
    let has_overlap = (rl.phases.iter()).any(|phase| shown_overlap(phase, rl.step_time).is_some());
    let columns = [
        Column::left(title(rl)).width(29),
        Column::right(phrase("time")).width(11),
        Column::right(phrase("share")).width(7),
    ];
    let overlap_column = has_overlap.then(|| Column::right(phrase("also beside others")).width(20));
    let mut table = Table::new(columns.into_iter().chain(overlap_column));
    for phase in &rl.phases {
        let cells = [phase.name(), time(phase.time), percent(phase.share)];
        table.push(cells.into_iter().chain(shown_overlap(phase, rl.step_time)));
    }
    table.push([phrase("total").into(), time(rl.step_time)]);
    let mut lines = table.lines();
    lines.extend(notes(rl).iter().map(|note| wrap(note, 0, 0, width)));
    lines.push(String::new());
    lines
}

/// The tables of the ranks that generate and of the steps, each with an empty line.
pub(super) fn detail_lines(rl: &ReinforcementLearning) -> Vec<String> {
    let elided = |mut table: Table| {
        table.elide_middle(MAX_ROWS, |hidden| tr!("({hidden} more: see --json)", hidden));
        table.paragraph()
    };
    let mut ranks = Table::new([
        Column::left(phrase("generation by rank")).width(29),
        Column::right(phrase("generating")).width(11),
        Column::right(phrase("idle")).width(11),
    ]);
    for rank in rl.generation.iter().flat_map(|generation| &generation.ranks) {
        ranks.push([rank.rank.to_string(), time(rank.generating), time(rank.idle)]);
    }

    let mut steps = Table::new([
        Column::left("RL step").width(7),
        Column::right(phrase("duration")).width(11),
        Column::right(phrase("generation")).width(12),
        Column::right(phrase("idle in it")).width(12),
        Column::right(phrase("update")).width(11),
        Column::left(phrase("longest on")).gap(2),
    ]);
    for step in rl.steps.iter().filter(|_| rl.steps.len() > 1) {
        let time_in = |phase| time(PhaseShare::time_of(&step.phases, phase));
        steps.push([
            step.step.unwrap_or_default().to_string(),
            time(step.duration),
            time_in(RlPhase::Generation),
            step.generation_idle.map_or("-".into(), time),
            time_in(RlPhase::Update),
            longest_ranks(step),
        ]);
    }
    [elided(ranks), elided(steps)].concat()
}

fn longest_ranks(step: &RlStep) -> String {
    match &step.longest_generation_ranks[..] {
        [] => "-".into(),
        ranks => RangeSet::of_ranks(ranks.iter().copied()).labelled("rank"),
    }
}

/// The page's sections on the phases and on the generation.
pub(super) fn sections(rl: &ReinforcementLearning) -> Markup {
    let longest = rl.steps.iter().map(|step| step.duration).fold(1, Time::max);
    html! {
        section #phases {
            h2 { (title(rl)) }
            table {
                tr { th { (phrase("phase")) } th { (phrase("time")) } th { (phrase("share")) } th { (phrase("also beside others")) } }
                @for phase in &rl.phases {
                    tr {
                        td .legend { i class=(class_of(phase)) {} (phase.name()) }
                        td { (time(phase.time)) }
                        td { (percent(phase.share)) }
                        td { (shown_overlap(phase, rl.step_time).unwrap_or_default()) }
                    }
                }
            }
            div .bars {
                @for step in rl.steps.iter().take(MAX_BARS) {
                    span { (step.step.map_or(phrase("recorded").into(), |number| format!("step {number}"))) }
                    div .bar {
                        @for phase in &step.phases { (segment(&class_of(phase), &phase.name(), phase.time, longest)) }
                    }
                    span { (time(step.duration)) }
                }
            }
            (left_out(rl.steps.len(), phrase("steps")))
            @for note in notes(rl) { p .aside { (note) } }
        }
        @if let Some(generation) = &rl.generation { (generation_section(generation)) }
    }
}

fn generation_section(generation: &Generation) -> Markup {
    html! {
        section #generation {
            h2 { (phrase("Generation by rank")) }
            p .legend { i .rl-generation {} (phrase("generating ")) i .rl-other {} (phrase("idle while others generate")) }
            div .bars {
                @for rank in generation.ranks.iter().take(MAX_BARS) {
                    span { "rank " (rank.rank) }
                    div .bar {
                        (segment("rl-generation", phrase("generating"), rank.generating, generation.time))
                        (segment("rl-other", phrase("idle"), rank.idle, generation.time))
                    }
                    span { (time(rank.generating + rank.idle)) }
                }
            }
            (left_out(generation.ranks.len(), phrase("ranks")))
        }
    }
}

fn left_out(count: usize, things: &str) -> Markup {
    html! {
        @if count > MAX_BARS { p .aside { (tr!("{more} more {things} are in the JSON report.", more = count - MAX_BARS, things)) } }
    }
}

/// The style sheet has a colour for each.
fn class_of(phase: &PhaseShare) -> String {
    phase
        .phase
        .map_or("rl-other".into(), |phase| format!("rl-{phase}"))
}

fn segment(class: &str, name: &str, length: Time, longest: Time) -> Markup {
    let width = 100.0 * length as f64 / longest.max(1) as f64;
    html! {
        i class=(class) style=(format!("width:{width:.2}%")) title={ (name) " " (time(length)) } {
            @if width > MAX_UNLABELLED_PERCENT { (time(length)) }
        }
    }
}
