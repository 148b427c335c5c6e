//! Lets only one capture for each core work off its backlog. More would be no faster, and each would need memory.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;

static TAKEN_COUNT: Mutex<usize> = Mutex::new(0);
static HAS_ENDED: Condvar = Condvar::new();

/// The right to use a core, until it is dropped.
pub struct Turn(());

impl Turn {
    pub fn wait() -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let taken = TAKEN_COUNT.lock().unwrap_or_else(PoisonError::into_inner);
        *HAS_ENDED
            .wait_while(taken, |taken| *taken >= cores)
            .unwrap_or_else(PoisonError::into_inner) += 1;
        Self(())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // glibc keeps what a thread has freed for that thread, so the next capture could not use it.
        #[cfg(target_env = "gnu")]
        // SAFETY: the call takes only a number, and touches no memory that is in use.
        unsafe {
            libc::malloc_trim(0);
        }
        *TAKEN_COUNT.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
        HAS_ENDED.notify_one();
    }
}
