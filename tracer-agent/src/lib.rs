//! The guest in the job: it drives the job's own libmspti and copies the records to each tracer's ring.
//!
//! The rules of a guest: no constructor, signal handler or file; no path that can panic; no job thread ever
//! waits for a tracer. Each tracer is served by one thread, which ends with its socket, so an idle agent has no
//! thread and no descriptor. The library is never unloaded, because libmspti keeps pointers into it.

#![no_std]

mod activity;
mod backlog;
mod buffers;
mod client;
mod exit_list;
mod hooks;
mod image;
mod lifecycle;
mod loader;
mod mspti;
mod nudge;
mod operators;
mod python;
mod queue;
mod ranges;
mod record_function;
mod ring;
mod socket;
mod subscription;
mod sys;

use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::{AtomicU32, Ordering};

/// Read by tracers from outside; see [`tracer_common::control::READY_SYMBOL`].
#[unsafe(export_name = "npu_trace_agent_ready")]
pub static READY: AtomicU32 = AtomicU32::new(0);

/// Serves the first tracer, on the thread that loaded the library.
#[unsafe(no_mangle)]
pub extern "C" fn npu_trace_agent_serve(socket: c_int) {
    image::hide_own_name();
    lifecycle::watch_forks_and_exit();
    READY.store(1, Ordering::Release);
    client::serve(socket::Socket::adopt(socket));
}

/// Takes on a later tracer. This runs on a thread borrowed from the job, so it only starts a thread.
#[unsafe(no_mangle)]
pub extern "C" fn npu_trace_agent_accept(name: u64, secret: u64) {
    extern "C" fn connect_and_serve(invitation: *mut c_void) -> *mut c_void {
        // SAFETY: the block below allocated and filled these two words, and gave them to this thread alone.
        let [name, secret] = unsafe {
            libc::pthread_detach(libc::pthread_self());
            let words = invitation.cast::<[u64; 2]>().read();
            libc::free(invitation);
            words
        };
        if let Some(socket) = socket::Socket::connect(name, secret) {
            client::serve(socket);
        }
        ptr::null_mut()
    }

    // SAFETY: `errno` is this thread's own, and the allocation is checked before it is written.
    unsafe {
        let errno = *libc::__errno_location();
        let invitation = libc::malloc(size_of::<[u64; 2]>());
        if !invitation.is_null() {
            invitation.cast::<[u64; 2]>().write([name, secret]);
            let mut thread = 0;
            if libc::pthread_create(&raw mut thread, ptr::null(), connect_and_serve, invitation) != 0 {
                libc::free(invitation);
            }
        }
        *libc::__errno_location() = errno;
    }
}

/// Nothing defines the function called here. If any path could panic, the library would import it,
/// which tracer/build.rs refuses.
#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn npu_trace_agent_can_panic() -> !;
    }
    npu_trace_agent_can_panic()
}
