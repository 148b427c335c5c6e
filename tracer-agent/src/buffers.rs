//! The buffers that libmspti fills.
//!
//! Its two callbacks run on the job's threads, under the lock that every launch needs. So they only flip a
//! slot's state; the agent's own thread reads the records later.
//!
//! Buffers come from `malloc`, because a client that registers its callbacks over ours is handed the buffer in
//! use and frees it. For the same reason a buffer that has not come back by the end is forgotten, never reused.

use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, Ordering};
use core::{ptr, slice};

use crate::activity::TYPICAL_BYTES;

/// libmspti logs a warning below this size. Only the pages that it writes become resident.
const BUFFER_BYTES: usize = 2 << 20;
/// A multiple of every page size in use.
const LARGEST_PAGE: usize = 64 << 10;

const ABSENT: u8 = 0;
const FREE: u8 = 1;
const LENT: u8 = 2;
const FILLED: u8 = 3;
const READING: u8 = 4;

struct Slot {
    state: AtomicU8,
    memory: AtomicPtr<u8>,
    valid_bytes: AtomicUsize,
    /// How many flushes have failed to bring it back.
    flushes_missed: AtomicU8,
}

static SLOTS: [Slot; 8] = [const {
    Slot {
        state: AtomicU8::new(ABSENT),
        memory: AtomicPtr::new(ptr::null_mut()),
        valid_bytes: AtomicUsize::new(0),
        flushes_missed: AtomicU8::new(0),
    }
}; 8];
/// An estimate of the records that were overwritten before they were read.
static OVERWRITTEN: AtomicU64 = AtomicU64::new(0);

impl Slot {
    fn change(&self, from: u8, to: u8) -> bool {
        self.state
            .compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
    }
}

/// Gives every slot its memory, before libmspti may ask. False if there is not enough.
pub fn prepare() -> bool {
    SLOTS
        .iter()
        .filter(|slot| slot.state.load(Ordering::Acquire) == ABSENT)
        .all(|slot| {
            // SAFETY: an allocation, whose result is checked.
            let memory = unsafe { libc::malloc(BUFFER_BYTES) };
            slot.memory.store(memory.cast(), Ordering::Release);
            !memory.is_null() && slot.change(ABSENT, FREE)
        })
}

/// Returns the buffers' pages to the system, once libmspti has stopped and been flushed.
/// They are not freed, as that would raise the threshold at which the job's `malloc` uses `mmap`.
pub fn retire() {
    for slot in &SLOTS {
        if slot.change(FREE, READING) {
            let memory = slot.memory.load(Ordering::Acquire) as usize;
            let first_page = memory.next_multiple_of(LARGEST_PAGE);
            // SAFETY: these whole pages lie inside a buffer that is ours alone while it is marked as being read.
            unsafe { libc::madvise(first_page as _, BUFFER_BYTES - LARGEST_PAGE, libc::MADV_DONTNEED) };
            slot.change(READING, FREE);
        } else {
            slot.flushes_missed.store(0, Ordering::Relaxed);
            slot.change(LENT, ABSENT);
        }
    }
}

/// libmspti's request callback.
///
/// With no free buffer it gives up a filled one: after a null answer libmspti starts a thread for every record.
pub unsafe extern "C" fn lend(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    let slot = SLOTS.iter().find(|slot| slot.change(FREE, LENT)).or_else(|| {
        let slot = SLOTS.iter().find(|slot| slot.change(FILLED, LENT))?;
        let records = slot.valid_bytes.load(Ordering::Acquire).div_ceil(TYPICAL_BYTES);
        OVERWRITTEN.fetch_add(records as u64, Ordering::Relaxed);
        Some(slot)
    });
    if slot.is_none() {
        OVERWRITTEN.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: libmspti passes three valid places for the answer.
    unsafe {
        *buffer = slot.map_or(ptr::null_mut(), |slot| slot.memory.load(Ordering::Acquire));
        *size = slot.map_or(0, |_| BUFFER_BYTES);
        *max_records = 0;
    }
}

/// libmspti's complete callback. A buffer of another client's is left alone.
pub extern "C" fn take_back(buffer: *mut u8, _size: usize, valid_bytes: usize) {
    for slot in &SLOTS {
        if slot.state.load(Ordering::Acquire) == LENT && slot.memory.load(Ordering::Acquire) == buffer {
            slot.valid_bytes
                .store(valid_bytes.min(BUFFER_BYTES), Ordering::Release);
            slot.flushes_missed.store(0, Ordering::Relaxed);
            slot.change(LENT, FILLED);
        }
    }
}

/// To be asked after each flush. A buffer can be lent just after one, but if several leave it out,
/// it has gone to another client's callback.
pub fn one_was_taken() -> bool {
    let mut lent = SLOTS
        .iter()
        .filter(|slot| slot.state.load(Ordering::Acquire) == LENT);
    lent.any(|slot| slot.flushes_missed.fetch_add(1, Ordering::Relaxed) >= 3)
}

/// Reads and frees each filled buffer. Returns about how many records were lost since the last call.
pub fn drain(mut read: impl FnMut(&[u8])) -> u64 {
    for slot in SLOTS.iter().filter(|slot| slot.change(FILLED, READING)) {
        let (memory, length) = (
            slot.memory.load(Ordering::Acquire),
            slot.valid_bytes.load(Ordering::Acquire),
        );
        // SAFETY: libmspti wrote that many bytes and gave the buffer back; it is not lent again while being read.
        read(unsafe { slice::from_raw_parts(memory, length) });
        slot.change(READING, FREE);
    }
    OVERWRITTEN.swap(0, Ordering::Relaxed)
}
