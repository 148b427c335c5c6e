//! What a report shows of an inference server. The terminal and the page have the same tables.

mod chart;
pub mod monitor;
mod tables;

use maud::{Markup, html};

use super::table::{Column, Table};
use crate::analysis::{RankSummary, Serving};
use crate::model::text::wrap;

/// The tables as text, with at most `top` of the slowest steps. Each table ends with an empty line.
pub(super) fn lines(serving: &Serving, top: usize, width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for grid in tables::all(serving, top) {
        let columns = grid.columns.iter().enumerate().map(|(index, title)| match index {
            0 => Column::left(title).min_width(18),
            _ if grid.is_text(index) => Column::left(title).gap(2),
            _ => Column::right(title).min_width(8).gap(2),
        });
        let mut table = Table::new(columns);
        for row in &grid.rows {
            table.push(row);
        }
        lines.extend(table.lines());
        lines.extend(grid.note.map(|note| wrap(&note, 0, 0, width)));
        lines.push(String::new());
    }
    lines
}

/// The chart of all steps, and the tables.
pub(super) fn sections(serving: &Serving, ranks: &[RankSummary], top: usize) -> Markup {
    html! {
        (chart::section(serving, ranks))
        @for grid in tables::all(serving, top) {
            section .serving {
                h2 { (grid.title) }
                @if let Some(note) = &grid.note { p .aside { (note) } }
                table {
                    tr { @for (index, title) in grid.columns.iter().enumerate() { th .text[grid.is_text(index)] { (title) } } }
                    @for row in &grid.rows {
                        tr { @for (index, cell) in row.iter().enumerate() { td .text[grid.is_text(index)] { (cell) } } }
                    }
                }
            }
        }
    }
}
