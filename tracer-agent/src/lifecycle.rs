//! Keeps the job's `fork` and `exit` working once libmspti has run in it.
//!
//! libmspti's static destructors join its threads. That hangs or crashes while it is subscribed, and for ever
//! after in a forked child, which has none of those threads. Exit handlers run newest first, so ours is
//! registered again after each of libmspti's lazily built singletons: a few times in a process's life.

use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::subscription::SUBSCRIPTION;
use crate::{socket, sys};

/// A library constructor that forks holds the lock that our `dlopen` waits for, so the hold must be bounded.
const FORK_HOLD_MS: u32 = 500;
/// Longer than a device may take to answer a stop.
const EXIT_WAIT_SECONDS: i64 = 15;

/// How many threads are doing something that a forked child must not inherit half-done.
static FORK_HOLDS: AtomicU32 = AtomicU32::new(0);
static STARTING: AtomicBool = AtomicBool::new(false);
static EXIT_IS_GUARDED: AtomicBool = AtomicBool::new(false);
static INHERITED_MSPTI: AtomicBool = AtomicBool::new(false);
static FORKED_IN_USE: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    // `pthread_atfork` and `atexit` are not in the shared libc.
    fn __register_atfork(
        prepare: extern "C" fn(),
        parent: Option<extern "C" fn()>,
        child: extern "C" fn(),
        library: *const c_void,
    ) -> c_int;
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub fn watch_forks() {
    // SAFETY: the handlers stay valid, as this library is never unloaded.
    unsafe { __register_atfork(before_fork, None, in_forked_child, ptr::null()) };
}

/// Whether this process was forked from one in which the agent had started MSPTI.
pub fn inherited_mspti() -> bool {
    INHERITED_MSPTI.load(Ordering::Acquire)
}

/// Whether this process was forked while a tracer was being served, or from one that was.
pub fn was_forked_while_in_use() -> bool {
    FORKED_IN_USE.load(Ordering::Acquire)
}

/// Runs `load` while forks wait, so that no child inherits a half-updated loader.
pub fn holding_forks<T>(load: impl FnOnce() -> T) -> T {
    FORK_HOLDS.fetch_add(1, Ordering::SeqCst);
    let result = load();
    FORK_HOLDS.fetch_sub(1, Ordering::SeqCst);
    result
}

/// Runs `start`, during which libmspti may have threads though the exit is not yet guarded.
pub fn while_starting<T>(start: impl FnOnce() -> T) -> T {
    STARTING.store(true, Ordering::SeqCst);
    let result = start();
    STARTING.store(false, Ordering::SeqCst);
    result
}

pub fn guard_exit() {
    if !EXIT_IS_GUARDED.load(Ordering::Acquire) {
        guard_exit_again();
    }
}

pub fn guard_exit_again() {
    // SAFETY: the handler stays valid, as this library is never unloaded.
    holding_forks(|| unsafe { on_exit(at_exit, ptr::null_mut()) });
    EXIT_IS_GUARDED.store(true, Ordering::Release);
}

extern "C" fn before_fork() {
    // SAFETY: `errno` is this thread's own.
    let errno = unsafe { &mut *libc::__errno_location() };
    let saved = *errno;
    for _ in (0..FORK_HOLD_MS).take_while(|_| FORK_HOLDS.load(Ordering::SeqCst) > 0) {
        sys::sleep_a_millisecond();
    }
    *errno = saved;
}

extern "C" fn in_forked_child() {
    FORK_HOLDS.store(0, Ordering::SeqCst);
    let was_in_use = socket::close_inherited();
    FORKED_IN_USE.fetch_or(was_in_use, Ordering::AcqRel);
    // libmspti may have built a singleton since the parent last registered the handler.
    if STARTING.swap(false, Ordering::SeqCst) || (was_in_use && EXIT_IS_GUARDED.load(Ordering::Acquire)) {
        guard_exit_again();
    }
    INHERITED_MSPTI.store(EXIT_IS_GUARDED.load(Ordering::Acquire), Ordering::Release);
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    if inherited_mspti() {
        // SAFETY: the process is ending. Its buffered output is written, as `exit` would have done.
        unsafe {
            libc::fflush(ptr::null_mut());
            libc::_exit(status);
        }
    }
    if let Some(mut subscription) = SUBSCRIPTION.lock_within(EXIT_WAIT_SECONDS) {
        subscription.end_for_exit();
    }
}
