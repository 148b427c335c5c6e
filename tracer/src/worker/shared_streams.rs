//! A worker's side of the streams that all tasks of a Slurm step share. [`shared`] describes them.

use std::io::{self, BufRead, Write};
use std::sync::mpsc::Sender;

use anyhow::Result;
use flate2::write::DeflateDecoder;

use super::protocol::shared;

/// Passes on the messages for this task, until the input or the task ends.
pub fn read_messages(task: u32, mut input: impl BufRead, messages: &Sender<String>) -> Result<()> {
    let address = format!("{task} ");
    // A decoder that reads would wait for more input while it still holds output.
    let mut decoder = DeflateDecoder::new(Vec::new());
    loop {
        let compressed = input.fill_buf()?;
        let length = compressed.len();
        if length == 0 {
            return Ok(());
        }
        decoder.write_all(compressed)?;
        decoder.flush()?;
        input.consume(length);

        let text = decoder.get_mut();
        let complete = memchr::memrchr(b'\n', text).map_or(0, |newline| newline + 1);
        let lines = text[..complete].split(|byte| *byte == b'\n');
        for message in lines.filter_map(|line| line.strip_prefix(address.as_bytes())) {
            if message.is_empty() {
                return Ok(());
            }
            messages.send(String::from_utf8_lossy(message).into())?;
        }
        text.drain(..complete);
    }
}

/// Writes one line of the protocol, in pieces.
pub fn write_line(line: &[u8], output: &mut impl Write) -> io::Result<()> {
    let mut pieces = line.trim_ascii_end().chunks(shared::PIECE_BYTES).peekable();
    while let Some(piece) = pieces.next() {
        let mark = if pieces.peek().is_some() {
            shared::PIECE
        } else {
            shared::LAST_PIECE
        };
        output.write_all(&[mark, piece, b"\n"].concat())?;
    }
    Ok(())
}
