//! Holds a process that has just opened its first device until the tracer is ready, so that no step is lost.
//!
//! It connects to the tracer and waits for that connection to close. So a tracer that is done, has died or never
//! was lets it go at once, and one that is stuck does so after a minute. It does nothing in any other process.

#![no_std]

use core::ffi::{CStr, c_int, c_void};
use core::sync::atomic::{AtomicI32, AtomicPtr, Ordering};
use core::{mem, ptr};

use tracer_common::gate::SOCKET_VARIABLE;

const NAME: &CStr = c"aclrtSetDevice";
const LIBRARIES: [&CStr; 2] = [c"libascendcl.so", c"libacl_rt.so"];
const ACL_ERROR_INTERNAL_ERROR: c_int = 500_000;
const PAUSE_NS: i64 = 2_000_000;
const MAX_SECONDS: i64 = 60;

static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
/// The process that has been through the gate. A fork is another.
static PASSED: AtomicI32 = AtomicI32::new(0);

#[unsafe(export_name = "aclrtSetDevice")]
pub extern "C" fn set_device(device: i32) -> c_int {
    let Some(real) = real_function() else {
        return ACL_ERROR_INTERNAL_ERROR;
    };
    let result = real(device);
    // SAFETY: `errno` is this thread's own, and `getpid` has no preconditions.
    unsafe {
        let pid = libc::getpid();
        if result == 0 && PASSED.swap(pid, Ordering::AcqRel) != pid {
            let errno = *libc::__errno_location();
            wait_for_tracer();
            *libc::__errno_location() = errno;
        }
    }
    result
}

fn real_function() -> Option<extern "C" fn(i32) -> c_int> {
    let mut real = REAL.load(Ordering::Acquire);
    // SAFETY: the names are C strings, nothing new is loaded, and what is found has this function's own type.
    unsafe {
        if real.is_null() {
            real = libc::dlsym(libc::RTLD_NEXT, NAME.as_ptr());
        }
        // Python loads an extension's libraries out of the global search order.
        for name in LIBRARIES {
            if real.is_null() {
                let library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
                real = if library.is_null() {
                    library
                } else {
                    libc::dlsym(library, NAME.as_ptr())
                };
            }
        }
        REAL.store(real, Ordering::Release);
        mem::transmute(real)
    }
}

fn wait_for_tracer() {
    // SAFETY: `getenv` gives null or a C string, `address` is as long as `connect` is told, and the descriptor is ours.
    unsafe {
        let path = libc::getenv(SOCKET_VARIABLE.as_ptr());
        if path.is_null() {
            return;
        }
        let mut address = libc::sockaddr_un {
            sun_family: libc::AF_UNIX as _,
            sun_path: [0; 108],
        };
        for (to, from) in address
            .sun_path
            .iter_mut()
            .take(107)
            .zip(CStr::from_ptr(path).to_bytes())
        {
            *to = *from as _;
        }
        let socket = libc::socket(
            libc::AF_UNIX,
            libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK,
            0,
        );
        if socket < 0 {
            return;
        }
        if libc::connect(socket, (&raw const address).cast(), size_of_val(&address) as _) == 0 {
            let (give_up_at, mut entry) = (
                now().tv_sec.wrapping_add(MAX_SECONDS),
                libc::pollfd {
                    fd: socket,
                    events: libc::POLLIN,
                    revents: 0,
                },
            );
            while libc::poll(&raw mut entry, 1, 0) <= 0 && now().tv_sec < give_up_at {
                pause();
            }
        }
        libc::close(socket);
    }
}

fn now() -> libc::timespec {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it writes only to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time
}

/// A futex wait with an absolute deadline, because that is one in which the tracer can borrow this thread.
fn pause() {
    let (mut deadline, never_woken) = (now(), 0u32);
    deadline.tv_nsec = deadline.tv_nsec.wrapping_add(PAUSE_NS);
    if deadline.tv_nsec >= 1_000_000_000 {
        deadline = libc::timespec {
            tv_sec: deadline.tv_sec.wrapping_add(1),
            tv_nsec: 0,
        };
    }
    let operation = libc::FUTEX_WAIT_BITSET | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: it reads only the two locals.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            &raw const never_woken,
            operation,
            0,
            &raw const deadline,
            0,
            u32::MAX,
        )
    };
}

/// Nothing defines the function called here; see the agent's handler.
#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn npu_trace_agent_can_panic() -> !;
    }
    npu_trace_agent_can_panic()
}
