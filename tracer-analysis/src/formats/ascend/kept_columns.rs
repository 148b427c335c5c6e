//! The columns of an imported kernel table that the model has no place for. A kernel keeps them for an export.

use crate::model::{Name, Rank, Slice, key};

const SEPARATOR: char = '|';

/// Finds the cells that a rank's kernels have kept.
pub struct KeptColumns {
    /// As the imported table wrote them.
    pub names: Vec<String>,
}

/// The kept cells of one kernel or collective.
pub struct KeptCells<'a> {
    columns: &'a KeptColumns,
    cells: Vec<&'a str>,
}

/// Makes one argument of a row's cells. They take a tenth of the memory that an argument for each would.
pub fn join_cells(cells: impl Iterator<Item = impl AsRef<str>>) -> Name {
    let mut joined = String::new();
    for cell in cells {
        let without_separator = |character| if character == SEPARATOR { '/' } else { character };
        joined.extend(cell.as_ref().chars().map(without_separator));
        joined.push(SEPARATOR);
    }
    joined.pop();
    joined.into()
}

impl KeptColumns {
    pub fn of(rank: &Rank) -> Self {
        let names = rank
            .imported
            .as_ref()
            .map(|imported| imported.table_columns.clone());
        Self {
            names: names.unwrap_or_default(),
        }
    }

    pub fn cells_of<'a>(&'a self, slice: &'a Slice) -> KeptCells<'a> {
        let joined = slice.text(key::TABLE_CELLS).into_iter();
        let mut cells: Vec<&str> = joined.flat_map(|joined| joined.split(SEPARATOR)).collect();
        // Joined captures of one rank may have had different tables.
        if cells.len() != self.names.len() {
            cells.clear();
        }
        KeptCells { columns: self, cells }
    }
}

impl<'a> KeptCells<'a> {
    /// The cell of a column, unless it is empty.
    pub fn get(&self, column: &str) -> Option<&'a str> {
        let index = self
            .columns
            .names
            .iter()
            .position(|name| name.eq_ignore_ascii_case(column))?;
        self.cells.get(index).copied().filter(|cell| !cell.is_empty())
    }
}
