//! The host memory of a process, and of the processes that it has started.
//!
//! Only the kernel's counters are read. `smaps` would show which pages are shared, but reading it holds a lock that the
//! job needs for each `mmap`.

use crate::sources::system::kernel_files::{field, read_text};
use crate::target::Process;

const MAX_WORKERS: usize = 256;
/// A worker that started this much later than its rank is probably one of those that are started anew for each epoch.
const MAX_FIRST_WORKER_DELAY_SECONDS: u64 = 600;

/// Host memory without the pages of files, in bytes.
#[derive(Clone, Copy, Default)]
pub struct HostUse {
    pub used: u64,
    /// The most since the start. The kernel's record includes the pages of files, so their present size is taken off.
    pub peak: u64,
}

impl HostUse {
    /// Returns `None` if the process has exited.
    pub fn of(process: &Process) -> Option<Self> {
        let status = read_text(process.path("status"));
        let bytes = |name| Some(field(&status, name)? as u64 * 1024);
        Some(Self {
            used: bytes("RssAnon")? + bytes("RssShmem")? + bytes("VmSwap").unwrap_or(0),
            peak: bytes("VmHWM")?.saturating_sub(bytes("RssFile")?),
        })
    }
}

/// The descendants of a rank at one moment, such as the workers of its data loader.
#[derive(Default)]
pub struct Workers {
    processes: Vec<Process>,
    /// Whether some may have replaced earlier workers, whose peaks are then lost.
    pub may_be_restarted: bool,
}

impl Workers {
    /// The processes in `other_ranks` are left out, with their descendants.
    pub fn of(rank: &Process, other_ranks: &[u32]) -> Self {
        let children_of = |process: &Process, tid: u32| -> Vec<Process> {
            let text = process.thread_text(tid, "children").unwrap_or_default();
            let pids = text.split_whitespace().filter_map(|pid| pid.parse().ok());
            let workers = pids.filter(|pid| !other_ranks.contains(pid)).take(MAX_WORKERS);
            workers.filter_map(|pid| Process::open(pid).ok()).collect()
        };
        let threads = rank.threads().into_iter();
        let mut unvisited: Vec<Process> = threads.flat_map(|tid| children_of(rank, tid)).collect();
        let mut processes = Vec::new();
        while processes.len() < MAX_WORKERS
            && let Some(worker) = unvisited.pop()
        {
            unvisited.extend(children_of(&worker, worker.pid()));
            processes.push(worker);
        }
        let latest_first_start =
            rank.start_time() + MAX_FIRST_WORKER_DELAY_SECONDS * procfs::ticks_per_second();
        Self {
            may_be_restarted: processes
                .iter()
                .any(|worker| worker.start_time() > latest_first_start),
            processes,
        }
    }

    /// The sum over the workers that are still running.
    pub fn host_use(&self) -> HostUse {
        let mut sum = HostUse::default();
        for worker in self.processes.iter().filter_map(HostUse::of) {
            sum.used += worker.used;
            sum.peak += worker.peak;
        }
        sum
    }
}
