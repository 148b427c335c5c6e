//! What the text and the page of a comparison both show.

use super::compared::{RegressionCheck, shows_all_rows};
use super::conclusion::{mean_time, signed};
use crate::analysis::{Change, Comparison, Section};
use crate::model::language::{phrase, tr};
use crate::model::quantity::size;
use crate::render::values::or_unknown;

pub(super) fn title(section: Section) -> &'static str {
    match section {
        Section::Breakdown => phrase("a step of the mean rank"),
        Section::KernelClasses => phrase("kinds of kernel"),
        Section::Kernels => phrase("kernels"),
        Section::Operators => phrase("operators, on the device"),
        Section::Modules => phrase("modules, by their own kernels"),
        Section::HostModules => phrase("modules, on the host"),
        Section::Communication => phrase("collectives, with their waiting"),
        Section::HostOperators => phrase("operators and ranges, on the host"),
        Section::ApiCalls => phrase("API calls"),
        Section::Memory => phrase("memory"),
    }
}

/// The changes of a section that are shown. The breakdown starts with the whole step.
pub(super) fn shown<'a>(
    comparison: &'a Comparison,
    section: Section,
    changes: &'a [Change],
    top: usize,
) -> Vec<&'a Change> {
    let mut rows = Vec::from_iter((section == Section::Breakdown).then_some(&comparison.step));
    if shows_all_rows(section) {
        rows.extend(changes);
    } else {
        let has_changed = |change: &&Change| change.difference().is_some_and(|by| by.abs() >= 1.0);
        rows.extend(changes.iter().filter(has_changed).take(top));
    }
    rows
}

/// What the reader must know about how the steps were timed, if anything.
pub(super) fn timing_note(comparison: &Comparison) -> Option<&'static str> {
    comparison.is_device_span.then_some(phrase(
        "A capture lacks its steps' starts on the host, so both are timed from the first kernel to the last.",
    ))
}

/// Names the sections that cannot be compared, if there are any. Most captures have no modules, so those are left out.
pub(super) fn missing_note(comparison: &Comparison) -> Option<String> {
    let is_missing = |(section, changes): &&(Section, Vec<Change>)| {
        changes.is_empty() && !matches!(section, Section::Modules | Section::HostModules)
    };
    let titles: Vec<_> = comparison
        .sections
        .iter()
        .filter(is_missing)
        .map(|(section, _)| title(*section))
        .collect();
    (!titles.is_empty()).then(|| {
        tr!(
            "Not in both captures, or not alike in them: {titles}.",
            titles = titles.join("; ")
        )
    })
}

/// The name, both values, their difference, and the counts if they differ.
pub(super) fn cells(change: &Change, section: Section) -> [String; 5] {
    let format = |value: f64| match section {
        Section::Memory => size(value as u64),
        _ => mean_time(value),
    };
    let [value_a, value_b] = change.values.map(|value| or_unknown(value.map(format)));
    let difference = change.difference().map(|difference| signed(difference, format));
    let counts = match change.counts.map(|counts| counts.map(f64::round)) {
        Some([count_a, count_b]) if count_a != count_b => {
            tr!("{count_a} > {count_b} times", count_a, count_b)
        }
        _ => String::new(),
    };
    [
        // The names in the other sections are the job's.
        match section {
            Section::Breakdown | Section::KernelClasses | Section::Memory => phrase(&change.name).into(),
            _ => change.name.to_string(),
        },
        value_a,
        value_b,
        difference.unwrap_or_default(),
        counts,
    ]
}

pub(super) fn regression_line(check: RegressionCheck) -> String {
    // Rounding to six decimals gives back the number that the user typed.
    let percent = (check.limit * 1e8).round() / 1e6;
    if check.has_failed {
        tr!("FAILED: B is slower by more than {percent}%.", percent)
    } else {
        tr!("Passed: B is not slower by more than {percent}%.", percent)
    }
}
