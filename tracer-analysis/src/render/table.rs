//! A table of text with aligned columns.
//!
//! Widths are in terminal columns, of which a Chinese character takes two.

use unicode_width::UnicodeWidthStr;

use crate::model::text::{printable, shorten};

/// The title and the layout of one column of a [`Table`].
///
/// Unless [`Column::width`] says otherwise, a column is as wide as its widest cell.
#[derive(Clone, Debug)]
pub struct Column {
    title: String,
    alignment: Alignment,
    min_width: usize,
    /// Whether one wide cell makes the column wider in all rows.
    grows: bool,
    max_cell_width: usize,
    gap: usize,
}

#[derive(Clone, Copy, Debug)]
enum Alignment {
    Left,
    Right,
}

/// Rows of text under a line of titles. A table whose titles are all empty has no such line.
///
/// Cells are made [`printable`], so they may hold text from a job or a file. No line ends in padding.
#[derive(Clone, Debug)]
pub struct Table {
    columns: Vec<Column>,
    rows: Vec<TableRow>,
}

#[derive(Clone, Debug)]
enum TableRow {
    Cells(Vec<String>),
    /// Text that ignores the columns.
    Line(String),
}

impl Column {
    /// A column whose cells start at its left edge.
    pub fn left(title: impl AsRef<str>) -> Self {
        Self {
            title: printable(title.as_ref()),
            alignment: Alignment::Left,
            min_width: 0,
            grows: true,
            max_cell_width: usize::MAX,
            gap: 0,
        }
    }

    /// A column whose cells end at its right edge.
    pub fn right(title: impl AsRef<str>) -> Self {
        Self {
            alignment: Alignment::Right,
            ..Self::left(title)
        }
    }

    /// Makes the column at least this wide. A wider cell makes it wider in all rows.
    pub fn min_width(self, min_width: usize) -> Self {
        Self { min_width, ..self }
    }

    /// Makes the column this wide, like `{:width$}`. A wider cell moves only the rest of its own row.
    pub fn width(self, width: usize) -> Self {
        Self {
            min_width: width,
            grows: false,
            ..self
        }
    }

    /// Applies [`shorten`] to every cell that is wider than this, but not to the title.
    pub fn shorten_to(self, max_cell_width: usize) -> Self {
        Self {
            max_cell_width,
            ..self
        }
    }

    /// Puts this many spaces before the column. The default is none.
    pub fn gap(self, gap: usize) -> Self {
        Self { gap, ..self }
    }
}

impl Table {
    /// A table with no rows yet.
    pub fn new(columns: impl IntoIterator<Item = Column>) -> Self {
        Self {
            columns: columns.into_iter().collect(),
            rows: Vec::new(),
        }
    }

    /// Adds a row. It may have fewer cells than the table has columns.
    pub fn push(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        let cells = cells
            .into_iter()
            .zip(&self.columns)
            .map(|(cell, column)| shorten(&printable(cell.as_ref()), column.max_cell_width));
        self.rows.push(TableRow::Cells(cells.collect()));
    }

    /// Adds a row that ignores the columns, such as a subheading or a note.
    pub fn push_line(&mut self, text: impl AsRef<str>) {
        self.rows.push(TableRow::Line(printable(text.as_ref())));
    }

    /// Whether the table has no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Keeps only `max_rows` rows: the first and the last ones. `note` gets the number of rows that
    /// were removed, and gives the line that replaces them.
    pub fn elide_middle(&mut self, max_rows: usize, note: impl FnOnce(usize) -> String) {
        let hidden = self.rows.len().saturating_sub(max_rows);
        if hidden > 0 {
            let start = max_rows.div_ceil(2);
            self.rows
                .splice(start..start + hidden, [TableRow::Line(note(hidden))]);
        }
    }

    /// The titles and the rows, one string for each line, with no newlines.
    pub fn lines(&self) -> Vec<String> {
        let widths: Vec<usize> = (0..self.columns.len())
            .map(|index| self.column_width(index))
            .collect();
        let mut lines = Vec::with_capacity(self.rows.len() + 1);
        if self.columns.iter().any(|column| !column.title.is_empty()) {
            let titles = self.columns.iter().map(|column| &column.title);
            lines.push(self.align(titles, &widths));
        }
        for row in &self.rows {
            lines.push(match row {
                TableRow::Cells(cells) => self.align(cells.iter(), &widths),
                TableRow::Line(text) => text.clone(),
            });
        }
        lines
    }

    /// The lines and an empty one after them, or nothing at all if the table has no rows.
    pub fn paragraph(&self) -> Vec<String> {
        if self.is_empty() {
            return Vec::new();
        }
        let mut lines = self.lines();
        lines.push(String::new());
        lines
    }

    fn column_width(&self, index: usize) -> usize {
        let column = &self.columns[index];
        if !column.grows {
            return column.min_width;
        }
        let cells = self.rows.iter().filter_map(|row| match row {
            TableRow::Cells(cells) => cells.get(index),
            TableRow::Line(_) => None,
        });
        cells
            .chain([&column.title])
            .map(|cell| cell.width())
            .fold(column.min_width, usize::max)
    }

    fn align<'a>(&self, cells: impl Iterator<Item = &'a String>, widths: &[usize]) -> String {
        let mut line = String::new();
        // Spaces are written only once text follows them.
        let mut pending_spaces = 0;
        for ((cell, column), width) in cells.zip(&self.columns).zip(widths) {
            let padding = width.saturating_sub(cell.width());
            let padding_before = match column.alignment {
                Alignment::Left => 0,
                Alignment::Right => padding,
            };
            pending_spaces += column.gap + padding_before;
            if !cell.is_empty() {
                line.extend(std::iter::repeat_n(' ', pending_spaces));
                line.push_str(cell);
                pending_spaces = 0;
            }
            pending_spaces += padding - padding_before;
        }
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chinese_character_takes_two_columns() {
        let mut table = Table::new([Column::left("host"), Column::right("pid").gap(2)]);
        table.push(["训练节点", "7"]);
        table.push(["node1", "12345"]);
        assert_eq!(
            table.lines(),
            ["host        pid", "训练节点      7", "node1     12345"]
        );
    }

    #[test]
    fn a_wide_cell_widens_all_rows_unless_the_width_is_fixed() {
        let lines = |first: Column| {
            let mut table = Table::new([first, Column::left("b")]);
            table.push(["wider", "1"]);
            table.lines()
        };
        assert_eq!(lines(Column::left("a").min_width(3)), ["a    b", "wider1"]);
        assert_eq!(lines(Column::left("a").min_width(6)), ["a     b", "wider 1"]);
        assert_eq!(lines(Column::left("a").width(3)), ["a  b", "wider1"]);
    }

    #[test]
    fn cells_are_escaped_and_shortened_and_no_line_ends_in_padding() {
        let mut table = Table::new([
            Column::left("").width(8).shorten_to(7),
            Column::right("").width(3),
        ]);
        table.push(["矩阵乘法算子", "1"]);
        table.push(["a\nb", ""]);
        assert_eq!(table.lines(), ["矩…子     1", "a\\nb"]);
    }

    #[test]
    fn eliding_keeps_the_first_and_the_last_rows() {
        let mut table = Table::new([Column::left("step")]);
        for step in 0..7 {
            table.push([step.to_string()]);
        }
        table.elide_middle(7, |hidden| format!("({hidden} more)"));
        table.elide_middle(4, |hidden| format!("({hidden} more)"));
        assert_eq!(table.lines(), ["step", "0", "1", "(3 more)", "5", "6"]);
    }
}
