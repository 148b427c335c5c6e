//! Keeps the job's `fork` working while the agent is in it.
//!
//! A fork waits while the agent does something that a child must not inherit half-done. A child also learns what it
//! has inherited without the threads that belong to it.

use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use crate::{operators, socket, sys};

/// A library constructor that forks holds the lock that our `dlopen` waits for, so the hold must be bounded.
const FORK_HOLD_MS: u32 = 500;

/// How many things the agent is doing that a forked child must not inherit half-done.
static FORK_HOLDS: AtomicU32 = AtomicU32::new(0);
static FORKS_UNDER_WAY: AtomicU32 = AtomicU32::new(0);
static MSPTI_HAS_RUN: AtomicBool = AtomicBool::new(false);
static INHERITED_MSPTI: AtomicBool = AtomicBool::new(false);
static FORKED_IN_USE: AtomicBool = AtomicBool::new(false);
/// The process that the fork handlers last saw. A fork that was under way when they were registered skips them.
static KNOWN_PID: AtomicI32 = AtomicI32::new(0);

unsafe extern "C" {
    // `pthread_atfork` is not in the shared libc.
    fn __register_atfork(
        prepare: extern "C" fn(),
        parent: extern "C" fn(),
        child: extern "C" fn(),
        library: *const c_void,
    ) -> c_int;
}

pub fn install_handlers() {
    KNOWN_PID.store(sys::process_id(), SeqCst);
    // SAFETY: the handlers stay valid, as this library is never unloaded.
    unsafe { __register_atfork(before_fork, after_fork, in_forked_child, ptr::null()) };
}

/// Whether the agent has ever started MSPTI, in this process or before it was forked.
pub fn mspti_has_run() -> bool {
    MSPTI_HAS_RUN.load(SeqCst)
}

/// Records that libmspti now has threads which the agent made it start.
pub fn note_that_mspti_runs() {
    MSPTI_HAS_RUN.store(true, SeqCst);
}

/// Whether this process was forked from one in which the agent had started MSPTI.
pub fn inherited_mspti() -> bool {
    INHERITED_MSPTI.load(SeqCst)
}

/// Whether this process may have been forked while a tracer was being served, or from one that was.
pub fn was_forked_while_in_use() -> bool {
    FORKED_IN_USE.load(SeqCst) || KNOWN_PID.load(SeqCst) != sys::process_id()
}

/// Runs `work` between forks, so that no child inherits a half-updated loader or a lock that is held.
pub fn holding_forks<T>(work: impl FnOnce() -> T) -> T {
    FORK_HOLDS.fetch_add(1, SeqCst);
    for _ in 0..FORK_HOLD_MS {
        if FORKS_UNDER_WAY.load(SeqCst) == 0 {
            break;
        }
        sys::sleep_ms(1);
    }
    let result = work();
    FORK_HOLDS.fetch_sub(1, SeqCst);
    result
}

extern "C" fn before_fork() {
    sys::preserving_errno(|| {
        FORKS_UNDER_WAY.fetch_add(1, SeqCst);
        for _ in 0..FORK_HOLD_MS {
            if FORK_HOLDS.load(SeqCst) == 0 {
                break;
            }
            // A fork that waits does not count as under way, or it and the agent would wait for each other.
            FORKS_UNDER_WAY.fetch_sub(1, SeqCst);
            sys::sleep_ms(1);
            FORKS_UNDER_WAY.fetch_add(1, SeqCst);
        }
    });
}

/// A fork that was under way when the handlers were registered may run this one without [`before_fork`].
extern "C" fn after_fork() {
    let _ = FORKS_UNDER_WAY.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
}

extern "C" fn in_forked_child() {
    FORK_HOLDS.store(0, SeqCst);
    FORKS_UNDER_WAY.store(0, SeqCst);
    let had_tracers = socket::close_inherited();
    FORKED_IN_USE.fetch_or(had_tracers, SeqCst);
    KNOWN_PID.store(sys::process_id(), SeqCst);
    INHERITED_MSPTI.store(mspti_has_run(), SeqCst);
    // The child keeps torch's callbacks, but has no tracer to report to.
    operators::stop_recording();
}
