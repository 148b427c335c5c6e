//! Every file system call that differs between operating systems.
//!
//! `linux.rs` and `portable.rs` offer the same functions, and `system` is the one in use. On Linux the tracer is often
//! root, and may write where other users can write too, so `linux.rs` checks every link and owner. On macOS and Windows
//! only the commands that read captures exist. They run as an ordinary user, so `portable.rs` works with plain paths.

#[cfg(target_os = "linux")]
pub mod linux;
#[cfg(any(test, not(target_os = "linux")))]
pub(crate) mod portable;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::Path;

use anyhow::Result;

#[cfg(target_os = "linux")]
pub(crate) use self::linux as system;
#[cfg(not(target_os = "linux"))]
pub(crate) use self::portable as system;
use crate::model::{Diagnose, Diagnostic};

/// Opens a regular file for reading, and refuses anything else. It never waits, as opening a pipe would.
pub fn open_regular(path: &Path) -> Result<File> {
    system::open_if_regular(path)?.diagnose(|| {
        Diagnostic::new("it is not a regular file")
            .with_advice("A capture is read more than once, so save it first.")
    })
}

/// Whether two paths lead to the same regular file or directory.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    // The library opens both, which would wait for ever on a pipe.
    let is_safe_to_open = |path: &Path| path.is_file() || path.is_dir();
    is_safe_to_open(first)
        && is_safe_to_open(second)
        && same_file::is_same_file(first, second).unwrap_or(false)
}
