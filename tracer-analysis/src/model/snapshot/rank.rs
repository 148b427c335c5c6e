//! The snapshot of one rank.

use serde::{Deserialize, Serialize};

use super::thread::ThreadSnapshot;
use crate::model::process_group::{self, ProcessGroup};
use crate::model::rank::Rank;

/// The state of one rank's threads, data loader and process groups.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct RankSnapshot {
    /// Which process this is.
    pub rank: Rank,
    /// Its threads. The first is the one that runs the steps, and it is always there.
    pub threads: Vec<ThreadSnapshot>,
    /// The data loader's processes that are fetching, if the rank waits for them.
    pub workers: Vec<ThreadSnapshot>,
    /// Its process groups.
    pub groups: Vec<ProcessGroup>,
    /// In this snapshot, the rank issued or finished a collective, or launched work.
    pub is_advancing: bool,
    /// The rank was advancing in this snapshot or in an earlier one of the series.
    pub has_advanced: bool,
    /// Its other threads or child processes are computing, or it is reading or writing data.
    pub has_busy_helpers: bool,
}

impl RankSnapshot {
    /// The thread that runs the steps.
    pub fn main_thread(&self) -> &ThreadSnapshot {
        &self.threads[0]
    }

    /// What the rank does and where, as the rest of a sentence about it, such as `is running, at main (train.py:7)`.
    pub fn description(&self) -> String {
        let thread = self.main_thread();
        let location = at_location(thread);
        if thread.is_loading() {
            match self.workers.first() {
                Some(worker) => format!(
                    "waits for its data loader, whose worker (pid {}) {}{}",
                    worker.pid,
                    worker.description(),
                    at_location(worker)
                ),
                None => format!("is in its data loader, and {}{location}", thread.description()),
            }
        } else if thread.is_endless {
            format!("is in an endless loop{location}")
        } else {
            format!("{}{location}", thread.description())
        }
    }

    /// Adds what a comparison with the rank's previous snapshot shows.
    pub(super) fn compare_with(&mut self, before: &Self) {
        self.is_advancing |= process_group::has_advanced(&before.groups, &self.groups);
        self.has_advanced = self.is_advancing || before.has_advanced;
        self.threads[0].compare_with(before.main_thread());
        for worker in &mut self.workers {
            if let Some(earlier) = before.workers.iter().find(|earlier| earlier.pid == worker.pid) {
                worker.compare_with(earlier);
            }
        }
    }
}

/// `, at FRAME`, or nothing if the thread has no stack.
fn at_location(thread: &ThreadSnapshot) -> String {
    thread
        .location()
        .map(|frame| format!(", at {frame}"))
        .unwrap_or_default()
}
