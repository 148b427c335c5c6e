//! The reading side of the agent's ring. The job can write all of it, so bytes are copied out before they are read.
//!
//! Only the header is mapped. The records are read through the file, which keeps their pages out of our memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::SealFlag;
use tracer_common::ring::{DATA_BYTES, DATA_OFFSET, FILE_BYTES, Header};

use super::image;

/// After a larger read, the buffer shrinks to this size again.
const USUAL_BUFFER_BYTES: usize = 512 << 10;

/// The memory file that the agent writes its records to.
pub struct Ring {
    file: File,
    header: MmapRaw,
    /// How many bytes have been read in all.
    read: u64,
    buffer: Vec<u8>,
    /// How much of the buffer the last read filled.
    filled: usize,
}

/// What the ring's header said at a read.
pub struct RingStatus {
    /// How many records the agent has dropped in all, because the ring was full.
    pub dropped: u64,
    /// The wall-clock time of MSPTI's last flush.
    pub flushed_at: u64,
}

impl Ring {
    pub fn create() -> io::Result<Self> {
        let file = image::memory_file("npu-trace-ring")?;
        file.set_len(FILE_BYTES as u64)?;
        image::seal(&file, SealFlag::empty())?;
        Ok(Self {
            header: MmapOptions::new().len(DATA_OFFSET).map_raw(&file)?,
            file,
            read: 0,
            buffer: Vec::new(),
            filled: 0,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// How many bytes the agent has written that have not been read.
    pub fn unread_bytes(&self) -> usize {
        let written = header_in(&self.header).written.load(Ordering::Acquire);
        written.wrapping_sub(self.read).min(DATA_BYTES as u64) as usize
    }

    /// Takes the unread records out of the ring. [`Self::last_read`] returns them.
    pub fn read(&mut self) -> RingStatus {
        let flushed_at = header_in(&self.header).flushed_at.load(Ordering::Acquire);
        let unread = self.unread_bytes();
        // After an error the records stay in the ring, and the next read tries again.
        let has_copied = self.copy_out(unread).is_ok();
        self.filled = if has_copied { unread } else { 0 };
        self.read = self.read.wrapping_add(self.filled as u64);
        let header = header_in(&self.header);
        header.read.store(self.read, Ordering::Release);
        header.heartbeat.fetch_add(1, Ordering::Relaxed);
        RingStatus {
            dropped: header.dropped.load(Ordering::Relaxed),
            flushed_at: if has_copied { flushed_at } else { 0 },
        }
    }

    fn copy_out(&mut self, length: usize) -> io::Result<()> {
        if length > self.buffer.len() {
            self.buffer.resize(length, 0);
        } else if length <= USUAL_BUFFER_BYTES {
            self.buffer.truncate(USUAL_BUFFER_BYTES);
            self.buffer.shrink_to(USUAL_BUFFER_BYTES);
        }
        let start = self.read as usize % DATA_BYTES;
        let (before_wrap, after_wrap) = self.buffer[..length].split_at_mut(length.min(DATA_BYTES - start));
        self.file
            .read_exact_at(before_wrap, (DATA_OFFSET + start) as u64)?;
        self.file.read_exact_at(after_wrap, DATA_OFFSET as u64)
    }

    pub fn last_read(&self) -> &[u8] {
        &self.buffer[..self.filled]
    }
}

fn header_in(mapping: &MmapRaw) -> &Header {
    // SAFETY: a ring's mapping is page-aligned and cannot shrink, and the header is all atomics.
    unsafe { &*mapping.as_ptr().cast::<Header>() }
}
