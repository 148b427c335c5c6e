//! Closes probes that are perf events. The kernel closes them one after another, at a tenth of a second each.
//!
//! While other captures of this process go on, a thread closes them. The last capture leaves the rest to a child
//! process, whose exit closes them after the user has got the prompt back.

use std::fs;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashSet;

use super::link::Link;
use crate::os::threads;

/// The links that wait to be closed, from all captures of this process.
struct CloseQueue {
    /// How many captures still have links of their own.
    leases: usize,
    links: Vec<Link>,
    has_thread: bool,
}

static QUEUE: Mutex<CloseQueue> = Mutex::new(CloseQueue {
    leases: 0,
    links: Vec::new(),
    has_thread: false,
});
/// Held while a link is being closed. It is taken after [`QUEUE`].
static CLOSING: Mutex<()> = Mutex::new(());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A capture's registration as an owner of links. The capture must end it with all the links that it has left.
pub struct Lease(());

impl Lease {
    pub fn take() -> Self {
        lock(&QUEUE).leases += 1;
        Self(())
    }

    pub fn end(self, links: Vec<Link>) {
        let mut queue = lock(&QUEUE);
        queue.leases -= 1;
        queue.links.extend(links);
        if queue.leases == 0 && !queue.links.is_empty() {
            let _closing = lock(&CLOSING);
            close_in_child(std::mem::take(&mut queue.links));
        } else if !queue.has_thread {
            queue.has_thread = threads::spawn("probe-closer", close_one_by_one).is_ok();
        }
    }
}

fn close_one_by_one() {
    loop {
        let mut queue = lock(&QUEUE);
        let Some(link) = queue.links.pop() else {
            queue.has_thread = false;
            return;
        };
        let _closing = lock(&CLOSING);
        drop(queue);
        drop(link);
    }
}

/// Forks a child that holds the links until we have closed our copies, so that its exit does the slow part.
fn close_in_child(links: Vec<Link>) {
    // The child reads from this pipe, and so waits until this function returns.
    let Ok((pipe_reader, _pipe_writer)) = nix::unistd::pipe() else {
        return;
    };
    let Ok(entries) = fs::read_dir("/proc/self/fd") else {
        return;
    };
    let kept: HashSet<RawFd> = links
        .iter()
        .chain([&pipe_reader])
        .map(AsRawFd::as_raw_fd)
        .collect();
    let others: Vec<RawFd> = entries
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|descriptor| !kept.contains(descriptor))
        .collect();

    // SAFETY: the child makes only system calls, and never returns to code that uses the descriptors it has closed.
    unsafe {
        if libc::fork() == 0 {
            for other in &others {
                libc::close(*other);
            }
            libc::read(pipe_reader.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
    drop(links);
}
