//! The writing side of one tracer's ring. A record that does not fit is dropped and counted.

use core::ptr;
use core::sync::atomic::Ordering;

use tracer_common::ring::{DATA_BYTES, DATA_OFFSET, FILE_BYTES, Header};
use zerocopy::IntoBytes;

use crate::activity::Activity;
use crate::socket::Descriptor;

/// The agent's mapping of the memory that it shares with one tracer.
pub struct Ring {
    base: *mut u8,
    /// Kept here, since the copy in the header is writable by the other side.
    written: u64,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Ring {}

impl Ring {
    /// Refuses a file that is too short or could be made so: touching a page past its end would kill the job.
    pub fn map(file: &Descriptor) -> Option<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        unsafe {
            let seals = libc::fcntl(file.as_raw(), libc::F_GET_SEALS);
            let size = libc::lseek(file.as_raw(), 0, libc::SEEK_END);
            if seals < 0 || seals & libc::F_SEAL_SHRINK == 0 || size != FILE_BYTES as libc::off_t {
                return None;
            }
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let base = libc::mmap(
                ptr::null_mut(),
                FILE_BYTES,
                access,
                libc::MAP_SHARED,
                file.as_raw(),
                0,
            );
            if base == libc::MAP_FAILED {
                return None;
            }
            libc::madvise(base, FILE_BYTES, libc::MADV_DONTFORK);
            Some(Self {
                base: base.cast(),
                written: 0,
            })
        }
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned and lives as long as `self`; the header is all atomics.
        unsafe { &*self.base.cast() }
    }

    pub fn push(&mut self, activity: &Activity) {
        let text_bytes: usize = activity.texts.iter().map(|text| text.len()).sum();
        let size = size_of_val(&activity.record) + text_bytes;
        let unread = self
            .written
            .wrapping_sub(self.header().read.load(Ordering::Acquire));
        if unread.saturating_add(size as u64) > DATA_BYTES as u64 {
            self.count_dropped(1);
            return;
        }
        self.append(activity.record.as_bytes());
        for text in activity.texts {
            self.append(text);
        }
    }

    /// Shows the tracer what has been pushed.
    pub fn publish(&self) {
        self.header().written.store(self.written, Ordering::Release);
    }

    pub fn count_dropped(&self, records: u64) {
        self.header().dropped.fetch_add(records, Ordering::Relaxed);
    }

    fn append(&mut self, bytes: &[u8]) {
        let offset = self.written as usize % DATA_BYTES;
        let before_wrap = bytes.len().min(DATA_BYTES - offset);
        // SAFETY: both parts lie in the data area, since `push` allows no more than `DATA_BYTES` in all.
        unsafe {
            let data = self.base.add(DATA_OFFSET);
            ptr::copy_nonoverlapping(bytes.as_ptr(), data.add(offset), before_wrap);
            ptr::copy_nonoverlapping(bytes.as_ptr().add(before_wrap), data, bytes.len() - before_wrap);
        }
        self.written += bytes.len() as u64;
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and no reference to it outlives `self`.
        unsafe { libc::munmap(self.base.cast(), FILE_BYTES) };
    }
}
