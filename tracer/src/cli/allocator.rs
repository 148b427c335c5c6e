//! Sets how memory is allocated. Running out of it ends the process with advice, and not with an abort.

use std::alloc::{GlobalAlloc, Layout, System};

use super::status::Status;

const MESSAGE: &str = "error: there is not enough memory\n  \
    Raise the limit (`ulimit -v`, or the container's), or name fewer or smaller captures. A traced job is not affected.\n";

/// The system's allocator, except that it exits when an allocation fails.
pub struct Allocator;

/// Keeps freed memory for the next use. Reading one capture after another would otherwise spend a quarter of its time on
/// getting the same pages from Linux again.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [
        (libc::M_MMAP_THRESHOLD, 32 << 20),
        (libc::M_TRIM_THRESHOLD, 256 << 20),
        (libc::M_TOP_PAD, 64 << 20),
    ] {
        // SAFETY: the call takes only numbers, and refuses those that it does not know.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

fn exit_if_null(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        // SAFETY: the text is valid for its length, and neither call allocates or takes a lock.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(Status::Failed as i32)
        }
    }
    block
}

// SAFETY: every call is passed on unchanged, and its result is returned unchanged, or the process exits.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        exit_if_null(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        exit_if_null(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract, and the block came from `System`.
        exit_if_null(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract, and the block came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}
