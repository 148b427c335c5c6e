//! The job's shape on the page, with the communication matrix as a heat map.

use maud::{Markup, html};

use super::sentences;
use crate::analysis::{Matrix, Shape};
use crate::model::language::phrase;
use crate::model::quantity::size;

/// With more ranks than this, neighbours share a row and a column.
const MAX_BLOCKS: usize = 64;
const MAX_LABELS: usize = 16;
/// A map of up to this many columns has room for the sizes in its cells.
const MAX_WIDE_COLUMNS: usize = 8;
/// The shade of the lightest traffic, in percent, which must differ from no traffic.
const MIN_SHADE: f64 = 12.0;

/// The section "The job's shape", or nothing if nothing is known.
pub fn section(shape: &Shape) -> Markup {
    let layout = sentences::layout(&shape.layout);
    html! {
        @if layout.is_some() || shape.mfu.is_some() || shape.matrix.is_some() {
            section #shape {
                h2 { (phrase("The job's shape")) }
                @if let Some(layout) = layout { p { (layout) } }
                @if let Some(mfu) = &shape.mfu { p { (sentences::mfu(mfu)) } }
                @if let Some(matrix) = &shape.matrix { (heat_map(&matrix.coarsened(MAX_BLOCKS))) }
            }
        }
    }
}

fn heat_map(matrix: &Matrix) -> Markup {
    let blocks = matrix.blocks();
    let largest = matrix.cells.iter().map(|cell| cell.bytes).max().unwrap_or(1);
    let label_interval = blocks.len().div_ceil(MAX_LABELS).next_power_of_two();
    let is_wide = blocks.len() <= MAX_WIDE_COLUMNS;
    let rows = matrix.cells.chunk_by(|one, next| one.from == next.from);
    html! {
        p .aside {
            (phrase("A cell is what the row's rank sends to the column's rank in a step. "))
            @if matrix.ranks_per_block > 1 {
                (phrase("Each row and each column is the sum of ")) (matrix.ranks_per_block) (phrase(" ranks. "))
            }
            (sentences::matrix_origin(matrix))
            span .scale { "0" i {} (size(largest)) }
        }
        div .band .matrix .wide[is_wide] style={ "--columns:" (blocks.len()) } {
            span .label { (phrase("to rank")) }
            @for (index, to) in blocks.iter().enumerate() {
                span .tick { @if index % label_interval == 0 { (to) } }
            }
            @for (index, from) in rows.map(|cells| cells[0].from).enumerate() {
                span .label { @if index % label_interval == 0 { (phrase("from rank ")) (from) } }
                @for &to in &blocks { (cell(matrix, from, to, largest, is_wide)) }
            }
        }
    }
}

fn cell(matrix: &Matrix, from: u32, to: u32, largest: u64, shows_size: bool) -> Markup {
    let bytes = matrix.bytes(from, to);
    let shade = (MIN_SHADE + (100.0 - MIN_SHADE) * bytes as f64 / largest as f64).round();
    let [from, to] = [from, to].map(|first| sentences::block(matrix, first));
    html! {
        @if bytes == 0 {
            b {}
        } @else {
            b .dark[shade > 65.0] style={ "--shade:" (shade) "%" } title={ (phrase("from ")) (from) (phrase(" to ")) (to) ": " (size(bytes)) } {
                @if shows_size { (size(bytes)) }
            }
        }
    }
}
