//! A CSV file of the vendor's, as it wrote it or as a spreadsheet saved it again.

use anyhow::{Context, Result, bail};
use csv::{Reader, ReaderBuilder, StringRecord};

use crate::formats::ascend::names::known;
use crate::formats::import::bytes::COPY_AGAIN;
use crate::formats::microseconds;
use crate::model::text::from_inert;
use crate::model::{Diagnostic, Time};

/// How many lines of titles may stand above the header.
const MAX_TITLE_LINES: usize = 20;
const SUMMARIES: [&str; 12] = [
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

pub struct Table<'a> {
    reader: Reader<&'a [u8]>,
    /// As they are written, and reduced to small letters and digits.
    header: Vec<(String, String)>,
    lines_above: u64,
    /// From the header on.
    text: &'a str,
    has_decimal_comma: bool,
    row: StringRecord,
}

fn reduced(name: &str) -> String {
    name.replace(['µ', 'μ'], "u")
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|c| c.to_ascii_lowercase())
        .collect()
}

impl<'a> Table<'a> {
    /// The header is the first line with one of the `landmarks`, which are reduced names.
    pub fn open(text: &'a str, landmarks: &[&str]) -> Option<Self> {
        let mut rest = text;
        for lines_above in 0..MAX_TITLE_LINES as u64 {
            let (line, after) = rest.split_once(['\n', '\r']).unwrap_or((rest, ""));
            for delimiter in [b',', b';', b'\t', b'|'] {
                if line
                    .split(char::from(delimiter))
                    .any(|cell| landmarks.contains(&&*reduced(cell)))
                {
                    let mut reader = ReaderBuilder::new()
                        .delimiter(delimiter)
                        .flexible(true)
                        .from_reader(rest.as_bytes());
                    let header = reader
                        .headers()
                        .ok()?
                        .iter()
                        .map(|name| (name.trim().into(), reduced(name)))
                        .collect();
                    return Some(Self {
                        reader,
                        header,
                        lines_above,
                        text: rest,
                        has_decimal_comma: delimiter != b',',
                        row: StringRecord::new(),
                    });
                }
            }
            rest = after
                .strip_prefix('\n')
                .filter(|_| rest[line.len()..].starts_with('\r'))
                .unwrap_or(after);
        }
        None
    }

    pub fn column(&self, names: &[&str]) -> Option<usize> {
        names
            .iter()
            .find_map(|name| self.header.iter().position(|(_, reduced)| reduced == name))
    }

    pub fn columns(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<usize> {
        self.header
            .iter()
            .enumerate()
            .filter(|(_, (_, name))| is_wanted(name))
            .map(|(index, _)| index)
            .collect()
    }

    /// Moves to the next row that holds anything. A last row that lacks cells and its line's end was cut off.
    pub fn advance(&mut self) -> Result<bool> {
        while self.reader.read_record(&mut self.row)? {
            if memchr::memchr(0, self.row.as_slice().as_bytes()).is_some() {
                bail!(
                    Diagnostic::new(format!(
                        "it is damaged: line {} has zeros in place of text",
                        self.line()
                    ))
                    .with_advice(COPY_AGAIN)
                );
            }
            // DOS ended a file with this character.
            if self
                .row
                .iter()
                .all(|cell| matches!(cell.trim_ascii(), "" | "\x1a"))
            {
                continue;
            }
            let named = self
                .header
                .iter()
                .rposition(|(name, _)| !name.is_empty())
                .map_or(0, |last| last + 1);
            let is_last = self.reader.position().byte() == self.text.len() as u64;
            if self.row.len() < named && is_last && !self.text.ends_with(['\n', '\r']) {
                bail!(
                    Diagnostic::new(format!("it is cut off in line {}", self.line())).with_advice(COPY_AGAIN)
                );
            }
            if self
                .row
                .iter()
                .skip(self.header.len())
                .any(|cell| !cell.trim_ascii().is_empty())
            {
                bail!(
                    Diagnostic::new(format!("line {} has more cells than the header", self.line()))
                        .with_advice("Save it again with its cells in quotes.")
                );
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// The reader's place for a row is before any empty lines, and before the second half of a CRLF.
    pub fn line(&self) -> u64 {
        let Some(place) = self.row.position() else {
            return self.lines_above;
        };
        let ends = self
            .text
            .bytes()
            .skip(place.byte() as usize)
            .take_while(|it| b"\r\n".contains(it));
        self.lines_above + place.line() + ends.filter(|it| *it == b'\n').count() as u64
    }

    pub fn text(&self, column: Option<usize>) -> Option<&str> {
        known(self.row.get(column?)?)
    }

    /// As it was before an export made it safe for spreadsheets.
    pub fn name(&self, column: Option<usize>) -> Option<&str> {
        self.text(column).map(from_inert)
    }

    /// Whether it is a row of totals or means, such as a spreadsheet's user adds. A kernel may be called Sum, but it
    /// has a `time`.
    pub fn is_summary(&self, time: Option<usize>) -> bool {
        let label = self
            .row
            .iter()
            .map(str::trim)
            .find(|cell| !cell.is_empty())
            .unwrap_or_default();
        let label = label.trim_end_matches([':', '：']);
        SUMMARIES.iter().any(|it| it.eq_ignore_ascii_case(label))
            && time.is_none_or(|it| self.time(it).is_err())
    }

    /// A size in a column of megabytes, where a cell may name its own unit.
    pub fn bytes(&self, column: Option<usize>) -> Result<Option<u64>> {
        let Some((column, text)) = column.zip(self.text(column)) else {
            return Ok(None);
        };
        let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = match &*text[digits.len()..].to_ascii_uppercase().replace('I', "") {
            "B" => Some(1u64),
            "KB" => Some(1 << 10),
            "" | "MB" => Some(1 << 20),
            "GB" => Some(1 << 30),
            _ => None,
        };
        let size = self
            .parse(digits)
            .filter(|it| *it >= 0.0)
            .zip(unit)
            .map(|(number, unit)| (number * unit as f64) as u64);
        size.map(Some)
            .with_context(|| self.complaint(column, "megabytes"))
    }

    /// Spreadsheets write whole numbers as `50.0` too.
    pub fn whole<T: TryFrom<i64>>(&self, column: Option<usize>) -> Option<T> {
        let text = self.text(column)?;
        let number = text.parse().ok().or_else(|| {
            self.number(column)
                .filter(|it| it.fract() == 0.0)
                .map(|it| it as i64)
        });
        number?.try_into().ok()
    }

    pub fn number(&self, column: Option<usize>) -> Option<f64> {
        let text = self.text(column)?;
        text.strip_suffix('%')
            .map_or_else(|| self.parse(text), |percent| Some(self.parse(percent)? / 100.0))
    }

    fn parse(&self, text: &str) -> Option<f64> {
        text.parse()
            .ok()
            .or_else(|| self.plain(text)?.parse().ok())
            .filter(|it: &f64| it.is_finite())
    }

    pub fn time(&self, column: usize) -> Result<Time> {
        let text = self.text(Some(column)).unwrap_or_default();
        microseconds::parse(text)
            .or_else(|| microseconds::parse(&self.plain(text)?))
            .with_context(|| self.complaint(column, "microseconds"))
    }

    fn complaint(&self, column: usize, unit: &str) -> String {
        let shown: String = self
            .text(Some(column))
            .unwrap_or_default()
            .chars()
            .take(40)
            .collect();
        format!(
            "line {} has \"{shown}\" as its {}\nIt must be {unit}, with a decimal point and no separator of thousands.",
            self.line(),
            self.header[column].0
        )
    }

    /// Takes out a locale's separators, where they leave no doubt.
    fn plain(&self, text: &str) -> Option<String> {
        let text: String = text
            .trim_start_matches('\'')
            .chars()
            .filter(|c| !c.is_whitespace() && *c != '\'')
            .collect();
        let count = |mark| text.matches(mark).count();
        let decimal = match (count(','), count('.')) {
            (0, ..=1) => '.',
            (0, _) => ',',
            (1, 0)
                if self.has_decimal_comma
                    || text.rsplit(',').next()?.len() != 3
                    || text.starts_with("0,") =>
            {
                ','
            }
            (1, 0) => return None,
            (_, 0) => '.',
            _ => text.chars().rfind(|c| matches!(c, ',' | '.'))?,
        };
        Some(
            text.replace(if decimal == ',' { '.' } else { ',' }, "")
                .replace(',', "."),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_numbered_as_an_editor_shows_them() {
        for end in ["\n", "\r\n"] {
            let text = ["title", "Name,Time", "a,1", "", "b,2", ""].join(end);
            let mut table = Table::open(&text, &["name"]).unwrap();
            let lines: Vec<u64> =
                std::iter::from_fn(|| table.advance().unwrap().then(|| table.line())).collect();
            assert_eq!(lines, [3, 5], "{end:?}");
        }
    }
}
