//! Takes one JSON value after another from a file, and holds only a piece of the file in memory.

use std::io::Read;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use crate::formats::content::bad_copy;

const READ_BYTES: u64 = 1 << 20;
/// The limit on the size of one event.
const MAX_VALUE_BYTES: usize = 64 << 20;

/// A position in a file of JSON.
pub struct JsonStream<R> {
    input: R,
    /// Each byte that is not valid UTF-8 is a question mark here, so that offsets stay those of the file.
    text: String,
    /// The offset in the file at which `text` starts.
    text_offset: u64,
    /// The position in `text`.
    position: usize,
    /// The first bytes of a character whose last have not been read yet.
    undecoded: Vec<u8>,
}

/// A value that has been parsed, with its text.
pub struct Parsed<'a, T> {
    pub value: T,
    pub text: &'a str,
}

/// Parses the value at the start of `text`. Returns `None` if the text ends first.
pub fn parse_first<'a, T: Deserialize<'a>>(text: &'a str) -> serde_json::Result<Option<Parsed<'a, T>>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    match values.next() {
        Some(Ok(value)) => Ok(Some(Parsed {
            value,
            text: &text[..values.byte_offset()],
        })),
        Some(Err(error)) if !error.is_eof() => Err(error),
        _ => Ok(None),
    }
}

impl<R: Read> JsonStream<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            text: String::new(),
            text_offset: 0,
            position: 0,
            undecoded: Vec::new(),
        }
    }

    /// The position as an offset in the file.
    pub fn offset(&self) -> u64 {
        self.text_offset + self.position as u64
    }

    /// Passes white space, commas and colons, and returns the character after them. Returns `None` at the file's end.
    pub fn peek(&mut self) -> Result<Option<char>> {
        loop {
            let is_separator =
                |character| matches!(character, ' ' | ',' | '\n' | '\r' | '\t' | ':' | '\u{feff}');
            let rest = self.text[self.position..].trim_start_matches(is_separator);
            self.position = self.text.len() - rest.len();
            if let Some(character) = rest.chars().next() {
                return Ok(Some(character));
            }
            if !self.read_more()? {
                return Ok(None);
            }
        }
    }

    /// Passes the bracket that [`Self::peek`] has returned.
    pub fn pass_bracket(&mut self) {
        self.position += 1;
    }

    /// Passes the next value, and returns whether it was whole.
    ///
    /// `take` gets the text from the value on. It returns the value's length, or `None` if it needs more text.
    pub fn take_value(
        &mut self,
        mut take: impl FnMut(&str) -> serde_json::Result<Option<usize>>,
    ) -> Result<bool> {
        loop {
            // A number at the end of the text may go on in the next piece of the file.
            let is_of_number = |character| matches!(character, '0'..='9' | '+' | '-' | '.' | 'e' | 'E');
            match take(self.text[self.position..].trim_end_matches(is_of_number)) {
                Ok(Some(length)) => {
                    self.position += length;
                    return Ok(true);
                }
                Ok(None) if self.read_more()? => {}
                Ok(None) => return Ok(false),
                Err(error) => bail!(bad_copy(format!(
                    "the value at byte {} is not a valid event: {error}",
                    self.offset()
                ))),
            }
        }
    }

    /// Returns false at the end of the file.
    fn read_more(&mut self) -> Result<bool> {
        self.text_offset = self.offset();
        self.text.drain(..self.position);
        self.position = 0;
        ensure!(
            self.text.len() < MAX_VALUE_BYTES,
            "the value at byte {} has more than {} MiB, which is the limit",
            self.text_offset,
            MAX_VALUE_BYTES >> 20
        );
        // A long value is parsed again after each read, so the reads grow with it.
        let wanted = READ_BYTES.max(self.text.len() as u64);
        let read_count = self
            .input
            .by_ref()
            .take(wanted)
            .read_to_end(&mut self.undecoded)?;

        let mut rest = &self.undecoded[..];
        while !rest.is_empty() {
            let error = match str::from_utf8(rest) {
                Ok(valid) => {
                    self.text.push_str(valid);
                    rest = &[];
                    break;
                }
                Err(error) => error,
            };
            let valid;
            (valid, rest) = rest.split_at(error.valid_up_to());
            self.text.push_str(&String::from_utf8_lossy(valid));
            if error.error_len().is_none() {
                break;
            }
            self.text.push('?');
            rest = &rest[1..];
        }
        self.undecoded.drain(..self.undecoded.len() - rest.len());
        Ok(read_count > 0)
    }
}

#[cfg(test)]
mod tests {
    use serde::de::IgnoredAny;

    use super::*;

    #[test]
    fn a_value_is_whole_wherever_a_read_ends_in_it() {
        let value = r#"{"n": -12.5e+3, "t": true, "s": "算\u00e9e"}"#;
        for length_in_first_read in 0..=value.len() {
            let padding = " ".repeat(READ_BYTES as usize - length_in_first_read);
            let file = format!("{padding}{value}");
            let mut json = JsonStream::new(file.as_bytes());
            let mut taken = String::new();

            assert_eq!(json.peek().unwrap(), Some('{'));
            let is_whole = json.take_value(|text| {
                let parsed = parse_first::<IgnoredAny>(text)?;
                taken.extend(parsed.as_ref().map(|parsed| parsed.text));
                Ok(parsed.map(|parsed| parsed.text.len()))
            });

            assert!(is_whole.unwrap());
            assert_eq!(taken, value);
            assert_eq!(json.offset(), file.len() as u64);
        }
    }
}
