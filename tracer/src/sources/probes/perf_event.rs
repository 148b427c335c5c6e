//! Probes that are perf events, for kernels without `uprobe_multi`.
//!
//! The events stay disabled, which aya cannot do. They belong to the job's main thread, and Linux would switch each
//! enabled event out and in again whenever that thread leaves its core. The BPF program runs whether its event is
//! enabled or not, as it also does in the job's other threads, where the event never is.

use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, anyhow};

use crate::os::perf_events;

const EVENT_TYPE_FILE: &str = "/sys/bus/event_source/devices/uprobe/type";
const CONFIG_RETURN: u64 = 1;
const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = 0x4004_2408;

/// Makes `program` run when the process executes the instruction at this offset of the file.
pub fn attach(program: BorrowedFd, file: &Path, offset: u64, pid: u32, on_return: bool) -> Result<OwnedFd> {
    let event_type = fs::read_to_string(EVENT_TYPE_FILE)
        .map_err(|error| anyhow!("cannot read {EVENT_TYPE_FILE}: {error}"))?;
    let path = CString::new(file.as_os_str().as_bytes())?;
    let mut request = perf_events::disabled_event(event_type.trim().parse()?);
    request.config = if on_return { CONFIG_RETURN } else { 0 };
    request.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
    request.__bindgen_anon_4.probe_offset = offset;
    let event = perf_events::open(&request, pid).context("perf_event_open failed")?;
    // SAFETY: this request takes a descriptor, and both descriptors are open.
    match unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) } {
        ..0 => Err(io::Error::last_os_error()).context("PERF_EVENT_IOC_SET_BPF failed"),
        _ => Ok(event),
    }
}
