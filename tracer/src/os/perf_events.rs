//! Opens perf events that belong to one thread.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use aya_obj::generated::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};

/// The request for a disabled event of this type, with all else zero.
pub fn disabled_event(event_type: u32) -> perf_event_attr {
    // SAFETY: the structure holds only integers.
    let mut request: perf_event_attr = unsafe { std::mem::zeroed() };
    request.type_ = event_type;
    request.size = size_of::<perf_event_attr>() as u32;
    request.set_disabled(1);
    request
}

/// Opens an event that follows the thread to any core.
pub fn open(request: &perf_event_attr, tid: u32) -> io::Result<OwnedFd> {
    let (any_cpu, no_group) = (-1, -1);
    let flags = u64::from(PERF_FLAG_FD_CLOEXEC);
    // SAFETY: the kernel only reads a request of the right size, and it checks any address in it. A descriptor that it
    // returns is ours alone.
    unsafe {
        match libc::syscall(
            libc::SYS_perf_event_open,
            &raw const *request,
            tid,
            any_cpu,
            no_group,
            flags,
        ) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}
