//! Takes values out of a line.

use std::str::FromStr;

use jiff::civil::DateTime;
use jiff::tz::Offset;

use crate::model::Name;
use crate::model::logs::{Event, LogLine, LogTime, Symptom};

/// A regular expression that is compiled at its first use.
macro_rules! regex {
    ($pattern:expr) => {{
        static REGEX: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($pattern).expect("the pattern is valid"));
        &*REGEX
    }};
}
pub(super) use regex;

/// How much of a line is kept as evidence.
const MAX_KEPT_BYTES: usize = 700;
/// A larger rank or size is damage, or HCCL's word for none, which is 4294967295.
pub const MAX_RANKS: u32 = 200_000;

/// A line while it is being read.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub file: &'a Name,
    pub number: u64,
    /// The whole line.
    pub text: &'a str,
    /// The line without what launchers and loggers put in front.
    pub body: &'a str,
    pub time: Option<LogTime>,
}

impl Line<'_> {
    pub fn kept(&self) -> LogLine {
        LogLine {
            file: self.file.clone(),
            line: self.number,
            text: cut(self.text),
        }
    }

    pub fn symptom(&self, event: Event) -> Symptom {
        Symptom {
            event,
            line: self.kept(),
            detail: None,
            time: self.time,
            is_outlived: false,
        }
    }
}

/// As much of a text as is kept.
pub fn cut(text: &str) -> Name {
    text[..text.floor_char_boundary(MAX_KEPT_BYTES)].trim_end().into()
}

/// The text after the first `key` that does not continue a word. So `rank[` does not find `subrank[`.
pub fn after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let starts_word = |start: &usize| !text[..*start].ends_with(|last: char| last.is_ascii_alphanumeric());
    let start = memchr::memmem::find_iter(text.as_bytes(), key).find(starts_word)?;
    Some(&text[start + key.len()..])
}

/// The value after the first of these keys that the text has. It ends at a bracket, a comma or a space.
pub fn value<'a>(text: &'a str, keys: &[&str]) -> Option<&'a str> {
    let rest = keys.iter().find_map(|key| after(text, key))?;
    let rest = rest.trim_start_matches([' ', '[']);
    // A line that is cut off inside a value gives no value.
    let end = rest.find([']', ',', ' ', ')'])?;
    Some(&rest[..end]).filter(|value| !value.is_empty())
}

/// The whole number after the first of these keys that the text has.
pub fn number<T: FromStr>(text: &str, keys: &[&str]) -> Option<T> {
    let rest = keys.iter().find_map(|key| after(text, key))?;
    let rest = rest.trim_start_matches([' ', '[']);
    let end = rest.find(|character: char| !character.is_ascii_digit())?;
    rest[..end].parse().ok()
}

/// Like [`number`], for a rank, a size or a device.
pub fn rank(text: &str, keys: &[&str]) -> Option<u32> {
    number(text, keys).filter(|rank| *rank <= MAX_RANKS)
}

/// A rank that a regular expression has captured.
pub fn captured_rank(capture: Option<regex::Match>) -> Option<u32> {
    captured(capture).filter(|rank| *rank <= MAX_RANKS)
}

/// A number that a regular expression has captured.
pub fn captured<T: FromStr>(capture: Option<regex::Match>) -> Option<T> {
    capture?.as_str().parse().ok()
}

/// An address without the `%NIC` that HCCL appends.
pub fn address<'a>(text: &'a str, keys: &[&str]) -> Option<&'a str> {
    let address = value(text, keys)?.split('%').next()?;
    Some(address).filter(|address| !["", "0.0.0.0", "::"].contains(address))
}

/// The time at the start of a text such as `2025-06-19-09:28:34`, whatever its separators are.
pub fn time(text: &str) -> Option<LogTime> {
    let part = |start: usize| text.get(start..start + 2)?.parse::<i8>().ok();
    let year = text.get(..4)?.parse().ok()?;
    let time = DateTime::new(year, part(5)?, part(8)?, part(11)?, part(14)?, part(17)?, 0).ok()?;
    Some(Offset::UTC.to_timestamp(time).ok()?.as_second())
}
