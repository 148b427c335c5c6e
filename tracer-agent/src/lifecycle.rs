//! Keeps the job's `fork` and `exit` working while the agent is in it.
//!
//! A fork waits while the agent does something that a child must not inherit half-done. An exit first stops MSPTI,
//! whose threads would otherwise call into libraries that are being destroyed.

use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::SeqCst};

use tracer_common::exit_handlers::AGENT_MARK;

use crate::exit_list::ExitList;
use crate::subscription::SUBSCRIPTION;
use crate::{hooks, python, socket, sys};

/// A library constructor that forks holds the lock that our `dlopen` waits for, so the hold must be bounded.
const FORK_HOLD_MS: u32 = 500;
/// Longer than a device may take to answer a stop.
const EXIT_WAIT_SECONDS: i64 = 15;

/// How many things the agent is doing that a forked child must not inherit half-done.
static FORK_HOLDS: AtomicU32 = AtomicU32::new(0);
static FORKS_UNDER_WAY: AtomicU32 = AtomicU32::new(0);
static MSPTI_HAS_RUN: AtomicBool = AtomicBool::new(false);
static INHERITED_MSPTI: AtomicBool = AtomicBool::new(false);
static FORKED_IN_USE: AtomicBool = AtomicBool::new(false);
/// The process that the fork handlers last saw. A fork that was under way when they were registered skips them.
static KNOWN_PID: AtomicI32 = AtomicI32::new(0);
/// Its address also stands for this library in the list of exit handlers.
static IS_EXITING: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    // `pthread_atfork` and `atexit` are not in the shared libc.
    fn __register_atfork(
        prepare: extern "C" fn(),
        parent: extern "C" fn(),
        child: extern "C" fn(),
        library: *const c_void,
    ) -> c_int;
    fn __cxa_atexit(handler: extern "C" fn(u64), argument: u64, library: *const AtomicBool) -> c_int;
}

pub fn watch_forks_and_exit() {
    KNOWN_PID.store(sys::process_id(), SeqCst);
    // SAFETY: the handlers stay valid, as this library is never unloaded.
    unsafe { __register_atfork(before_fork, after_fork, in_forked_child, ptr::null()) };
    add_exit_handler();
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

/// Whether this process may have been forked while a tracer was being served, or from one that was.
pub fn was_forked_while_in_use() -> bool {
    FORKED_IN_USE.load(SeqCst) || KNOWN_PID.load(SeqCst) != sys::process_id()
}

/// A Python job shows its end well before it calls `exit`.
pub fn is_job_ending() -> bool {
    is_exiting() || python::is_finalizing()
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// Runs `work` between forks, so that no child inherits a half-updated loader or a lock that is held.
pub fn holding_forks<T>(work: impl FnOnce() -> T) -> T {
    FORK_HOLDS.fetch_add(1, SeqCst);
    for _ in (0..FORK_HOLD_MS).take_while(|_| FORKS_UNDER_WAY.load(SeqCst) > 0) {
        sys::sleep_a_millisecond();
    }
    let result = work();
    FORK_HOLDS.fetch_sub(1, SeqCst);
    result
}

/// Exit handlers run newest first, so ours is added again whenever the job has added one.
pub fn keep_exit_handler_first(list: ExitList) {
    if !is_exiting() && list.first_library() != Some(ptr::from_ref(&IS_EXITING) as u64) {
        add_exit_handler();
    }
}

/// glibc's lock on the list is not reset by a fork, so a child that inherited it would never exit.
fn add_exit_handler() {
    // SAFETY: the handler stays valid, as this library is never unloaded.
    holding_forks(|| unsafe { __cxa_atexit(at_exit, AGENT_MARK, &raw const IS_EXITING) });
}

extern "C" fn before_fork() {
    // SAFETY: `errno` is this thread's own.
    let errno = unsafe { &mut *libc::__errno_location() };
    let saved = *errno;
    FORKS_UNDER_WAY.fetch_add(1, SeqCst);
    for _ in (0..FORK_HOLD_MS).take_while(|_| FORK_HOLDS.load(SeqCst) > 0) {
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
    FORK_HOLDS.store(0, SeqCst);
    FORKS_UNDER_WAY.store(0, SeqCst);
    FORKED_IN_USE.fetch_or(socket::close_inherited(), SeqCst);
    KNOWN_PID.store(sys::process_id(), SeqCst);
    INHERITED_MSPTI.store(mspti_has_run(), SeqCst);
    crate::operators::fall_silent();
}

extern "C" fn at_exit(_mark: u64) {
    if IS_EXITING.swap(true, SeqCst) {
        return;
    }
    if was_forked_while_in_use() {
        // A report from a later destructor would wait for a lock that a thread of the parent held.
        hooks::mute_launches();
        hooks::mute_calls();
    } else if let Some(mut subscription) = SUBSCRIPTION.lock_within(EXIT_WAIT_SECONDS) {
        subscription.end_for_exit();
    }
}
