//! Finds the trainers that start while a monitor runs.
//!
//! A search reads the maps of every process. So it is made only after a process that might train has started, or has
//! changed its number of threads.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::Duration;

use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};

use super::event::MonitorEvent;
use super::settings::TrainerFilter;
use crate::os::{ProcessTree, threads};
use crate::target::{Process, Scope, Trainer, discovery};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// What has been seen of the host's processes so far.
struct TrainerWatcher {
    filter: TrainerFilter,
    /// Every process at the last poll, by pid.
    last_poll: BTreeMap<u32, ProcessSignature>,
    /// The start times of the trainers that are monitored and alive, by pid.
    known_trainers: BTreeMap<u32, u64>,
    /// The processes that the user named, as long as they live.
    named_processes: Vec<Process>,
}

/// What changes when a pid is used again, or when a process opens a device, which starts new threads.
#[derive(PartialEq)]
struct ProcessSignature {
    start_time: u64,
    threads: i64,
}

/// Starts the watcher's thread. Its last event is [`MonitorEvent::WatcherEnded`].
pub(super) fn start(filter: TrainerFilter, events: SyncSender<MonitorEvent>) -> io::Result<()> {
    let mut watcher = TrainerWatcher::new(filter);
    threads::spawn("trainer watcher", move || watch(|| watcher.poll(), &events))?;
    Ok(())
}

/// A monitor with no ranks waits for the watcher to end, so even a panic must give the last event.
fn watch(mut poll: impl FnMut() -> Option<Vec<Trainer>>, events: &SyncSender<MonitorEvent>) {
    let outcome = threads::catch_panic(|| {
        while let Some(trainers) = poll()
            && events.send(MonitorEvent::TrainersFound(trainers)).is_ok()
        {
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    });
    let failure = outcome.err().map(|error| {
        let diagnostic = Diagnostic::of(&error).prefixed("trainers that start from now on are not monitored");
        Notice::warning(NoticeKind::RankFailed, diagnostic)
    });
    let _ = events.send(MonitorEvent::WatcherEnded(failure));
}

impl TrainerWatcher {
    fn new(filter: TrainerFilter) -> Self {
        let known_trainers = filter
            .trainers
            .iter()
            .map(|trainer| (trainer.rank.pid, trainer.start_time))
            .collect();
        let named_processes = match &filter.scope {
            Scope::Processes(pids) => pids.iter().filter_map(|pid| Process::open(*pid).ok()).collect(),
            _ => Vec::new(),
        };
        Self {
            filter,
            last_poll: BTreeMap::new(),
            known_trainers,
            named_processes,
        }
    }

    /// Returns the wanted trainers that are new since the last poll, or `None` once no more can come.
    fn poll(&mut self) -> Option<Vec<Trainer>> {
        let tree = ProcessTree::read();
        self.known_trainers.retain(|pid, start_time| {
            tree.stat(*pid)
                .is_some_and(|stat| stat.starttime == *start_time && stat.state != 'Z')
        });
        self.named_processes.retain(Process::is_alive);
        let scope = self.remaining_scope()?;

        let previous = std::mem::replace(&mut self.last_poll, signatures(&tree));
        let may_have_new_trainer = self.last_poll.iter().any(|(pid, signature)| {
            previous.get(pid) != Some(signature)
                && !self.belongs_to_known_trainer(&tree, *pid)
                && discovery::may_train(*pid)
        });
        Some(if may_have_new_trainer {
            self.search(&scope)
        } else {
            Vec::new()
        })
    }

    /// Returns `None` if the user named processes, and they have all ended.
    fn remaining_scope(&self) -> Option<Scope> {
        match &self.filter.scope {
            Scope::Processes(_) if self.named_processes.is_empty() => None,
            Scope::Processes(_) => Some(Scope::Processes(
                self.named_processes.iter().map(Process::pid).collect(),
            )),
            other => Some(other.clone()),
        }
    }

    fn belongs_to_known_trainer(&self, tree: &ProcessTree, pid: u32) -> bool {
        tree.ancestors(pid)
            .chain([pid])
            .any(|pid| self.known_trainers.contains_key(&pid))
    }

    fn search(&mut self, scope: &Scope) -> Vec<Trainer> {
        let mut found = discovery::find(scope).unwrap_or_default();
        found.retain(|trainer| self.is_wanted(trainer));
        found.sort_by_key(|trainer| trainer.rank.rank);
        if let Some(max_ranks) = self.filter.max_ranks {
            found.truncate((max_ranks as usize).saturating_sub(self.known_trainers.len()));
        }
        for trainer in &mut found {
            self.known_trainers.insert(trainer.rank.pid, trainer.start_time);
            if let Some(host) = &self.filter.host {
                trainer.rank.host.clone_from(host);
            }
        }
        found
    }

    fn is_wanted(&self, trainer: &Trainer) -> bool {
        // A trainer that has not opened its device yet may still be importing, which is a bad time to load the agent.
        let is_ready = trainer.has_device || self.is_restarted_without_npu(trainer);
        let TrainerFilter { ranks, job, .. } = &self.filter;
        is_ready
            && !trainer.awaits_title()
            && !self.known_trainers.contains_key(&trainer.rank.pid)
            && ranks
                .as_ref()
                .is_none_or(|ranks| ranks.contains(trainer.rank.rank.into()))
            && job.as_ref().is_none_or(|job| job == trainer.job.name())
    }

    /// Whether the trainer is a rank that a launcher which the user named has started again, with no device to open.
    fn is_restarted_without_npu(&self, trainer: &Trainer) -> bool {
        let is_launcher = self
            .named_processes
            .iter()
            .any(|named| named.pid() == trainer.rank.pid);
        matches!(self.filter.scope, Scope::Processes(_))
            && !trainer.rank.is_rank_inferred
            && !is_launcher
            && discovery::is_without_npu(trainer)
    }
}

fn signatures(tree: &ProcessTree) -> BTreeMap<u32, ProcessSignature> {
    let mut signatures = BTreeMap::new();
    for (pid, stat) in tree.processes() {
        let signature = ProcessSignature {
            start_time: stat.starttime,
            threads: stat.num_threads,
        };
        signatures.insert(pid, signature);
    }
    signatures
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_watcher_that_panics_ends_with_a_notice() {
        let (sender, events) = mpsc::sync_channel(1);

        watch(|| panic!("a bug"), &sender);

        let Ok(MonitorEvent::WatcherEnded(Some(notice))) = events.try_recv() else {
            panic!("no failure was reported")
        };
        assert_eq!(notice.kind, NoticeKind::RankFailed);
        assert!(notice.diagnostic.text.ends_with("internal error: a bug"));
    }
}
