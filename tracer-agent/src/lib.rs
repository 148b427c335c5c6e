//! The agent: the library that npu-trace loads into a job. It drives the job's own libmspti, and copies the records
//! to each tracer's ring.
//!
//! The agent must never harm the job. So it has no constructor, signal handler or file, and no path that can panic,
//! and no thread of the job ever waits for a tracer. Each tracer is served by one thread, which ends with its socket,
//! so an idle agent has no thread and no descriptor. The library is never unloaded, because libmspti keeps pointers
//! into it.
//!
//! Start reading at `server`, which handles a tracer's requests, and at `subscription`, which carries them out.

#![no_std]

mod activity;
mod backlog;
mod buffers;
mod clients;
mod devices;
mod exit;
mod exit_list;
mod forks;
mod hooks;
mod image;
mod loader;
mod lock;
mod mspti;
mod operator_item;
mod operators;
mod python;
mod queue;
mod ranges;
mod record_function;
mod response;
mod ring;
mod server;
mod socket;
mod subscription;
mod sys;

use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::{AtomicU32, Ordering};

use crate::socket::Socket;

/// Tracers read this from outside; see [`tracer_common::control::READY_SYMBOL`].
#[unsafe(export_name = "npu_trace_agent_ready")]
pub static READY: AtomicU32 = AtomicU32::new(0);

/// What a new thread needs to connect to a tracer.
struct TracerAddress {
    socket_name: u64,
    secret: u64,
}

/// Serves the first tracer, on the thread that loaded the library.
#[unsafe(no_mangle)]
pub extern "C" fn npu_trace_agent_serve(socket: c_int) {
    image::hide_own_name();
    forks::install_handlers();
    exit::install_handler(subscription::on_job_exit);
    READY.store(1, Ordering::Release);
    server::serve(Socket::adopt(socket));
}

/// Accepts a later tracer. This runs on a thread borrowed from the job, so it only starts a thread.
#[unsafe(no_mangle)]
pub extern "C" fn npu_trace_agent_accept(socket_name: u64, secret: u64) {
    sys::preserving_errno(|| {
        // SAFETY: the allocation is checked before it is written. Either the new thread frees it, or this one does.
        unsafe {
            let address = libc::malloc(size_of::<TracerAddress>());
            if address.is_null() {
                return;
            }
            address
                .cast::<TracerAddress>()
                .write(TracerAddress { socket_name, secret });
            let mut thread = 0;
            if libc::pthread_create(&raw mut thread, ptr::null(), connect_and_serve, address) != 0 {
                libc::free(address);
            }
        }
    });
}

extern "C" fn connect_and_serve(argument: *mut c_void) -> *mut c_void {
    // SAFETY: `npu_trace_agent_accept` allocated and filled the address, and gave it to this thread alone.
    let address = unsafe {
        libc::pthread_detach(libc::pthread_self());
        let address = argument.cast::<TracerAddress>().read();
        libc::free(argument);
        address
    };
    if let Some(socket) = Socket::connect(address.socket_name, address.secret) {
        server::serve(socket);
    }
    ptr::null_mut()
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
