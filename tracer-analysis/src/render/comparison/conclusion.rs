//! The sentences that say what changed between two captures, and why.

use super::compared::{ComparedCaptures, LABELS};
use crate::analysis::{Comparison, LateRanks, Section};
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::text::shorten;

/// A kernel or an operator is named if it accounts for more than this share of a change.
const MIN_CONTRIBUTION: f64 = 0.2;
const MAX_NAME_WIDTH: usize = 70;

/// Says how the step time changed, what explains that, and whether a side has a slow rank.
pub(super) fn conclusion(compared: &ComparedCaptures) -> String {
    let comparison = &compared.comparison;
    let mut text = step_change(comparison);
    let late = comparison.late_ranks();
    match late {
        Some(LateRanks { side, finding }) => {
            let label = LABELS[side];
            let cost = time(finding.cost.unwrap_or(0));
            text += &tr!(
                " What changed is that in {label}, {text}. That costs {cost} a step.",
                label,
                text = finding.text,
                cost
            );
        }
        None => text.extend(largest_part(comparison)),
    }
    // A slow rank matters here, because it causes the time that the others spend in collectives.
    for (side, finding) in comparison.hold_ups.iter().enumerate() {
        if let Some(finding) = finding
            .as_ref()
            .filter(|_| late.is_none_or(|late| late.side != side))
        {
            text += &tr!(" In {label}, {text}.", label = LABELS[side], text = finding.text);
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
        return phrase("The step time of one side is not known.").into();
    };
    if difference.abs() < 1.0 {
        return phrase("B takes as long as A.").into();
    }
    let share = percent(ratio.abs());
    let change = signed(difference, mean_time);
    if difference > 0.0 {
        tr!("B takes {share} longer than A: {change}.", share, change)
    } else {
        tr!("B takes {share} less than A: {change}.", share, change)
    }
}

/// Names the part of a step that changed most, and its main contributor. The text starts with a space.
fn largest_part(comparison: &Comparison) -> Option<String> {
    comparison
        .step
        .difference()
        .filter(|difference| difference.abs() >= 1.0)?;
    let part = comparison.explanation()?;
    let part_difference = part.difference()?;
    let text = tr!(
        " The largest part is {name}, {signed}",
        name = phrase(&part.name),
        signed = signed(part_difference, mean_time)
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
            return Some(tr!(
                "{text}, led by {name}, {signed}.",
                text,
                name,
                signed = signed(difference, mean_time)
            ));
        }
    }
    Some(text + ".")
}
