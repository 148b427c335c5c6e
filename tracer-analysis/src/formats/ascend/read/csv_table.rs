//! Reads a CSV file of the vendor's, as the profiler wrote it or as a spreadsheet saved it again.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use csv::{Position, Reader, ReaderBuilder, StringRecord};

use crate::formats::ascend::names::known_value;
use crate::formats::content::bad_copy;
use crate::formats::microseconds;
use crate::model::text::unescape_formula;
use crate::model::{Diagnose, Diagnostic, Time};

/// How many lines of titles may stand above the header.
const MAX_TITLE_LINES: u64 = 20;
const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
const LINE_ENDS: [char; 2] = ['\n', '\r'];
/// DOS ended a file with this character.
const DOS_END_OF_FILE: &str = "\x1a";
/// An error quotes at most this many characters of a cell.
const MAX_QUOTED_CHARACTERS: usize = 40;
/// The labels of the rows that a spreadsheet's user adds.
const SUMMARY_LABELS: [&str; 12] = [
    "total",
    "totals",
    "grand total",
    "sum",
    "average",
    "mean",
    "max",
    "min",
    "合计",
    "总计",
    "汇总",
    "平均",
];

/// A cursor over the rows of a table. A column is asked for by its key: the lowercase letters and digits of its name.
///
/// Most methods take an optional column, and give `None` for a column that the table does not have.
pub struct CsvTable<'a> {
    reader: Reader<&'a [u8]>,
    header: Vec<ColumnName>,
    header_bytes: usize,
    title_lines: u64,
    /// The file's text from the header on.
    text: &'a str,
    has_decimal_comma: bool,
    row: StringRecord,
}

struct ColumnName {
    as_written: String,
    key: String,
}

impl<'a> CsvTable<'a> {
    /// Finds the header, which is the first line that has a column with one of `header_keys`.
    pub fn open(text: &'a str, header_keys: &[&str]) -> Option<Self> {
        let mut rest = text;
        for title_lines in 0..MAX_TITLE_LINES {
            let (line, after) = rest.split_at(rest.find(LINE_ENDS).unwrap_or(rest.len()));
            let is_header_with = |delimiter: &u8| {
                line.split(char::from(*delimiter))
                    .any(|cell| header_keys.contains(&column_key(cell).as_str()))
            };
            if let Some(delimiter) = DELIMITERS.into_iter().find(is_header_with) {
                return Self::from_header(rest, delimiter, title_lines);
            }
            rest = after.strip_prefix("\r\n").or(after.strip_prefix(LINE_ENDS))?;
        }
        None
    }

    fn from_header(text: &'a str, delimiter: u8, title_lines: u64) -> Option<Self> {
        let mut reader = ReaderBuilder::new()
            .delimiter(delimiter)
            .flexible(true)
            .from_reader(text.as_bytes());
        let names = reader.headers().ok()?.iter();
        let header = names
            .map(|name| ColumnName {
                as_written: name.trim().into(),
                key: column_key(name),
            })
            .collect();
        Some(Self {
            header_bytes: reader.position().byte() as usize,
            reader,
            header,
            title_lines,
            text,
            has_decimal_comma: delimiter != b',',
            row: StringRecord::new(),
        })
    }

    /// The column with the first of `keys` that the table has.
    pub fn column(&self, keys: &[&str]) -> Option<usize> {
        keys.iter()
            .find_map(|key| self.header.iter().position(|name| name.key == *key))
    }

    /// Like [`Self::column`], but fails with the column's `usual_name` if there is none.
    pub fn required_column(&self, keys: &[&str], usual_name: &str) -> Result<usize> {
        self.column(keys).diagnose(|| missing_column(usual_name))
    }

    /// All columns whose key `meaning_of` knows, each with its meaning.
    pub fn columns<T>(&self, meaning_of: impl Fn(&str) -> Option<T>) -> Vec<(usize, T)> {
        let columns = self.header.iter().enumerate();
        columns
            .filter_map(|(index, name)| Some((index, meaning_of(&name.key)?)))
            .collect()
    }

    /// A column's name as the file has it.
    pub fn name_of(&self, column: usize) -> &str {
        unescape_formula(&self.header[column].as_written)
    }

    /// A cell as the profiler would have written it: with a decimal point, if it is a number with a fraction.
    pub fn plain_cell(&self, column: usize) -> Cow<'_, str> {
        let cell = unescape_formula(self.row.get(column).unwrap_or_default().trim());
        let may_be_fraction = self.has_decimal_comma && !self.header[column].key.ends_with("shapes");
        match self
            .number(Some(column))
            .filter(|_| may_be_fraction && cell.contains([',', '%']))
        {
            Some(number) => number.to_string().into(),
            None => cell.into(),
        }
    }

    /// Moves to the next row that holds anything. Returns `false` at the end.
    pub fn advance(&mut self) -> Result<bool> {
        while self.reader.read_record(&mut self.row)? {
            let is_blank = self
                .row
                .iter()
                .all(|cell| matches!(cell.trim_ascii(), "" | DOS_END_OF_FILE));
            if !is_blank {
                self.check_row()?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn check_row(&self) -> Result<()> {
        ensure!(
            memchr::memchr(0, self.row.as_slice().as_bytes()).is_none(),
            bad_copy(format!(
                "it is damaged: line {} has zeros in place of text",
                self.line()
            ))
        );
        ensure!(
            !self.is_row_cut_off(),
            bad_copy(format!("it is cut off in line {}", self.line()))
        );
        let mut extra_cells = self.row.iter().skip(self.header.len());
        ensure!(
            extra_cells.all(|cell| cell.trim_ascii().is_empty()),
            Diagnostic::new(format!("line {} has more cells than the header", self.line()))
                .with_advice("Save it again with its cells in quotes.")
        );
        Ok(())
    }

    /// A last row was cut off if it lacks both cells and its line's end.
    fn is_row_cut_off(&self) -> bool {
        let is_last_row = self.reader.position().byte() == self.text.len() as u64;
        let mut absent_columns = self.header.iter().skip(self.row.len());
        is_last_row
            && !self.text.ends_with(LINE_ENDS)
            && absent_columns.any(|name| !name.as_written.is_empty())
    }

    /// The header as it is written.
    pub fn header_text(&self) -> &'a str {
        &self.text[..self.header_bytes]
    }

    /// The row as it is written. It may begin or end with ends of lines.
    pub fn row_text(&self) -> &'a str {
        let start = self.row.position().map_or(0, Position::byte);
        &self.text[start as usize..self.reader.position().byte() as usize]
    }

    /// The number of the row's line, as an editor shows it.
    pub fn line(&self) -> u64 {
        let Some(position) = self.row.position() else {
            return self.title_lines;
        };
        // The reader's position for a row is before any empty lines, and before the second half of a CRLF.
        let from_position = self.text.bytes().skip(position.byte() as usize);
        let line_ends = from_position.take_while(|byte| b"\r\n".contains(byte));
        let skipped_lines = line_ends.filter(|byte| *byte == b'\n').count() as u64;
        self.title_lines + position.line() + skipped_lines
    }

    /// Whether the row begins like a row of totals or means. A kernel that is called Sum does so too.
    pub fn has_summary_label(&self) -> bool {
        let first_cell = self.row.iter().map(str::trim).find(|cell| !cell.is_empty());
        let label = first_cell.unwrap_or_default().trim_end_matches([':', '：']);
        SUMMARY_LABELS
            .iter()
            .any(|known| known.eq_ignore_ascii_case(label))
    }

    /// A cell's text, unless it is empty or says that there is no value.
    pub fn text(&self, column: Option<usize>) -> Option<&str> {
        known_value(self.row.get(column?)?)
    }

    /// A name as it was before an export made it safe for spreadsheets.
    pub fn name(&self, column: Option<usize>) -> Option<&str> {
        self.text(column).map(unescape_formula)
    }

    /// A size in a column of megabytes, where a cell may name its own unit.
    pub fn bytes(&self, column: usize) -> Result<Option<u64>> {
        let Some(text) = self.text(Some(column)) else {
            return Ok(None);
        };
        let digits = text.trim_end_matches(|character: char| character.is_ascii_alphabetic());
        let number = self.parse_number(digits).filter(|number| *number >= 0.0);
        let (number, unit) = number
            .zip(bytes_in_unit(&text[digits.len()..]))
            .diagnose(|| self.bad_number(column, "megabytes"))?;
        Ok(Some((number * unit as f64) as u64))
    }

    /// A whole number. Spreadsheets write those as `50.0` too.
    pub fn integer<T: TryFrom<i64>>(&self, column: Option<usize>) -> Option<T> {
        let integer = match self.text(column)?.parse() {
            Ok(integer) => integer,
            Err(_) => self.number(column).filter(|number| number.fract() == 0.0)? as i64,
        };
        integer.try_into().ok()
    }

    /// A number. A percentage is given as a fraction.
    pub fn number(&self, column: Option<usize>) -> Option<f64> {
        let text = self.text(column)?;
        match text.strip_suffix('%') {
            Some(percent) => Some(self.parse_number(percent)? / 100.0),
            None => self.parse_number(text),
        }
    }

    /// A number that may also be NaN or infinite.
    pub fn any_float(&self, column: usize) -> Result<f64> {
        let as_written = self.text(Some(column)).and_then(|text| text.parse().ok());
        as_written
            .or_else(|| self.number(Some(column)))
            .diagnose(|| self.bad_number(column, "a number, nan or inf"))
    }

    /// A time or a duration in a column of microseconds.
    pub fn time(&self, column: usize) -> Result<Time> {
        let text = self.text(Some(column)).unwrap_or_default();
        microseconds::parse(text)
            .or_else(|| microseconds::parse(&self.without_locale(text)?))
            .diagnose(|| self.bad_number(column, "microseconds"))
    }

    fn parse_number(&self, text: &str) -> Option<f64> {
        let number: f64 = text
            .parse()
            .ok()
            .or_else(|| self.without_locale(text)?.parse().ok())?;
        number.is_finite().then_some(number)
    }

    /// The error for a cell that does not hold what `unit` says.
    pub fn bad_number(&self, column: usize, unit: &str) -> Diagnostic {
        let cell = self.text(Some(column)).unwrap_or_default();
        let quoted: String = cell.chars().take(MAX_QUOTED_CHARACTERS).collect();
        let column_name = &self.header[column].as_written;
        Diagnostic::new(format!(
            "line {} has \"{quoted}\" as its {column_name}",
            self.line()
        ))
        .with_advice(format!(
            "It must be {unit}, with a decimal point and no separator of thousands."
        ))
    }

    /// Rewrites a number with a decimal point and no separators. Returns `None` if it could mean two things, as `1,234`.
    fn without_locale(&self, text: &str) -> Option<String> {
        let text = text.replace(
            |character: char| character.is_whitespace() || character == '\'',
            "",
        );
        let commas = text.matches(',').count();
        let points = text.matches('.').count();
        let is_comma_decimal = match (commas, points) {
            (0, _) => points > 1,
            (1, 0) => {
                let (whole, fraction) = text.split_once(',')?;
                let may_separate_thousands = fraction.len() == 3 && whole != "0";
                if may_separate_thousands && !self.has_decimal_comma {
                    return None;
                }
                true
            }
            (_, 0) => false,
            _ => text.rfind(',') > text.rfind('.'),
        };
        if is_comma_decimal {
            Some(text.replace('.', "").replace(',', "."))
        } else {
            Some(text.replace(',', ""))
        }
    }
}

/// The error for a table that lacks a column.
pub fn missing_column(usual_name: &str) -> Diagnostic {
    Diagnostic::new(format!("it has no column {usual_name}"))
        .with_advice("Use the file as the profiler wrote it.")
}

pub fn column_key(name: &str) -> String {
    name.replace(['µ', 'μ'], "u")
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|character| character.to_ascii_lowercase())
        .collect()
}

/// A cell with no unit is in megabytes. `MB` and `MiB` are the same.
fn bytes_in_unit(unit: &str) -> Option<u64> {
    match unit.to_ascii_uppercase().replace('I', "").as_str() {
        "B" => Some(1),
        "KB" => Some(1 << 10),
        "" | "MB" => Some(1 << 20),
        "GB" => Some(1 << 30),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_numbered_as_an_editor_shows_them() {
        for line_end in ["\n", "\r\n"] {
            let text = ["title", "Name,Time", "a,1", "", "b,2", ""].join(line_end);
            let mut table = CsvTable::open(&text, &["name"]).unwrap();
            let mut lines = Vec::new();
            while table.advance().unwrap() {
                lines.push(table.line());
            }
            assert_eq!(lines, [3, 5], "{line_end:?}");
        }
    }

    #[test]
    fn a_locales_separators_are_understood_where_they_can_mean_only_one_thing() {
        let table = CsvTable::open("Name,Time", &["name"]).unwrap();
        for (text, number) in [
            ("1,5", 1.5),
            ("0,125", 0.125),
            ("1.234,5", 1234.5),
            ("1,234.5", 1234.5),
            ("1'234", 1234.0),
        ] {
            assert_eq!(table.parse_number(text), Some(number), "{text}");
        }
        assert_eq!(table.parse_number("1,234"), None);
    }

    #[test]
    fn a_bad_number_has_its_advice_apart_from_its_cause() {
        let mut table = CsvTable::open("Name,Time\na,soon\n", &["name"]).unwrap();
        table.advance().unwrap();
        let diagnostic = Diagnostic::of(&table.time(1).unwrap_err());
        assert_eq!(diagnostic.text, "line 2 has \"soon\" as its Time");
        assert!(diagnostic.advice.unwrap().starts_with("It must be microseconds"));
    }
}
