//! Names for the job's threads, which the sources know by the ids that the job sees.

use foldhash::{HashMap, HashSet};

use crate::target::Process;
use crate::timeline::Name;
use crate::timeline::event::Event;

/// A job that invents thread ids cannot make us read `/proc` for ever.
const MAX_THREADS: usize = 4096;

#[derive(Default)]
pub struct ThreadNames {
    announced: HashSet<u32>,
    /// From the id inside the job to ours.
    outer_ids: HashMap<u32, u32>,
}

impl ThreadNames {
    /// The event that names this thread, the first time that it is seen.
    pub fn announce(&mut self, process: &Process, tid: u32) -> Option<Event> {
        if self.announced.len() == MAX_THREADS || !self.announced.insert(tid) {
            return None;
        }
        if process.inner_pid() != process.pid() && !self.outer_ids.contains_key(&tid) {
            let inner = |outer| Some((process.thread_status(outer).ok()?.number("NSpid")?, outer));
            self.outer_ids = process.threads().into_iter().filter_map(inner).collect();
        }
        let status = process.thread_status(self.outer_ids.get(&tid).copied().unwrap_or(tid));
        Some(Event::ThreadName {
            tid,
            name: Name::new(status.as_ref().map_or("(ended)", |status| status.name())),
        })
    }
}
