//! A comparison for a terminal.

use super::compared::{ComparedCaptures, RegressionCheck, shows_all_rows};
use super::conclusion::{conclusion, mean_time, signed};
use crate::analysis::{Change, Section};
use crate::model::quantity::size;
use crate::model::text::{printable, wrap};
use crate::render::overview;
use crate::render::table::{Column, Table};
use crate::render::values::or_unknown;

/// The comparison as text, with the `top` largest changes of each kind and its sentences wrapped to `width` columns.
pub fn text(compared: &ComparedCaptures, top: usize, width: usize) -> String {
    let comparison = &compared.comparison;
    let wrapped = |text: &str| wrap(&printable(text), 0, 0, width);

    let mut lines = Vec::new();
    for (label, side) in compared.labelled_sides() {
        lines.push(format!("{label}: {}", printable(&side.path.to_string_lossy())));
        lines.push(format!("   {}", overview::headline(&side.ranks)));
    }
    lines.push(String::new());
    lines.push(wrapped(&conclusion(compared)));
    if comparison.is_device_span {
        lines.push(wrapped(
            "A capture lacks its steps' starts on the host, so both are timed from the first kernel to the last.",
        ));
    }

    let mut missing_sections = Vec::new();
    for (section, changes) in &comparison.sections {
        if changes.is_empty() {
            missing_sections.push(title(*section));
        }
        let table = section_table(*section, &comparison.step, changes, top);
        if !table.is_empty() {
            lines.push(String::new());
            lines.extend(table.lines());
        }
    }
    if !missing_sections.is_empty() {
        lines.push(String::new());
        lines.push(wrapped(&format!(
            "Not in both captures, or not alike in them: {}.",
            missing_sections.join("; ")
        )));
    }
    if let Some(check) = compared.regression {
        lines.push(String::new());
        lines.push(regression_line(check));
    }
    lines.join("\n") + "\n"
}

fn title(section: Section) -> &'static str {
    match section {
        Section::Breakdown => "a step of the mean rank",
        Section::KernelClasses => "kinds of kernel",
        Section::Kernels => "kernels",
        Section::Operators => "operators, on the device",
        Section::Communication => "collectives, with their waiting",
        Section::HostOperators => "operators and ranges, on the host",
        Section::ApiCalls => "API calls",
        Section::Memory => "memory",
    }
}

/// `step` is the change of the whole step, with which the breakdown starts.
fn section_table(section: Section, step: &Change, changes: &[Change], top: usize) -> Table {
    let mut rows = Vec::new();
    if section == Section::Breakdown {
        rows.push(step);
    }
    if shows_all_rows(section) {
        rows.extend(changes);
    } else {
        let has_changed = |change: &&Change| change.difference().is_some_and(|by| by.abs() >= 1.0);
        rows.extend(changes.iter().filter(has_changed).take(top));
    }

    let mut table = Table::new([
        Column::left(title(section)).width(36).shorten_to(36),
        Column::right("A").width(11),
        Column::right("B").width(11),
        Column::right("change").width(12),
        Column::left("").gap(2),
    ]);
    for change in rows {
        table.push(cells(change, section));
    }
    table
}

fn cells(change: &Change, section: Section) -> [String; 5] {
    let format = |value: f64| match section {
        Section::Memory => size(value as u64),
        _ => mean_time(value),
    };
    let [value_a, value_b] = change.values.map(|value| or_unknown(value.map(format)));
    let difference = change.difference().map(|difference| signed(difference, format));
    let counts = match change.counts.map(|counts| counts.map(f64::round)) {
        Some([count_a, count_b]) if count_a != count_b => format!("{count_a} > {count_b} times"),
        _ => String::new(),
    };
    [
        change.name.to_string(),
        value_a,
        value_b,
        difference.unwrap_or_default(),
        counts,
    ]
}

fn regression_line(check: RegressionCheck) -> String {
    // Rounding to six decimals gives back the number that the user typed.
    let percent = (check.limit * 1e8).round() / 1e6;
    if check.has_failed {
        format!("FAILED: B is slower by more than {percent}%.")
    } else {
        format!("Passed: B is not slower by more than {percent}%.")
    }
}
