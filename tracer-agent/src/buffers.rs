//! The buffers that libmspti fills.
//!
//! Its two callbacks run on the job's threads, under the lock that every launch needs. So they only flip a
//! slot's state; the agent's own thread reads the records later.
//!
//! Buffers come from `malloc`, because a client that registers its callbacks over ours is handed the buffer in
//! use and frees it. For the same reason a buffer that has not come back by the end is forgotten, never reused.

use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, Ordering};
use core::{ptr, slice};

use crate::activity;

/// libmspti logs a warning below this size. Only the pages that it writes become resident.
const BUFFER_BYTES: usize = 2 << 20;
/// A multiple of every page size in use.
const LARGEST_PAGE: usize = 64 << 10;

const SLOT_COUNT: usize = 8;
/// A lent buffer that stays away for more flushes than this has gone to another client.
const MAX_MISSED_FLUSHES: u8 = 3;

/// Who may use a slot's buffer.
#[derive(Clone, Copy)]
#[repr(u8)]
enum SlotState {
    /// The slot has no buffer.
    Absent,
    Free,
    /// libmspti is filling the buffer.
    Lent,
    Filled,
    /// The agent's thread is using the buffer.
    Reading,
}

/// One buffer and its state.
struct Slot {
    /// A [`SlotState`].
    state: AtomicU8,
    memory: AtomicPtr<u8>,
    valid_bytes: AtomicUsize,
    /// How many flushes have failed to bring the buffer back.
    flushes_missed: AtomicU8,
}

static SLOTS: [Slot; SLOT_COUNT] = [const {
    Slot {
        state: AtomicU8::new(SlotState::Absent as u8),
        memory: AtomicPtr::new(ptr::null_mut()),
        valid_bytes: AtomicUsize::new(0),
        flushes_missed: AtomicU8::new(0),
    }
}; SLOT_COUNT];
/// An estimate of the records that were overwritten before they were read.
static OVERWRITTEN: AtomicU64 = AtomicU64::new(0);

impl Slot {
    fn is(&self, state: SlotState) -> bool {
        self.state.load(Ordering::Acquire) == state as u8
    }

    /// Returns whether the slot was in the state `from`. If not, nothing changes.
    fn change(&self, from: SlotState, to: SlotState) -> bool {
        self.state
            .compare_exchange(from as u8, to as u8, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
    }
}

/// Gives every slot its memory, before libmspti may ask. Returns false if there is not enough.
pub fn allocate() -> bool {
    for slot in SLOTS.iter().filter(|slot| slot.is(SlotState::Absent)) {
        // SAFETY: an allocation, whose result is checked.
        let memory = unsafe { libc::malloc(BUFFER_BYTES) };
        slot.memory.store(memory.cast(), Ordering::Release);
        if memory.is_null() || !slot.change(SlotState::Absent, SlotState::Free) {
            return false;
        }
    }
    true
}

/// Returns the buffers' pages to the system, once libmspti has stopped and been flushed.
/// They are not freed, as that would raise the threshold at which the job's `malloc` uses `mmap`.
pub fn release_pages() {
    for slot in &SLOTS {
        if slot.change(SlotState::Free, SlotState::Reading) {
            let memory = slot.memory.load(Ordering::Acquire) as usize;
            let first_page = memory.next_multiple_of(LARGEST_PAGE);
            // SAFETY: these whole pages lie inside a buffer that is ours alone while it is marked as being read.
            unsafe { libc::madvise(first_page as _, BUFFER_BYTES - LARGEST_PAGE, libc::MADV_DONTNEED) };
            slot.change(SlotState::Reading, SlotState::Free);
        } else {
            slot.flushes_missed.store(0, Ordering::Relaxed);
            slot.change(SlotState::Lent, SlotState::Absent);
        }
    }
}

/// Claims a free buffer, or else gives up the records of a filled one.
fn claim_slot_to_lend() -> Option<&'static Slot> {
    if let Some(slot) = SLOTS
        .iter()
        .find(|slot| slot.change(SlotState::Free, SlotState::Lent))
    {
        return Some(slot);
    }
    let slot = SLOTS
        .iter()
        .find(|slot| slot.change(SlotState::Filled, SlotState::Lent))?;
    let records = activity::estimate_records(slot.valid_bytes.load(Ordering::Acquire));
    OVERWRITTEN.fetch_add(records, Ordering::Relaxed);
    Some(slot)
}

/// libmspti's request callback.
///
/// Losing records is better than lending nothing: after a null buffer, libmspti starts a thread for every record.
pub unsafe extern "C" fn lend(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    let slot = claim_slot_to_lend();
    if slot.is_none() {
        OVERWRITTEN.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: libmspti passes three valid pointers for the result.
    unsafe {
        *buffer = slot.map_or(ptr::null_mut(), |slot| slot.memory.load(Ordering::Acquire));
        *size = slot.map_or(0, |_| BUFFER_BYTES);
        *max_records = 0;
    }
}

/// libmspti's complete callback. A buffer of another client's is left alone.
pub extern "C" fn take_back(buffer: *mut u8, _size: usize, valid_bytes: usize) {
    for slot in &SLOTS {
        if slot.is(SlotState::Lent) && slot.memory.load(Ordering::Acquire) == buffer {
            slot.valid_bytes
                .store(valid_bytes.min(BUFFER_BYTES), Ordering::Release);
            slot.flushes_missed.store(0, Ordering::Relaxed);
            slot.change(SlotState::Lent, SlotState::Filled);
        }
    }
}

/// Whether a buffer has gone to another client's callback. Call this once after each flush.
///
/// A buffer can be lent just after a flush, so only one that several flushes have not brought back counts.
pub fn is_one_with_another_client() -> bool {
    for slot in SLOTS.iter().filter(|slot| slot.is(SlotState::Lent)) {
        if slot.flushes_missed.fetch_add(1, Ordering::Relaxed) >= MAX_MISSED_FLUSHES {
            return true;
        }
    }
    false
}

/// Reads and frees each filled buffer. Returns about how many records were lost since the last call.
pub fn drain(mut read: impl FnMut(&[u8])) -> u64 {
    for slot in &SLOTS {
        if !slot.change(SlotState::Filled, SlotState::Reading) {
            continue;
        }
        let memory = slot.memory.load(Ordering::Acquire);
        let length = slot.valid_bytes.load(Ordering::Acquire);
        // SAFETY: libmspti wrote that many bytes and gave the buffer back; it is not lent again while being read.
        read(unsafe { slice::from_raw_parts(memory, length) });
        slot.change(SlotState::Reading, SlotState::Free);
    }
    OVERWRITTEN.swap(0, Ordering::Relaxed)
}
