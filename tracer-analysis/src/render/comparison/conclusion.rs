//! The sentences that say what changed between two captures, and why.

use super::compared::ComparedCaptures;
use crate::analysis::{Comparison, Report, Section};
use crate::model::Time;
use crate::model::quantity::{percent, time};
use crate::model::text::shorten;

/// A kernel or an operator is named if it accounts for more than this share of a change.
const MIN_CONTRIBUTION: f64 = 0.2;
const MAX_NAME_WIDTH: usize = 70;

/// Says how the step time changed, what explains that, and whether a side has a slow rank.
pub(super) fn conclusion(compared: &ComparedCaptures) -> String {
    let mut text = step_change(&compared.comparison);
    // A slow rank matters here, because it causes the time that the others spend in collectives.
    for (label, side) in compared.labelled_sides() {
        let findings = Report::of(&side.ranks).findings;
        if let Some(slow_rank) = findings.iter().find(|finding| finding.kind.compares_ranks()) {
            text += &format!(" In {label}, {}.", slow_rank.text);
        }
    }
    text
}

/// Formats a difference with its sign. One that is too small to show has no sign.
pub(super) fn signed(difference: f64, format: impl Fn(f64) -> String) -> String {
    let magnitude = format(difference.abs());
    if magnitude == format(0.0) {
        magnitude
    } else if difference < 0.0 {
        format!("-{magnitude}")
    } else {
        format!("+{magnitude}")
    }
}

/// Formats a time that is a mean, and so not a whole number of nanoseconds.
pub(super) fn mean_time(nanoseconds: f64) -> String {
    time(nanoseconds.round() as Time)
}

fn step_change(comparison: &Comparison) -> String {
    let Some((difference, ratio)) = comparison.step.difference().zip(comparison.step.ratio()) else {
        return "The step time of one side is not known.".into();
    };
    if difference.abs() < 1.0 {
        return "B takes as long as A.".into();
    }
    let direction = if difference > 0.0 { "longer" } else { "less" };
    format!(
        "B takes {} {direction} than A: {}.{}",
        percent(ratio.abs()),
        signed(difference, mean_time),
        largest_part(comparison).unwrap_or_default()
    )
}

/// Names the part of a step that changed most, and its main contributor. The text starts with a space.
fn largest_part(comparison: &Comparison) -> Option<String> {
    let part = comparison.explanation()?;
    let part_difference = part.difference()?;
    let text = format!(
        " The largest part is {}, {}",
        part.name,
        signed(part_difference, mean_time)
    );

    let detail_sections: &[Section] = match &*part.name {
        "computing" => &[Section::Kernels, Section::KernelClasses],
        "idle" => &[Section::HostOperators],
        _ => &[Section::Communication],
    };
    let details = detail_sections
        .iter()
        .filter_map(|wanted| comparison.sections.iter().find(|(section, _)| section == wanted))
        .flat_map(|(_, changes)| changes);
    for detail in details {
        if let Some(difference) = detail.difference()
            && difference / part_difference > MIN_CONTRIBUTION
        {
            let name = shorten(&detail.name, MAX_NAME_WIDTH);
            return Some(format!(
                "{text}, led by {name}, {}.",
                signed(difference, mean_time)
            ));
        }
    }
    Some(text + ".")
}
