//! The job's threads, which the sources know by the ids that the job sees.

use std::fs;

use foldhash::HashMap;

use crate::target::Process;
use crate::timeline::Name;
use crate::timeline::event::Event;

/// A job that invents thread ids cannot make us read `/proc` for ever.
const MAX_THREADS: usize = 4096;
/// What every build of the agent calls its threads.
const AGENT_THREAD: &str = "npu-trace";
/// The thread with which the vendor's profiler reads the device's channels. It lives while that profiler records.
const VENDOR_PROFILER_THREAD: &[u8] = b"MSVP_ChanPoll\n";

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

    pub fn is_an_agents(&self, tid: u32) -> bool {
        self.announced.get(&tid).is_some_and(|name| &**name == AGENT_THREAD)
    }
}

/// Whether msprof, `torch_npu.profiler` or the like is recording in the job. It cannot share the device with MSPTI.
pub fn vendor_profiler_is_running(process: &Process) -> bool {
    let name_of = |tid| fs::read(process.path(&format!("task/{tid}/comm"))).unwrap_or_default();
    process.threads().into_iter().any(|tid| name_of(tid) == VENDOR_PROFILER_THREAD)
}
