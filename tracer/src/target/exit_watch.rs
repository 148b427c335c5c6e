//! Learns how a process that is not our child has ended.
//!
//! Its status is in `/proc` until its parent collects it, and launchers do that about 0.1 s later. From Linux 6.15 on,
//! a pidfd keeps the status for good.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError, Weak};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tracer_analysis::model::logs::ExitStatus;

use super::process::Process;
use crate::os::threads;

/// `_IOWR(0xFF, 11, struct pidfd_info)` for the first version of that struct, which has 64 bytes.
const PIDFD_GET_INFO: u32 = 0xC040_FF0B;
const PIDFD_INFO_EXIT: u64 = 1 << 3;

/// The kernel's `struct pidfd_info`.
#[repr(C)]
#[derive(Default)]
struct PidfdInfo {
    mask: u64,
    cgroup: u64,
    ids: [u32; 11],
    exit_code: i32,
}

/// How one process has ended.
#[derive(Clone, Copy)]
pub struct Exit {
    /// It is `None` if its parent collected the status first.
    pub status: Option<ExitStatus>,
    /// A process that ended earlier has a lower number.
    pub order: u64,
}

/// The end of one process, once it has come.
pub struct ExitWatch {
    process: Process,
    pidfd: OwnedFd,
    exit: OnceLock<Exit>,
}

/// One epoll instance for all watches, because it reports them in the order in which they became ready.
struct Watcher {
    epoll: Epoll,
    watches: Mutex<Vec<Weak<ExitWatch>>>,
}

static WATCHER: LazyLock<Option<Arc<Watcher>>> = LazyLock::new(|| {
    let watcher = Arc::new(Watcher {
        epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok()?,
        watches: Mutex::default(),
    });
    let for_thread = watcher.clone();
    threads::spawn("exits", move || for_thread.run()).ok()?;
    Some(watcher)
});

impl Watcher {
    fn run(&self) {
        for order in 0.. {
            let mut events = [EpollEvent::empty()];
            if self.epoll.wait(&mut events, EpollTimeout::NONE) != Ok(1) {
                continue;
            }
            let watches = self.watches.lock().unwrap_or_else(PoisonError::into_inner);
            let mut watches = watches.iter().filter_map(Weak::upgrade);
            if let Some(watch) = watches.find(|watch| watch.key() == events[0].data()) {
                let status = status_of_zombie(&watch.process).or_else(|| status_of_collected(&watch.pidfd));
                let status = status.map(decode);
                watch.exit.get_or_init(|| Exit { status, order });
            }
        }
    }
}

impl ExitWatch {
    /// Returns `None` if the process cannot be watched.
    pub fn start(process: Process) -> Option<Arc<Self>> {
        let watcher = WATCHER.as_ref()?;
        let watch = Arc::new(Self {
            pidfd: pidfd_open(Pid::from_raw(process.pid() as i32)?, PidfdFlags::empty()).ok()?,
            process,
            exit: OnceLock::new(),
        });
        let mut watches = watcher.watches.lock().unwrap_or_else(PoisonError::into_inner);
        watches.retain(|watch| watch.strong_count() > 0);
        watches.push(Arc::downgrade(&watch));
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, watch.key());
        watcher.epoll.add(&watch.pidfd, event).ok()?;
        Some(watch)
    }

    /// A descriptor's number alone could be reused before its event has been read.
    fn key(&self) -> u64 {
        u64::from(self.process.pid()) << 32 | self.pidfd.as_raw_fd() as u64
    }

    /// It is `None` while the process runs.
    pub fn exit(&self) -> Option<Exit> {
        self.exit.get().copied()
    }

    /// Whether the process has given up its memory, but has not ended yet.
    pub fn is_exiting(&self) -> bool {
        self.exit().is_none() && self.process.path("exe").read_link().is_err()
    }
}

fn status_of_zombie(process: &Process) -> Option<i32> {
    let stat = procfs::process::Process::new(process.pid() as i32)
        .ok()?
        .stat()
        .ok()?;
    stat.exit_code.filter(|_| stat.starttime == process.start_time())
}

fn status_of_collected(pidfd: &OwnedFd) -> Option<i32> {
    let mut info = PidfdInfo {
        mask: PIDFD_INFO_EXIT,
        ..PidfdInfo::default()
    };
    // SAFETY: the request states the size of `info`, and the kernel writes no more than that, all of it integers.
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), PIDFD_GET_INFO as _, &raw mut info) };
    (result == 0 && info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
}

fn decode(status: i32) -> ExitStatus {
    if libc::WIFSIGNALED(status) {
        ExitStatus::Signal(libc::WTERMSIG(status) as u32)
    } else {
        ExitStatus::Code(libc::WEXITSTATUS(status) as u32)
    }
}
