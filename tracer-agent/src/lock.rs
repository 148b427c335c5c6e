//! A mutex for a library that has no `std`.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};

use crate::sys;

/// A mutex that can be a static.
pub struct Lock<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a `Guard`, of which the mutex allows one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
            value: UnsafeCell::new(value),
        }
    }

    /// Waits for as long as it takes, so only the agent's own threads may call this.
    pub fn lock(&self) -> Guard<'_, T> {
        // SAFETY: the mutex is initialised, and `self` keeps it in place.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
        Guard { lock: self }
    }

    /// Waits for a limited time, as a thread of the job must.
    pub fn lock_within(&self, seconds: i64) -> Option<Guard<'_, T>> {
        let mut deadline = sys::read_clock(libc::CLOCK_REALTIME);
        deadline.tv_sec += seconds;
        // SAFETY: as in `lock`; `deadline` is valid.
        let error = unsafe { libc::pthread_mutex_timedlock(self.mutex.get(), &raw const deadline) };
        if error == 0 {
            Some(Guard { lock: self })
        } else {
            None
        }
    }
}

/// Access to the value of a [`Lock`], which is held until this is dropped.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard holds the mutex.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the mutex.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this guard holds the mutex, and a guard never leaves the thread that locked it.
        unsafe { libc::pthread_mutex_unlock(self.lock.mutex.get()) };
    }
}
