//! Keeps the job's `fork` and `exit` working once libmspti has run in it.
//!
//! libmspti's static destructors join its threads. That hangs or crashes while it is subscribed, and for ever
//! after in a forked child, which has none of those threads. Exit handlers run newest first, so ours is
//! registered again after each of libmspti's lazily built singletons: a dozen times or so in a process's life.
//!
//! A child inherits the handler, and never registers one. glibc's lock on that list is not reset by a fork,
//! so if another thread held it then, the child would wait for ever.

use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use crate::subscription::SUBSCRIPTION;
use crate::{socket, sys};

/// A library constructor that forks holds the lock that our `dlopen` waits for, so the hold must be bounded.
const FORK_HOLD_MS: u32 = 500;
/// Longer than a device may take to answer a stop.
const EXIT_WAIT_SECONDS: i64 = 15;

/// The agent is doing something that a forked child must not inherit half-done.
static HOLDS_FORKS: AtomicBool = AtomicBool::new(false);
static FORKS_UNDER_WAY: AtomicU32 = AtomicU32::new(0);
static MSPTI_HAS_RUN: AtomicBool = AtomicBool::new(false);
static INHERITED_MSPTI: AtomicBool = AtomicBool::new(false);
static FORKED_IN_USE: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    // `pthread_atfork` and `atexit` are not in the shared libc.
    fn __register_atfork(
        prepare: extern "C" fn(),
        parent: extern "C" fn(),
        child: extern "C" fn(),
        library: *const c_void,
    ) -> c_int;
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub fn watch_forks() {
    // SAFETY: the handlers stay valid, as this library is never unloaded.
    unsafe { __register_atfork(before_fork, after_fork, in_forked_child, ptr::null()) };
}

pub fn mspti_has_run() -> bool {
    MSPTI_HAS_RUN.load(SeqCst)
}

/// From now on libmspti has threads of our making.
pub fn note_that_mspti_runs() {
    MSPTI_HAS_RUN.store(true, SeqCst);
}

/// Whether this process was forked from one in which the agent had started MSPTI.
pub fn inherited_mspti() -> bool {
    INHERITED_MSPTI.load(SeqCst)
}

/// Whether this process was forked while a tracer was being served, or from one that was.
pub fn was_forked_while_in_use() -> bool {
    FORKED_IN_USE.load(SeqCst)
}

/// Runs `work` between forks, so that no child inherits a half-updated loader, or a libmspti that has threads
/// but no guard. Only under the subscription's lock.
pub fn holding_forks<T>(work: impl FnOnce() -> T) -> T {
    HOLDS_FORKS.store(true, SeqCst);
    for _ in (0..FORK_HOLD_MS).take_while(|_| FORKS_UNDER_WAY.load(SeqCst) > 0) {
        sys::sleep_a_millisecond();
    }
    let result = work();
    HOLDS_FORKS.store(false, SeqCst);
    result
}

/// Puts our exit handler ahead of every destructor so far.
pub fn guard_exit() {
    // SAFETY: the handler stays valid, as this library is never unloaded.
    unsafe { on_exit(at_exit, ptr::null_mut()) };
}

/// The same, for after each call that starts libmspti. Only its first start builds anything, so only that counts.
pub fn guard_exit_while_new() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    if CALLS.fetch_update(SeqCst, SeqCst, |calls| (calls < 12).then_some(calls + 1)).is_ok() {
        guard_exit();
    }
}

extern "C" fn before_fork() {
    // SAFETY: `errno` is this thread's own.
    let errno = unsafe { &mut *libc::__errno_location() };
    let saved = *errno;
    FORKS_UNDER_WAY.fetch_add(1, SeqCst);
    for _ in (0..FORK_HOLD_MS).take_while(|_| HOLDS_FORKS.load(SeqCst)) {
        FORKS_UNDER_WAY.fetch_sub(1, SeqCst);
        sys::sleep_a_millisecond();
        FORKS_UNDER_WAY.fetch_add(1, SeqCst);
    }
    *errno = saved;
}

/// A fork that was under way when the handlers were registered may run this one without the other.
extern "C" fn after_fork() {
    let _ = FORKS_UNDER_WAY.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
}

extern "C" fn in_forked_child() {
    HOLDS_FORKS.store(false, SeqCst);
    FORKS_UNDER_WAY.store(0, SeqCst);
    FORKED_IN_USE.fetch_or(socket::close_inherited(), SeqCst);
    INHERITED_MSPTI.store(mspti_has_run(), SeqCst);
    crate::operators::fall_silent();
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    if inherited_mspti() {
        // SAFETY: the process is ending. Its buffered output is written, as `exit` would have done.
        unsafe {
            libc::fflush(ptr::null_mut());
            libc::_exit(status);
        }
    }
    if !was_forked_while_in_use()
        && let Some(mut subscription) = SUBSCRIPTION.lock_within(EXIT_WAIT_SECONDS)
    {
        subscription.end_for_exit();
    }
}
