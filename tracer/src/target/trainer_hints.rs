//! Cheap checks that suggest that a process is a trainer.

use std::fs;

use memchr::memmem;

use super::cann::LIBRARIES;
use super::process::Process;

const FRAMEWORK_LIBRARIES: [&str; 2] = ["libtorch_cpu.so", "libmindspore_"];
/// The threads of CANN's runtime, of torch_npu's queue, and of autograd for a device. A forked child has none of them.
const DEVICE_THREADS: [&str; 3] = ["RT_RECYCLE", "acl_thread", "pt_autograd_"];

/// Whether the process has loaded a framework or CANN.
pub fn may_train(pid: u32) -> bool {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let is_mapped = |name: &&str| memmem::find(&maps, format!("/{name}").as_bytes()).is_some();
    LIBRARIES.iter().chain(&FRAMEWORK_LIBRARIES).any(is_mapped)
}

/// Whether the process has a thread that starts only when a device is opened.
pub(super) fn has_device_threads(process: &Process) -> bool {
    let is_device_thread = |tid| {
        let name = fs::read(process.path(&format!("task/{tid}/comm"))).unwrap_or_default();
        DEVICE_THREADS
            .iter()
            .any(|prefix| name.starts_with(prefix.as_bytes()))
    };
    process.threads().into_iter().any(is_device_thread)
}
