//! Finds the lines of a log that are worth reading, without looking at the others one by one.
//!
//! A block of text is searched for a few dozen words at once. Memory does not grow with the file or with a line.

use std::io::{self, Read};
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use memchr::{memchr_iter, memchr2, memrchr, memrchr2};

const BLOCK_BYTES: usize = 256 << 10;
/// Of a longer line, only this much before and after a word is read.
const CONTEXT_BYTES: usize = 4 << 10;
/// A colour code is not longer than this.
const MAX_COLOUR_CODE_BYTES: usize = 24;
const ESCAPE: u8 = 0x1b;

/// Each kind of line that the readers know has one of these words, or follows a line that has one.
///
/// The search is quickest if the first bytes of each word are rare. So some words lack their first letters.
#[rustfmt::skip]
const TRIGGERS: &[&str] = &[
    // CANN's errors, and who a process is.
    "[ERROR]", "kNum[", "nks[", "Key Info]", "Listen on ip", "_TIMEOUT ", "CommResume", "] by ", "attr init", "be ignored",
    "TLS SWITCH",
    // Python, torch and torch_npu.
    "(most recent call", "rror: ", "Exception", "f memory", "rror code", "EI00", "EL00", "EJ00", "rror from device",
    "Fatal Python", "Watchdog", "what():", "ld size", "ld_size", "peer ranks",
    // Launchers, Slurm, shells and the kernel.
    "xitcode", "Sending process", "death signal", "Failures:", "Root Cause", "with return code", "terminated with",
    " died ", "srun: ", "slurmstepd", "CANCELLED", "Killed", "core dumped", "Segmentation", "segfault at", "hccn_tool",
    "==> ",
];

/// Takes the lines that the scanner finds.
pub trait LineReader {
    /// `is_triggered` is false for a line that has none of the words.
    fn read_line(&mut self, number: u64, text: &str, is_triggered: bool);

    /// Whether the next line is wanted whatever it holds, as in a traceback.
    fn is_following(&self) -> bool;
}

/// Keeps its buffer from file to file.
pub struct Scanner {
    buffer: Vec<u8>,
}

impl Scanner {
    pub fn new() -> Self {
        Self {
            buffer: Vec::with_capacity(BLOCK_BYTES),
        }
    }

    /// Passes on the lines of interest, and the first and last line of each block, which give the times.
    ///
    /// `bytes_read` counts the text. After an error, all text before it has been passed on.
    pub fn scan(
        &mut self,
        mut text: impl Read,
        reader: &mut impl LineReader,
        bytes_read: &mut u64,
    ) -> io::Result<()> {
        let buffer = &mut self.buffer;
        buffer.clear();
        let mut number = 1;
        loop {
            let kept = buffer.len();
            let wanted = BLOCK_BYTES - kept;
            let result = text.by_ref().take(wanted as u64).read_to_end(buffer);
            let new = buffer.len() - kept;
            *bytes_read += new as u64;
            remove_colour_codes(buffer);

            if new < wanted {
                scan_block(buffer, &mut number, reader);
                return result.map(|_| ());
            }
            let end = match memrchr(b'\n', buffer) {
                Some(newline) if buffer.len() - newline < BLOCK_BYTES / 2 => newline + 1,
                _ => buffer.len().saturating_sub(CONTEXT_BYTES),
            };
            // In an overlong line, a word that the cut would split is found by the next block.
            let end = first_trigger(buffer, end.saturating_sub(CONTEXT_BYTES), end)
                .filter(|_| end > 0 && buffer[end - 1] != b'\n')
                .unwrap_or(end);
            scan_block(&buffer[..end], &mut number, reader);
            buffer.drain(..end);
        }
    }
}

/// Where the first word starts that starts from `from` on and before `before`.
fn first_trigger(text: &[u8], from: usize, before: usize) -> Option<usize> {
    static WORDS: LazyLock<AhoCorasick> = LazyLock::new(|| {
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostFirst);
        builder.build(TRIGGERS).expect("the list is small")
    });
    let start = from + WORDS.find(&text[from..])?.start();
    (start < before).then_some(start)
}

/// `number` is that of the block's first line, and afterwards that of the next block's.
fn scan_block(block: &[u8], number: &mut u64, reader: &mut impl LineReader) {
    let last_line = block.trim_ascii_end().len().saturating_sub(1);
    let mut position = 0;
    let mut trigger = first_trigger(block, 0, block.len());
    while position < block.len() {
        if trigger.is_some_and(|trigger| trigger < position) {
            trigger = first_trigger(block, position, block.len());
        }
        let wanted = if position == 0 || reader.is_following() {
            position
        } else {
            trigger.unwrap_or(last_line).max(position)
        };
        // A progress bar ends its lines with a carriage return alone. Editors do not count those.
        let earliest = position.max(wanted.saturating_sub(CONTEXT_BYTES));
        let start = match memrchr2(b'\n', b'\r', &block[earliest..wanted]) {
            Some(line_end) => earliest + line_end + 1,
            None if earliest == position => position,
            None => wanted.saturating_sub(CONTEXT_BYTES / 32),
        };
        let latest = block.len().min(wanted + CONTEXT_BYTES);
        let end = memchr2(b'\n', b'\r', &block[wanted..latest]).map_or(latest, |length| wanted + length);

        *number += count_lines(&block[position..start]);
        if start < end {
            let is_triggered = trigger.is_some_and(|trigger| trigger < end);
            reader.read_line(
                *number,
                &encoding_rs::UTF_8
                    .decode_without_bom_handling(&block[start..end])
                    .0,
                is_triggered,
            );
        }
        position = end;
        if let Some(line_end @ (b'\n' | b'\r')) = block.get(end) {
            *number += u64::from(*line_end == b'\n');
            position += 1;
        }
    }
}

fn count_lines(text: &[u8]) -> u64 {
    memchr_iter(b'\n', text).count() as u64
}

/// Also removes the zeros that a crash or a truncation leaves in a file. A code that is not complete yet stays.
fn remove_colour_codes(buffer: &mut Vec<u8>) {
    let Some(first) = memchr2(ESCAPE, 0, buffer) else {
        return;
    };
    let mut kept = first;
    let mut position = first;
    while position < buffer.len() {
        position += unwanted_length(&buffer[position..]);
        if position == buffer.len() {
            break;
        }
        let is_unwanted = unwanted_length(&buffer[position..]) > 0;
        if !is_unwanted {
            let length =
                memchr2(ESCAPE, 0, &buffer[position + 1..]).map_or(buffer.len() - position, |next| next + 1);
            buffer.copy_within(position..position + length, kept);
            kept += length;
            position += length;
        }
    }
    buffer.truncate(kept);
}

/// The length of the zeros or of the colour code at the start of the text.
fn unwanted_length(text: &[u8]) -> usize {
    match text {
        [0, ..] => text.iter().take_while(|byte| **byte == 0).count(),
        [ESCAPE, b'[', rest @ ..] => {
            let is_parameter = |byte: &&u8| (0x20..0x40).contains(*byte);
            let parameters = rest
                .iter()
                .take(MAX_COLOUR_CODE_BYTES)
                .take_while(is_parameter)
                .count();
            let is_complete = rest.get(parameters).is_some_and(u8::is_ascii_alphabetic);
            if is_complete { parameters + 3 } else { 0 }
        }
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Default)]
    struct Triggered(Vec<(u64, String)>);

    impl LineReader for Triggered {
        fn read_line(&mut self, number: u64, text: &str, is_triggered: bool) {
            if is_triggered {
                self.0.push((number, text.into()));
            }
        }

        fn is_following(&self) -> bool {
            false
        }
    }

    fn triggered_lines(text: &[u8]) -> Vec<(u64, String)> {
        let mut lines = Triggered::default();
        Scanner::new().scan(text, &mut lines, &mut 0).unwrap();
        lines.0
    }

    #[test]
    fn colour_codes_zeros_and_carriage_returns_are_not_part_of_a_line() {
        let text = b"a\r\n\0\0[\x1b[1;31mERROR\x1b[0m] one\xff\r\n 5%|\r 9%|\rKilled";
        assert_eq!(
            triggered_lines(text),
            [(2, "[ERROR] one\u{fffd}".into()), (3, "Killed".into())]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(60))]

        #[test]
        fn a_word_is_found_once_wherever_a_block_ends(before in 0..3 * CONTEXT_BYTES, is_own_line: bool) {
            let filler = "x".repeat(BLOCK_BYTES + CONTEXT_BYTES - before);
            let separator = if is_own_line { "\n" } else { " " };
            let text = format!("first\n{filler}{separator}Killed process 7{separator}{filler}\n");

            let lines = triggered_lines(text.as_bytes());

            prop_assert_eq!(lines.len(), 1);
            prop_assert_eq!(lines[0].0, 2 + u64::from(is_own_line));
            prop_assert!(lines[0].1.contains("Killed process 7"));
        }
    }
}
