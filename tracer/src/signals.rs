//! The signals that every command treats alike.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

use signal_hook::consts::{SIGHUP, SIGXFSZ};

/// Under `nohup`, a command is meant to outlive its terminal. To be asked before any handler of hang-ups is set.
pub fn is_hang_up_ignored() -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in the old one, and all zeros are a valid action too.
    unsafe {
        libc::sigaction(SIGHUP, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// A limit on the size of files then fails the write, like a full disk.
pub fn survive_size_limit() -> io::Result<()> {
    signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop)
}
