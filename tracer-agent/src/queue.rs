//! A fixed queue from the job's threads to one of ours. They take no lock, and what does not fit is dropped and counted.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicU64, Ordering};

/// A queue of `SLOTS` items, with many writers and one reader. Positions count all items since the start.
pub struct Queue<T, const SLOTS: usize> {
    slots: [Slot<T>; SLOTS],
    /// The position that the next writer takes.
    claimed: AtomicU64,
    /// The position of the first item that has not been read.
    read: AtomicU64,
    dropped: AtomicU64,
}

struct Slot<T> {
    /// One more than the position in the queue of the item that it holds.
    filled_at: AtomicU64,
    item: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: a slot is written only by the thread that claimed its position, and read only once that is published.
unsafe impl<T: Send> Sync for Slot<T> {}

impl<T: Copy, const SLOTS: usize> Queue<T, SLOTS> {
    pub const fn new() -> Self {
        Self {
            slots: [const {
                Slot {
                    filled_at: AtomicU64::new(0),
                    item: UnsafeCell::new(MaybeUninit::zeroed()),
                }
            }; SLOTS],
            claimed: AtomicU64::new(0),
            read: AtomicU64::new(0),
            dropped: AtomicU64::new(0),
        }
    }

    pub fn push(&self, item: T) {
        let advance_if_room = |position: u64| {
            let unread = position.wrapping_sub(self.read.load(Ordering::Acquire));
            (unread < SLOTS as u64).then_some(position + 1)
        };
        let Ok(position) = self
            .claimed
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, advance_if_room)
        else {
            self.dropped.fetch_add(1, Ordering::Relaxed);
            return;
        };
        let slot = &self.slots[position as usize % SLOTS];
        // SAFETY: this thread alone claimed the position, and the reader is past the slot's last use.
        unsafe { slot.item.get().write(MaybeUninit::new(item)) };
        slot.filled_at.store(position + 1, Ordering::Release);
    }

    /// Visits at most `SLOTS` items in order, and returns how many were dropped since the last call.
    /// Only one thread at a time may call this.
    pub fn drain(&self, mut visit: impl FnMut(&T)) -> u64 {
        let first = self.read.load(Ordering::Acquire);
        for position in first..first + SLOTS as u64 {
            let slot = &self.slots[position as usize % SLOTS];
            if slot.filled_at.load(Ordering::Acquire) != position + 1 {
                break;
            }
            // SAFETY: the item is published, and its slot is not claimed again until `read` has moved on.
            visit(unsafe { (*slot.item.get()).assume_init_ref() });
            self.read.store(position + 1, Ordering::Release);
        }
        self.dropped.swap(0, Ordering::Relaxed)
    }
}
