//! Holds a process that has just opened its first device until the tracer is ready, so that no step is lost.
//!
//! The gate connects to the tracer, and waits for that connection to close. So the process goes on at once if the
//! tracer is done, has died or does not exist, and after a minute if the tracer is stuck. The gate does nothing in any
//! other process.

#![no_std]

use core::ffi::{CStr, c_int, c_void};
use core::sync::atomic::{AtomicI32, AtomicPtr, Ordering};
use core::{mem, ptr};

use tracer_common::gate::SOCKET_VARIABLE;

const FUNCTION_NAME: &CStr = c"aclrtSetDevice";
const LIBRARIES: [&CStr; 2] = [c"libascendcl.so", c"libacl_rt.so"];
const ACL_ERROR_INTERNAL_ERROR: c_int = 500_000;
const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;
const PAUSE_NS: i64 = 2_000_000;
const TRACER_TIMEOUT_SECONDS: i64 = 60;
/// The size of `sockaddr_un::sun_path`.
const SOCKET_PATH_BYTES: usize = 108;

/// CANN's own `aclrtSetDevice`, once it has been found.
static REAL_FUNCTION: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
/// The process that has been through the gate. A forked child has another pid, so it is held too.
static PASSED_PID: AtomicI32 = AtomicI32::new(0);

/// Takes the place of CANN's function: calls that, and then waits for the tracer.
#[unsafe(export_name = "aclrtSetDevice")]
pub extern "C" fn set_device(device: i32) -> c_int {
    let Some(real) = real_function() else {
        return ACL_ERROR_INTERNAL_ERROR;
    };
    let result = real(device);
    // SAFETY: `errno` is this thread's own, and `getpid` has no preconditions.
    unsafe {
        let pid = libc::getpid();
        if result == 0 && PASSED_PID.swap(pid, Ordering::AcqRel) != pid {
            let errno = *libc::__errno_location();
            wait_for_tracer();
            *libc::__errno_location() = errno;
        }
    }
    result
}

fn real_function() -> Option<extern "C" fn(i32) -> c_int> {
    let mut real = REAL_FUNCTION.load(Ordering::Acquire);
    // SAFETY: the names are C strings, nothing new is loaded, and what is found has this function's own type.
    unsafe {
        if real.is_null() {
            real = libc::dlsym(libc::RTLD_NEXT, FUNCTION_NAME.as_ptr());
        }
        // Python loads an extension's libraries out of the global search order.
        for name in LIBRARIES {
            if !real.is_null() {
                break;
            }
            let library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !library.is_null() {
                real = libc::dlsym(library, FUNCTION_NAME.as_ptr());
            }
        }
        REAL_FUNCTION.store(real, Ordering::Release);
        mem::transmute(real)
    }
}

fn wait_for_tracer() {
    let Some(address) = tracer_address() else {
        return;
    };
    let socket_type = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: `address` is as long as `connect` is told, and the descriptor is ours.
    unsafe {
        let socket = libc::socket(libc::AF_UNIX, socket_type, 0);
        if socket < 0 {
            return;
        }
        if libc::connect(socket, (&raw const address).cast(), size_of_val(&address) as _) == 0 {
            wait_until_closed(socket);
        }
        libc::close(socket);
    }
}

fn tracer_address() -> Option<libc::sockaddr_un> {
    // SAFETY: `getenv` gives null or a C string.
    let path = unsafe {
        let value = libc::getenv(SOCKET_VARIABLE.as_ptr());
        if value.is_null() {
            return None;
        }
        CStr::from_ptr(value).to_bytes()
    };
    let mut address = libc::sockaddr_un {
        sun_family: libc::AF_UNIX as _,
        sun_path: [0; SOCKET_PATH_BYTES],
    };
    // The last byte stays a NUL.
    for (to, from) in address.sun_path.iter_mut().take(SOCKET_PATH_BYTES - 1).zip(path) {
        *to = *from as _;
    }
    Some(address)
}

fn wait_until_closed(socket: c_int) {
    let deadline = now().tv_sec.wrapping_add(TRACER_TIMEOUT_SECONDS);
    let mut entry = libc::pollfd {
        fd: socket,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: one valid entry.
    while unsafe { libc::poll(&raw mut entry, 1, 0) } <= 0 && now().tv_sec < deadline {
        pause();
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

/// Sleeps in a futex wait with an absolute deadline, because the tracer can borrow a thread that waits in this way.
fn pause() {
    let never_woken = 0u32;
    let mut deadline = now();
    deadline.tv_nsec = deadline.tv_nsec.wrapping_add(PAUSE_NS);
    if deadline.tv_nsec >= NANOSECONDS_PER_SECOND {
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
