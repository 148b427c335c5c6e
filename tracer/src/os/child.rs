//! Runs a little work in a forked child, where it can be killed without harm to the tracer.

use std::fs::File;
use std::io::{self, Read, Write};
use std::panic::{self, AssertUnwindSafe};

use nix::fcntl::OFlag;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork, pipe2};

/// Returns how the child ended and what `work` returned, which is empty if it did not return.
///
/// `work` may allocate, but must not log or print: another thread may have held those locks at the fork.
pub fn run(work: impl FnOnce() -> Vec<u8>) -> io::Result<(WaitStatus, Vec<u8>)> {
    let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
    // SAFETY: the child takes no lock but the allocator's, which the C library makes safe across a fork,
    // and it leaves through `_exit`, so none of the parent's state is dropped twice.
    match unsafe { fork() }? {
        ForkResult::Child => {
            let answer = panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_default();
            let _ = File::from(writer).write_all(&answer);
            // SAFETY: see above.
            unsafe { libc::_exit(0) }
        }
        ForkResult::Parent { child } => {
            drop(writer);
            let mut answer = Vec::new();
            File::from(reader).read_to_end(&mut answer)?;
            Ok((waitpid(child, None)?, answer))
        }
    }
}
