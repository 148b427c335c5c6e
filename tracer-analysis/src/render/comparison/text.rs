//! A comparison for a terminal.

use super::compared::ComparedCaptures;
use super::conclusion::conclusion;
use super::rows::{cells, missing_note, regression_line, shown, timing_note, title};
use crate::analysis::{Change, Section};
use crate::model::language::phrase;
use crate::model::text::{printable, wrap};
use crate::render::overview;
use crate::render::table::{Column, Table};

const NAME_WIDTH: usize = 36;
/// A name with shapes needs more room.
const MAX_NAME_WIDTH_WITH_SHAPES: usize = 72;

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
    lines.extend(timing_note(comparison).map(wrapped));

    for (section, changes) in &comparison.sections {
        let table = section_table(*section, &shown(comparison, *section, changes, top));
        if !table.is_empty() {
            lines.push(String::new());
            lines.extend(table.lines());
        }
    }
    let notes = [missing_note(comparison), compared.regression.map(regression_line)];
    for note in notes.into_iter().flatten() {
        lines.extend([String::new(), wrapped(&note)]);
    }
    lines.join("\n") + "\n"
}

fn section_table(section: Section, rows: &[&Change]) -> Table {
    let name = Column::left(title(section));
    let has_shapes = rows.iter().any(|change| change.name.ends_with(']'));
    let mut table = Table::new([
        if has_shapes {
            name.min_width(NAME_WIDTH).shorten_to(MAX_NAME_WIDTH_WITH_SHAPES)
        } else {
            name.width(NAME_WIDTH).shorten_to(NAME_WIDTH)
        },
        Column::right("A").width(11),
        Column::right("B").width(11),
        Column::right(phrase("change")).width(12),
        Column::left("").gap(2),
    ]);
    for change in rows {
        table.push(cells(change, section));
    }
    table
}
