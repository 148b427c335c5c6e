//! The kernel table of a large timeline. Its rows wait in a temporary file, and are read for one part at a time.

use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::Result;

use super::kernel_table;
use crate::formats::content::{read_text, text_of};
use crate::formats::draft::{Detail, Draft};
use crate::formats::shared_file::SharedFile;
use crate::model::{Diagnose, Diagnostic, Rank, Time};

/// A table whose rows have been checked, and sorted by their starts.
pub struct SortedTable {
    header: String,
    detail: Detail,
    /// The text of the rows.
    file: SharedFile,
    starts: Vec<Time>,
    /// Where each row begins in the file, and where the last one ends.
    offsets: Vec<u64>,
}

struct RowText<'a> {
    start: Time,
    text: &'a str,
}

impl SortedTable {
    /// What the table says about the chip goes to `rank`. `detail` applies when the rows are read again.
    pub fn open(path: &Path, detail: Detail, rank: &mut Rank) -> Result<Self> {
        let text = read_text(path)?;
        let mut table = kernel_table::open(&text)?;
        let mut rows = Vec::new();
        kernel_table::read_rows(&mut table, Detail::ForAnalysis, rank, |row, text| {
            let start = row.slice.start;
            rows.push(RowText { start, text });
        })?;
        rows.sort_by_key(|row| row.start);
        Self::write(table.header_text(), &rows, detail).diagnose(Diagnostic::no_temporary_file)
    }

    fn write(header: &str, rows: &[RowText], detail: Detail) -> io::Result<Self> {
        let mut file = BufWriter::new(tempfile::tempfile()?);
        let mut offsets = vec![0];
        let mut length = 0;
        for row in rows {
            writeln!(file, "{}", row.text)?;
            length += row.text.len() as u64 + 1;
            offsets.push(length);
        }
        Ok(Self {
            header: format!("{header}\n"),
            detail,
            file: SharedFile::new(file.into_inner()?),
            starts: rows.iter().map(|row| row.start).collect(),
            offsets,
        })
    }

    /// Adds a slice to the draft for each row that starts at these times.
    pub fn read(&self, times: &Range<Time>, draft: &mut Draft) -> Result<()> {
        let offset_at = |time| self.offsets[self.starts.partition_point(|start| *start < time)];
        let bytes = offset_at(times.start)..offset_at(times.end);
        if bytes.is_empty() {
            return Ok(());
        }
        let mut text = self.header.clone().into_bytes();
        self.file
            .append_to(&mut text, bytes.start, bytes.end - bytes.start)?;
        kernel_table::read_from_text(&text_of(text), self.detail, draft)
    }
}
