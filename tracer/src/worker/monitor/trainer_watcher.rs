//! Finds trainers that start later. A search reads every process's maps, so it is made only after a sign of one.

use std::collections::BTreeMap;

use super::TrainerFilter;
use crate::os::ProcessTree;
use crate::target::{Process, Scope, Trainer, discovery};

pub struct TrainerWatcher {
    choice: TrainerFilter,
    /// Each process that has been looked at, with its start and its number of threads. A device brings new threads.
    seen: BTreeMap<u32, (u64, i64)>,
    /// The trainers that have been passed on and are alive.
    known: BTreeMap<u32, u64>,
    /// Those that the user named.
    named: Vec<Process>,
}

impl TrainerWatcher {
    pub fn new(choice: TrainerFilter) -> Self {
        let known = choice
            .trainers
            .iter()
            .map(|it| (it.rank.pid, it.start_time))
            .collect();
        let named = match &choice.scope {
            Scope::Processes(pids) => pids.iter().filter_map(|pid| Process::open(*pid).ok()).collect(),
            _ => Vec::new(),
        };
        Self {
            choice,
            seen: BTreeMap::new(),
            known,
            named,
        }
    }

    /// `None` once no more can come.
    pub fn newcomers(&mut self) -> Option<Vec<Trainer>> {
        let tree = ProcessTree::read();
        self.known.retain(|pid, start| {
            tree.stat(*pid)
                .is_some_and(|it| it.starttime == *start && it.state != 'Z')
        });
        self.named.retain(Process::is_alive);
        let scope = match &self.choice.scope {
            Scope::Processes(_) if self.named.is_empty() => return None,
            Scope::Processes(_) => Scope::Processes(self.named.iter().map(Process::pid).collect()),
            other => other.clone(),
        };
        let now: BTreeMap<_, _> = tree
            .processes()
            .map(|(pid, it)| (pid, (it.starttime, it.num_threads)))
            .collect();
        let is_news = |(pid, state): (&u32, &(u64, i64))| {
            self.seen.get(pid) != Some(state)
                && !tree
                    .ancestors(*pid)
                    .chain([*pid])
                    .any(|it| self.known.contains_key(&it))
                && discovery::may_train(*pid)
        };
        let has_news = now.iter().any(is_news);
        self.seen = now;
        let mut found = if has_news {
            discovery::find(&scope).unwrap_or_default()
        } else {
            Vec::new()
        };
        found.retain(|it| self.is_wanted(it));
        found.sort_by_key(|it| it.rank.rank);
        found.truncate(self.choice.max_ranks.map_or(usize::MAX, |most| {
            (most as usize).saturating_sub(self.known.len())
        }));
        for trainer in &mut found {
            self.known.insert(trainer.rank.pid, trainer.start_time);
            self.choice
                .host
                .iter()
                .for_each(|host| trainer.rank.host.clone_from(host));
        }
        Some(found)
    }

    /// A rank that the user's launcher has started anew, and that has no device to open.
    fn is_restart_on_cpu(&self, it: &Trainer) -> bool {
        let is_rank = !it.rank.is_rank_inferred && self.named.iter().all(|named| named.pid() != it.rank.pid);
        matches!(self.choice.scope, Scope::Processes(_)) && is_rank && discovery::is_without_npu(it)
    }

    /// One that has yet to open its device may still be importing, which is no time to load the agent.
    fn is_wanted(&self, it: &Trainer) -> bool {
        let TrainerFilter { ranks, job, .. } = &self.choice;
        (it.has_device || self.is_restart_on_cpu(it))
            && !self.known.contains_key(&it.rank.pid)
            && ranks
                .as_ref()
                .is_none_or(|ranks| ranks.contains(it.rank.rank.into()))
            && job.as_ref().is_none_or(|job| job == it.job.name())
    }
}
