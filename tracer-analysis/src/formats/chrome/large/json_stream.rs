//! Takes one JSON value after another from a file, and holds only a piece of the file in memory.

use anyhow::{Result, bail, ensure};

use crate::formats::chrome::cursor::{JsonFault, JsonResult};
use crate::formats::content::bad_copy;
use crate::formats::shared_file::SharedFile;

const READ_BYTES: u64 = 256 << 10;
/// The limit on the size of one event.
const MAX_VALUE_BYTES: usize = 64 << 20;
/// White space, commas, colons, and the bytes of a byte order mark.
const SEPARATORS: &[u8] = b", \n\r\t:\xef\xbb\xbf";

/// A position in a file of JSON.
pub struct JsonStream<'f> {
    file: &'f SharedFile,
    text: Vec<u8>,
    /// The offset in the file at which `text` starts.
    text_offset: u64,
    /// The position in `text`.
    position: usize,
}

impl<'f> JsonStream<'f> {
    pub fn at(file: &'f SharedFile, offset: u64) -> Self {
        Self {
            file,
            text: Vec::new(),
            text_offset: offset,
            position: 0,
        }
    }

    /// The position as an offset in the file.
    pub fn offset(&self) -> u64 {
        self.text_offset + self.position as u64
    }

    /// Passes separators, and returns the byte after them. Returns `None` at the file's end.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.text.get(self.position).copied() {
                Some(byte) if SEPARATORS.contains(&byte) => self.position += 1,
                None if self.read_more()? => {}
                next => return Ok(next),
            }
        }
    }

    /// Passes the bracket that [`Self::peek`] has returned.
    pub fn pass_bracket(&mut self) {
        self.position += 1;
    }

    /// Passes the next value, and returns whether it was whole.
    ///
    /// `take` gets the text from the value on, and returns the value's length.
    pub fn take_value(&mut self, mut take: impl FnMut(&[u8]) -> JsonResult<usize>) -> Result<bool> {
        loop {
            // A number or an escape at the end of the text may go on in the next piece of the file.
            let rest = &self.text[self.position..];
            let may_go_on = |byte: &u8| byte.is_ascii_hexdigit() || b"+-.u\\".contains(byte);
            let length = rest
                .iter()
                .rposition(|byte| !may_go_on(byte))
                .map_or(0, |last| last + 1);
            match take(&rest[..length]) {
                Ok(length) => {
                    self.position += length;
                    return Ok(true);
                }
                Err(JsonFault::EndsEarly) if self.read_more()? => {}
                Err(JsonFault::EndsEarly) => return Ok(false),
                Err(fault) => bail!(bad_copy(format!(
                    "the value at byte {} is not a valid event: {fault}",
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
        let held = self.text.len() as u64;
        let read_count =
            self.file
                .append_to(&mut self.text, self.text_offset + held, READ_BYTES.max(held))?;
        Ok(read_count > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::formats::chrome::cursor::JsonCursor;

    #[test]
    fn a_value_is_whole_wherever_a_read_ends_in_it() {
        let value =
            r#"{"n": -12.5e+3, "t": true, "f": false, "x": null, "s": "算\u00e9e\"\ud83d\ude00\udcd5"}"#;
        for length_in_first_read in 0..=value.len() {
            let padding = " ".repeat(READ_BYTES as usize - length_in_first_read);
            let mut file = tempfile::tempfile().unwrap();
            write!(file, "{padding}{value}").unwrap();
            let file = SharedFile::new(file);
            let mut json = JsonStream::at(&file, 0);
            let mut taken = Vec::new();

            assert_eq!(json.peek().unwrap(), Some(b'{'));
            let is_whole = json.take_value(|text| {
                taken = text[JsonCursor::new(text).pass_value()?].to_vec();
                Ok(taken.len())
            });

            assert!(is_whole.unwrap());
            assert_eq!(taken, value.as_bytes());
            assert_eq!(json.offset() as usize, padding.len() + value.len());
        }
    }
}
