//! Sends many bytes as replies.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::Replies;

const CHUNK_BYTES: usize = 48 << 10;
/// The writer waits while more than this is queued, so that events are not held up behind the bytes.
const MAX_BACKLOG_BYTES: usize = 256 << 10;

/// Sends bytes in Base64, as fast as the connection takes them.
pub struct ChunkSender<Reply> {
    pub replies: Replies<Reply>,
    pub as_reply: fn(String) -> Reply,
}

impl<Reply> Write for ChunkSender<Reply> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        while self.replies.backlog_bytes() > MAX_BACKLOG_BYTES {
            thread::sleep(Duration::from_millis(1));
        }
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.replies.send((self.as_reply)(BASE64_STANDARD.encode(chunk)));
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
