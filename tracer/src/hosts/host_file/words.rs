//! Splits the lines of a host file into words.

use crate::hosts::host_patterns::is_number;

/// The characters that can separate the columns of a table, the most likely first.
pub const DELIMITERS: [u8; 4] = *b"\t;,|";
/// Besides white space, these characters separate the words of a list.
const SEPARATORS: &str = ",;|\"'，；、";
/// What a spreadsheet calls its row of totals.
const TOTALS: [&str; 6] = ["total", "totals", "grandtotal", "sum", "合计", "总计"];

/// A line that is neither empty nor a comment, without any comment at its end.
pub struct Line<'a> {
    /// Counted from 1.
    pub number: usize,
    pub text: &'a str,
}

/// The words of a line. A comma inside a pattern's brackets does not end a word.
pub fn words(line: &str) -> Vec<&str> {
    let mut is_in_brackets = false;
    let is_separator = |c: char| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        !is_in_brackets && (c.is_whitespace() || SEPARATORS.contains(c))
    };
    line.split(is_separator).filter(|word| !word.is_empty()).collect()
}

/// A cell in lower case, with only its letters and digits.
pub fn normalised(cell: &str) -> String {
    cell.to_lowercase()
        .chars()
        .filter(|c| c.is_alphanumeric())
        .collect()
}

/// Whether a cell marks its row as the totals of a table.
pub fn is_total(cell: &str) -> bool {
    TOTALS.contains(&&*normalised(cell))
}

/// The words of a line, sorted into bare numbers and the rest.
pub struct LineWords<'a> {
    pub counts: Vec<&'a str>,
    pub names: Vec<&'a str>,
}

impl<'a> LineWords<'a> {
    /// Settings such as `slots=8`, and all that follows them, are left out.
    pub fn of(line: &'a str) -> Self {
        let words = words(line);
        let is_setting = |index: &usize| {
            words[*index].contains('=') || words.get(index + 1).is_some_and(|next| next.starts_with('='))
        };
        let before_settings = &words[..(1..words.len()).find(is_setting).unwrap_or(words.len())];
        let (counts, names) = before_settings.iter().partition(|word| is_number(word));
        Self { counts, names }
    }
}
