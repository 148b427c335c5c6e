//! The job's shape in a terminal.

use std::cmp::Reverse;

use super::sentences;
use crate::analysis::{Matrix, Shape};
use crate::model::language::{phrase, tr};
use crate::model::quantity::size;
use crate::model::text::wrap;
use crate::render::table::{Column, Table};

/// A matrix of more ranks is shown as its heaviest pairs.
const MAX_GRID_RANKS: usize = 8;
const GRID_UNITS: [&str; 4] = ["bytes", "KiB", "MiB", "GiB"];
/// The grid's unit is the smallest in which no cell is above this.
const MAX_GRID_VALUE: f64 = 9999.0;

/// The layout and the MFU, and an empty line. There is nothing if neither is known.
pub fn summary_lines(shape: &Shape, width: usize) -> Vec<String> {
    let known = [
        sentences::layout(&shape.layout),
        shape.mfu.as_ref().map(sentences::mfu),
    ];
    let mut lines: Vec<String> = known
        .iter()
        .flatten()
        .map(|text| wrap(text, 0, 2, width))
        .collect();
    if !lines.is_empty() {
        lines.push(String::new());
    }
    lines
}

/// The matrix as a grid or as its `top` heaviest pairs, and an empty line. There is nothing if `top` is 0.
pub fn matrix_lines(shape: &Shape, top: usize, width: usize) -> Vec<String> {
    let Some(matrix) = shape.matrix.as_ref().filter(|_| top > 0) else {
        return Vec::new();
    };
    let blocks = matrix.blocks();
    let mut lines = if blocks.len() <= MAX_GRID_RANKS {
        grid(matrix, &blocks)
    } else {
        heaviest_pairs(matrix, top)
    };
    lines.push(wrap(&sentences::matrix_origin(matrix), 0, 0, width));
    lines.push(String::new());
    lines
}

fn grid(matrix: &Matrix, blocks: &[u32]) -> Vec<String> {
    let largest = matrix.cells.iter().map(|cell| cell.bytes).max().unwrap_or(0);
    let in_unit = |bytes: u64, unit: usize| bytes as f64 / 1024_f64.powi(unit as i32);
    let unit = (0..GRID_UNITS.len())
        .find(|unit| in_unit(largest, *unit) <= MAX_GRID_VALUE)
        .unwrap_or(GRID_UNITS.len() - 1);

    let receivers = blocks.iter().map(|to| {
        let title = tr!("to {block}", block = sentences::block(matrix, *to));
        Column::right(title).min_width(7).gap(1)
    });
    let mut table = Table::new([Column::left(phrase("from"))].into_iter().chain(receivers));
    for senders_cells in matrix.cells.chunk_by(|one, next| one.from == next.from) {
        let from = senders_cells[0].from;
        let cells = blocks.iter().map(|to| match matrix.bytes(from, *to) {
            0 => "-".into(),
            bytes => format!("{:.1}", in_unit(bytes, unit)),
        });
        table.push([sentences::block(matrix, from)].into_iter().chain(cells));
    }
    let mut lines = vec![tr!(
        "sent between ranks in a step, in {grid_units}",
        grid_units = GRID_UNITS[unit]
    )];
    lines.extend(table.lines());
    lines
}

fn heaviest_pairs(matrix: &Matrix, top: usize) -> Vec<String> {
    let mut cells = matrix.cells.clone();
    cells.sort_by_key(|cell| Reverse(cell.bytes));
    let mut table = Table::new([
        Column::left(phrase("sent between ranks in a step")).min_width(30),
        Column::right(phrase("bytes")).min_width(11),
    ]);
    for cell in cells.iter().take(top) {
        let [from, to] = [cell.from, cell.to].map(|first| sentences::block(matrix, first));
        table.push([tr!("from {from} to {to}", from, to), size(cell.bytes)]);
    }
    if cells.len() > top {
        table.push_line(tr!(
            "({number} more: use --html or --json)",
            number = cells.len() - top
        ));
    }
    table.lines()
}
