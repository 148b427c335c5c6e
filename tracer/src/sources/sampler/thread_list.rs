//! A process's threads, for sources that need them too often to read `/proc` each time.

use tracer_analysis::model::{SECOND, Time};

use crate::sources::threads::{AGENT_THREAD, Thread};
use crate::target::Process;

/// How many threads one source samples at most.
pub const MAX_THREADS: usize = 64;
const LIST_INTERVAL: Time = SECOND;

/// A process's threads, listed anew every second.
pub struct ThreadList {
    process: Process,
    all: Vec<Thread>,
    listed_at: Time,
}

impl ThreadList {
    pub fn of(process: &Process) -> Self {
        Self {
            process: process.clone(),
            all: Vec::new(),
            listed_at: 0,
        }
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// The threads through which the device's work goes. This call renews the list if it is old.
    pub fn launchers(&mut self, now: Time) -> Vec<Thread> {
        if now - self.listed_at > LIST_INTERVAL {
            self.all = Thread::all(&self.process);
            self.listed_at = now;
        }
        self.all
            .iter()
            .filter(|thread| thread.launches(&self.process))
            .take(MAX_THREADS)
            .cloned()
            .collect()
    }

    /// Finds a thread by the id that the job sees. The agent's threads are never found.
    pub fn find(&self, inner_tid: u32) -> Option<&Thread> {
        self.all
            .iter()
            .find(|thread| thread.inner_tid == inner_tid && &*thread.name != AGENT_THREAD)
    }
}
