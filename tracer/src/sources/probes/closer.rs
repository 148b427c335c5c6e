//! Closes probes that are perf events. The kernel takes them one after another, at a tenth of a second each.
//!
//! While other captures of this process go on, a thread works through them. The last capture leaves the rest to a
//! child, whose exit closes them while the user has the prompt back.

use std::fs::{self, DirEntry};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use super::links::Link;

struct Spent {
    leases: usize,
    links: Vec<Link>,
    has_thread: bool,
}

static SPENT: Mutex<Spent> = Mutex::new(Spent {
    leases: 0,
    links: Vec::new(),
    has_thread: false,
});
/// Held while a link is being closed. It is taken after [`SPENT`].
static CLOSING: Mutex<()> = Mutex::new(());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The right to have links. Whoever holds one must end it with all that it has left.
pub struct Lease(());

impl Lease {
    pub fn take() -> Self {
        lock(&SPENT).leases += 1;
        Self(())
    }

    pub fn end(self, links: Vec<Link>) {
        let mut spent = lock(&SPENT);
        spent.leases -= 1;
        spent.links.extend(links);
        if spent.leases == 0 && !spent.links.is_empty() {
            let _closing = lock(&CLOSING);
            hand_to_child(std::mem::take(&mut spent.links));
        } else if !spent.has_thread {
            spent.has_thread = thread::Builder::new().spawn(close_one_by_one).is_ok();
        }
    }
}

fn close_one_by_one() {
    loop {
        let mut spent = lock(&SPENT);
        let Some(link) = spent.links.pop() else {
            return spent.has_thread = false;
        };
        let _closing = lock(&CLOSING);
        drop(spent);
        drop(link);
    }
}

/// `links` must be all the links that this process has.
fn hand_to_child(links: Vec<Link>) {
    let Ok((wait_for_us, _until_here)) = nix::unistd::pipe() else {
        return;
    };
    let Ok(entries) = fs::read_dir("/proc/self/fd") else {
        return;
    };
    let is_probe = |entry: &DirEntry| {
        let target = fs::read_link(entry.path()).unwrap_or_default();
        [
            "anon_inode:[perf_event]",
            "anon_inode:bpf_link",
            "anon_inode:bpf-link",
        ]
        .iter()
        .any(|kind| target == Path::new(kind))
    };
    let (probes, others): (Vec<_>, Vec<_>) = entries.flatten().partition(is_probe);
    let numbers = |entries: Vec<DirEntry>| {
        entries
            .iter()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect()
    };
    let (probes, others): (Vec<i32>, Vec<i32>) = (numbers(probes), numbers(others));

    // SAFETY: the child makes only system calls. The parent closes the links' descriptors itself, after
    // forgetting the links, whose own drop would wait for each probe to be removed.
    unsafe {
        match libc::fork() {
            0 => {
                for other in others
                    .into_iter()
                    .filter(|other| *other != wait_for_us.as_raw_fd())
                {
                    libc::close(other);
                }
                libc::read(wait_for_us.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
            1.. => {
                std::mem::forget(links);
                for probe in probes {
                    libc::close(probe);
                }
            }
            _ => {}
        }
    }
}
