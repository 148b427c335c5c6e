//! The reading side of the agent's ring. The job can write all of it, so bytes are copied out before they are read.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;

use memmap2::MmapRaw;
use nix::fcntl::SealFlag;
use tracer_common::ring::{DATA_BYTES, DATA_OFFSET, FILE_BYTES, Header};

use super::image;

/// The memory file that the agent writes its records to.
pub struct Ring {
    file: File,
    memory: MmapRaw,
    /// How many bytes have been read in all.
    read: u64,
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
            memory: MmapRaw::map_raw(&file)?,
            file,
            read: 0,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Appends the unread records to `bytes`.
    pub fn read_into(&mut self, bytes: &mut Vec<u8>) -> RingStatus {
        // SAFETY: the mapping is page-aligned and cannot shrink, and the header is all atomics.
        let header = unsafe { &*self.memory.as_ptr().cast::<Header>() };
        let flushed_at = header.flushed_at.load(Ordering::Acquire);
        let unread = header
            .written
            .load(Ordering::Acquire)
            .wrapping_sub(self.read)
            .min(DATA_BYTES as u64) as usize;
        let start = self.read as usize % DATA_BYTES;
        let before_wrap = unread.min(DATA_BYTES - start);
        bytes.reserve(unread);
        // SAFETY: both parts lie in the data area and fit the reserved room. If the job changes them meanwhile,
        // the copy holds other bytes, and any bytes are valid.
        unsafe {
            let data = self.memory.as_ptr().add(DATA_OFFSET);
            let end = bytes.as_mut_ptr().add(bytes.len());
            end.copy_from_nonoverlapping(data.add(start), before_wrap);
            end.add(before_wrap)
                .copy_from_nonoverlapping(data, unread - before_wrap);
            bytes.set_len(bytes.len() + unread);
        }
        self.read = self.read.wrapping_add(unread as u64);
        header.read.store(self.read, Ordering::Release);
        header.heartbeat.fetch_add(1, Ordering::Relaxed);
        RingStatus {
            dropped: header.dropped.load(Ordering::Relaxed),
            flushed_at,
        }
    }
}
