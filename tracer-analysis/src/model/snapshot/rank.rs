//! The snapshot of one rank.

use serde::{Deserialize, Serialize};

use super::thread::{EngineState, ThreadSnapshot};
use crate::model::language::tr;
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

    /// Whether it waited for work during the whole snapshot.
    pub fn is_idle(&self) -> bool {
        let thread = self.main_thread();
        thread.engine_state == Some(EngineState::Idle) && !thread.is_stopped()
    }

    /// Whether it is a worker of a server.
    pub fn is_server(&self) -> bool {
        self.rank.role.as_ref().is_some_and(|role| role.is_server)
    }

    /// What two snapshots of one process have in common.
    pub(super) fn process(&self) -> (u32, String, String) {
        (self.rank.pid, self.rank.boot_id.clone(), self.rank.host.clone())
    }

    /// What the rank does and where, as the rest of a sentence about it, such as `is running, at main (train.py:7)`.
    pub fn description(&self) -> String {
        let thread = self.main_thread();
        let location = at_location(thread);
        if thread.is_loading() {
            match self.workers.first() {
                Some(worker) => tr!(
                    "waits for its data loader, whose worker (pid {pid}) {description}{location}",
                    pid = worker.pid,
                    description = worker.description(),
                    location = at_location(worker)
                ),
                None => tr!(
                    "is in its data loader, and {description}{location}",
                    description = thread.description(),
                    location
                ),
            }
        } else if thread.is_endless {
            tr!("is in an endless loop{location}", location)
        } else {
            format!("{}{location}", thread.description())
        }
    }

    /// Adds what a comparison with the rank's previous snapshot shows.
    pub(super) fn compare_with(&mut self, before: &Self) {
        // The collectives of a loop that looks for work are no progress.
        let has_stayed_idle = self.is_idle() && before.is_idle();
        self.is_advancing |= !has_stayed_idle && process_group::has_advanced(&before.groups, &self.groups);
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
        .map(|frame| tr!(", at {frame}", frame))
        .unwrap_or_default()
}
