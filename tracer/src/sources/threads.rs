//! The job's threads, which the sources know by the ids that the job sees.

use std::fs;

use foldhash::HashMap;
use tracer_analysis::model::event::Event;
use tracer_analysis::model::{Name, Time};

use crate::target::Process;

/// A job that invents thread ids cannot make us read `/proc` for ever.
const MAX_THREADS: usize = 4096;
/// What every build of the agent calls its threads.
pub const AGENT_THREAD: &str = "npu-trace";
/// The thread with which the vendor's profiler reads the device's channels. It lives while that profiler records.
const VENDOR_PROFILER_THREAD: &[u8] = b"MSVP_ChanPoll\n";

/// The thread of torch_npu's task queue.
pub const QUEUE_THREAD: &str = "acl_thread";
/// The start of the name of autograd's thread for a device.
pub const AUTOGRAD_THREAD: &str = "pt_autograd_";

/// A thread of the job, as it was when it was read.
#[derive(Clone, Debug)]
pub struct Thread {
    /// The id as we see it.
    pub tid: u32,
    /// The id as the job sees it, which differs in a container.
    pub inner_tid: u32,
    pub name: Name,
    /// The letter that `ps` shows.
    pub state: char,
}

/// The scheduler's totals for a thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadUsage {
    /// The time on a core.
    pub running: Time,
    /// The time for which it was ready to run, with no core to run on.
    pub queued: Time,
    /// How often it was put on a core.
    pub turns: u64,
}

impl Thread {
    /// All threads of a process. The main thread is the first.
    pub fn all(process: &Process) -> Vec<Self> {
        process
            .threads()
            .into_iter()
            .take(MAX_THREADS)
            .filter_map(|tid| Self::read(process, tid))
            .collect()
    }

    pub fn read(process: &Process, tid: u32) -> Option<Self> {
        let status = process.thread_status(tid).ok()?;
        let inner_tid = status.number("NSpid").unwrap_or(tid);
        Some(Self {
            tid,
            inner_tid,
            name: status.name().into(),
            state: status.state(),
        })
    }

    /// Whether the device's work goes through this thread.
    pub fn launches(&self, process: &Process) -> bool {
        self.tid == process.pid()
            || [QUEUE_THREAD, AUTOGRAD_THREAD]
                .iter()
                .any(|prefix| self.name.starts_with(prefix))
    }

    /// `None` once it has ended, or where the kernel keeps no such statistics.
    pub fn usage(&self, process: &Process) -> Option<ThreadUsage> {
        let text = process.thread_text(self.tid, "schedstat")?;
        let mut numbers = text.split(' ').map(|word| word.parse::<Time>().ok());
        let usage = ThreadUsage {
            running: numbers.next()??,
            queued: numbers.next()??,
            turns: numbers.next()?? as u64,
        };
        (usage.turns > 0).then_some(usage)
    }
}

/// The names of the threads that a capture has seen events of.
#[derive(Default)]
pub struct ThreadNames {
    announced: HashMap<u32, Name>,
    /// From the id inside the job to ours.
    outer_ids: HashMap<u32, u32>,
}

impl ThreadNames {
    /// The event that names this thread, the first time that it is seen.
    pub fn announce(&mut self, process: &Process, tid: u32) -> Option<Event> {
        if self.announced.len() == MAX_THREADS || self.announced.contains_key(&tid) {
            return None;
        }
        if process.inner_pid() != process.pid() && !self.outer_ids.contains_key(&tid) {
            let inner = |outer| Some((process.thread_status(outer).ok()?.number("NSpid")?, outer));
            self.outer_ids = process.threads().into_iter().filter_map(inner).collect();
        }
        let status = process.thread_status(self.outer_ids.get(&tid).copied().unwrap_or(tid));
        let name = Name::new(status.as_ref().map_or("(ended)", |status| status.name()));
        self.announced.insert(tid, name.clone());
        Some(Event::ThreadName { tid, name })
    }

    /// Whether a thread that has been announced is one of the agent's.
    pub fn is_agent_thread(&self, tid: u32) -> bool {
        self.announced
            .get(&tid)
            .is_some_and(|name| &**name == AGENT_THREAD)
    }
}

/// Whether msprof, `torch_npu.profiler` or the like is recording in the job. Such a profiler cannot share the device
/// with MSPTI.
pub fn vendor_profiler_is_running(process: &Process) -> bool {
    let name_of = |tid| fs::read(process.path(&format!("task/{tid}/comm"))).unwrap_or_default();
    process
        .threads()
        .into_iter()
        .any(|tid| name_of(tid) == VENDOR_PROFILER_THREAD)
}
