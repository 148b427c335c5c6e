//! Keeps the job's `exit` working while the agent is in it.
//!
//! The agent's exit handler runs before all others. It stops MSPTI, whose threads would otherwise call into libraries
//! that are being destroyed.

use core::ffi::c_int;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicUsize};
use core::{mem, ptr};

use tracer_common::exit_handlers::AGENT_MARK;

use crate::exit_list::ExitList;
use crate::{forks, python};

/// The address of this flag also stands for the agent's library in the list of exit handlers.
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The function that [`install_handler`] was given, or 0 before that.
static ON_EXIT: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    // `atexit` is not in the shared libc.
    fn __cxa_atexit(handler: extern "C" fn(u64), argument: u64, library: *const AtomicBool) -> c_int;
}

/// Has the job's `exit` call `on_exit` once, on the thread that exits.
pub fn install_handler(on_exit: fn()) {
    ON_EXIT.store(on_exit as usize, SeqCst);
    register_handler();
}

/// Exit handlers run newest first, so ours is registered again whenever the job has added one.
pub fn keep_handler_first(list: ExitList) {
    let own_library = ptr::from_ref(&IS_EXITING) as u64;
    if !is_exiting() && list.first_library() != Some(own_library) {
        register_handler();
    }
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// A Python job shows its end well before it calls `exit`.
pub fn is_job_ending() -> bool {
    is_exiting() || python::is_finalizing()
}

/// glibc's lock on the list is not reset by a fork, so a child that inherited it would never exit.
fn register_handler() {
    // SAFETY: the handler stays valid, as this library is never unloaded.
    forks::holding_forks(|| unsafe { __cxa_atexit(handle_exit, AGENT_MARK, &raw const IS_EXITING) });
}

extern "C" fn handle_exit(_mark: u64) {
    // The handler may be in the list several times.
    if IS_EXITING.swap(true, SeqCst) {
        return;
    }
    // SAFETY: the value is 0 or a function of that type.
    let on_exit = unsafe { mem::transmute::<usize, Option<fn()>>(ON_EXIT.load(SeqCst)) };
    if let Some(on_exit) = on_exit {
        on_exit();
    }
}
