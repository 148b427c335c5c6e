//! Finds the trainers among a host's processes.
//!
//! Launchers, data loader workers and compilers have torch and CANN mapped too. A trainer shows itself by the threads
//! that come with an open device, or else by having a rank that is not its parent's.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, bail};
use procfs::process::Stat;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::Diagnostic;

use super::cann::Install;
use super::environment::Environment;
use super::job_key::JobKey;
use super::maps::Maps;
use super::process::Process;
use super::rank_variables::rank_and_device_values;
use super::trainer::Trainer;
use super::trainer_hints::has_device_threads;
pub use super::trainer_hints::may_train;
use super::{identity, pod_rank, rank_table};
use crate::os::ProcessTree;

/// The name that torch gives to a data loader's worker process.
const DATA_WORKER: &str = "pt_data_worker";
/// A container's id, as it appears in the path of its control group, has this many hexadecimal digits.
const CONTAINER_ID_DIGITS: usize = 64;
const SHORT_CONTAINER_ID_DIGITS: usize = 12;
/// Processes are not read at one instant, so a chain of parents could form a loop.
const MAX_ANCESTORS: usize = 256;

/// The part of a host in which to look for trainers.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Scope {
    /// The whole host.
    Host,
    /// Each pid selects the trainers under it, or the process itself if there are none.
    Processes(Vec<u32>),
    /// The ids of a Slurm job's components. Only a heterogeneous job has several.
    SlurmJob(Vec<String>),
    /// The uids of Kubernetes pods.
    Pods(Vec<String>),
}

/// A process with a framework or CANN in it.
struct Candidate {
    process: Process,
    maps: Maps,
    environment: Environment,
    has_device_threads: bool,
    has_device_open: bool,
}

/// The facts that decide whether a candidate is a trainer.
#[derive(Clone, Debug)]
struct CandidateFacts {
    /// The nearest ancestor that is a candidate too.
    parent: Option<u32>,
    has_device: bool,
    rank_variables: Vec<Option<u32>>,
}

/// Finds the trainers in a scope on this host.
pub fn find(scope: &Scope) -> Result<Vec<Trainer>> {
    let tree = ProcessTree::read();
    let Scope::Processes(pids) = scope else {
        let is_wanted = |candidate: &Candidate, trainer: &Trainer| {
            trainer.rank.versions.contains_key("CANN")
                && (trainer.has_device || !trainer.rank.is_rank_inferred)
                && candidate.is_in(scope)
        };
        return Ok(trainers(&tree, |_| true, is_wanted));
    };

    let mut found: Vec<Trainer> = Vec::new();
    for &pid in pids {
        let process = Process::open(pid)?;
        if process.status().is_ok_and(|status| status.name() == DATA_WORKER) {
            let parent = tree.ancestors(pid).next().unwrap_or(1);
            bail!(
                Diagnostic::new(format!(
                    "{pid} is a data loader's worker, which runs nothing on the NPU"
                ))
                .with_advice(format!("Try its trainer: --pid {parent}"))
            );
        }
        let mut under = trainers(
            &tree,
            |other| other == pid || tree.is_under(other, pid),
            |_, _| true,
        );
        if under.is_empty() {
            let stat = tree
                .stat(pid)
                .with_context(|| format!("process {pid} is the kernel's, or has just exited"))?;
            under.push(Candidate::of(process).describe(&tree, stat, false));
        }
        under.retain(|new| found.iter().all(|known| known.rank.pid != new.rank.pid));
        found.extend(under);
    }
    Ok(found)
}

/// The trainers under `root`, with or without CANN, leaving out the processes for which `is_known` is true.
pub fn new_trainers_under(tree: &ProcessTree, root: u32, is_known: impl Fn(u32) -> bool) -> Vec<Trainer> {
    let is_new = |pid| !is_known(pid) && tree.is_under(pid, root);
    trainers(tree, is_new, |_, _| true)
}

/// Every trainer of this one's job on this host, with or without CANN.
pub fn trainers_of_same_job(trainer: &Trainer) -> Vec<Trainer> {
    trainers(
        &ProcessTree::read(),
        |_| true,
        |_, other| other.job == trainer.job,
    )
}

/// Describes one process as a trainer, whatever it is.
pub fn describe(tree: &ProcessTree, pid: u32) -> Option<Trainer> {
    Some(Candidate::of(Process::open(pid).ok()?).describe(tree, tree.stat(pid)?, true))
}

/// Whether a trainer has torch and no CANN, and torch is not about to load torch_npu by itself.
pub fn is_without_npu(trainer: &Trainer) -> bool {
    !trainer.rank.versions.contains_key("CANN") && torch_loads_npu(trainer.rank.pid) == Some(false)
}

/// Whether torch will load torch_npu by itself. Returns `None` if the process has no torch.
fn torch_loads_npu(pid: u32) -> Option<bool> {
    let candidate = Candidate::examine(pid)?;
    let packages = candidate
        .maps
        .files
        .iter()
        .flat_map(|file| file.path.ancestors())
        .find(|folder| folder.ends_with("torch"))?
        .parent()?;
    let loads_backends = candidate.environment.get("TORCH_DEVICE_BACKEND_AUTOLOAD") != Some("0");
    Some(loads_backends && candidate.process.resolve(&packages.join("torch_npu")).is_some())
}

/// Chooses the trainers among the processes that are `is_in_view`, and keeps those that are `is_wanted`.
fn trainers(
    tree: &ProcessTree,
    is_in_view: impl Fn(u32) -> bool,
    is_wanted: impl Fn(&Candidate, &Trainer) -> bool,
) -> Vec<Trainer> {
    let in_view = tree
        .processes()
        .filter(|(pid, stat)| stat.comm != DATA_WORKER && is_in_view(*pid));
    let candidates: BTreeMap<u32, Candidate> = in_view
        .filter_map(|(pid, _)| Some((pid, Candidate::examine(pid)?)))
        .collect();

    let mut facts = BTreeMap::new();
    for (&pid, candidate) in &candidates {
        let parent = tree
            .ancestors(pid)
            .find(|ancestor| candidates.contains_key(ancestor));
        // A child inherits its parent's descriptors.
        let has_inherited = parent.is_some_and(|parent| candidates[&parent].has_device_open);
        let candidate_facts = CandidateFacts {
            parent,
            has_device: candidate.has_device_threads || (candidate.has_device_open && !has_inherited),
            rank_variables: rank_and_device_values(&candidate.environment),
        };
        facts.insert(pid, candidate_facts);
    }

    let describe = |pid: u32| {
        let candidate = &candidates[&pid];
        let trainer = candidate.describe(tree, tree.stat(pid)?, facts[&pid].has_device);
        is_wanted(candidate, &trainer).then_some(trainer)
    };
    choose(&facts).into_iter().filter_map(describe).collect()
}

/// Leaves out helpers, which are like the process that started them, and launchers, which start trainers.
fn choose(facts: &BTreeMap<u32, CandidateFacts>) -> Vec<u32> {
    let ancestors =
        |pid: &u32| std::iter::successors(facts[pid].parent, |pid| facts[pid].parent).take(MAX_ANCESTORS);
    let is_helper = |pid: &u32| ancestors(pid).any(|ancestor| facts[pid].is_helper_of(&facts[&ancestor]));
    let others: Vec<u32> = facts.keys().copied().filter(|pid| !is_helper(pid)).collect();
    let is_launcher = |pid: &u32| {
        !facts[pid].has_device
            && others
                .iter()
                .any(|other| ancestors(other).any(|ancestor| ancestor == *pid))
    };
    others.iter().copied().filter(|pid| !is_launcher(pid)).collect()
}

impl CandidateFacts {
    fn is_helper_of(&self, ancestor: &Self) -> bool {
        let has_same_rank = self.rank_variables == ancestor.rank_variables;
        if ancestor.has_device {
            has_same_rank || !self.has_device
        } else {
            has_same_rank && !self.has_device
        }
    }
}

impl Candidate {
    /// Returns `None` for a process that cannot be a trainer, such as MindSpore's scheduler.
    fn examine(pid: u32) -> Option<Self> {
        if !may_train(pid) {
            return None;
        }
        let candidate = Self::of(Process::open(pid).ok()?);
        let is_scheduler = candidate.environment.get("MS_ROLE") == Some("MS_SCHED");
        (!is_scheduler).then_some(candidate)
    }

    fn of(process: Process) -> Self {
        let maps = Maps::read(&process).unwrap_or_default();
        let environment = Environment::read(&process, &maps);
        let has_device_threads = has_device_threads(&process);
        let has_device_open = identity::opened_devices(&process).next().is_some();
        Self {
            process,
            maps,
            environment,
            has_device_threads,
            has_device_open,
        }
    }

    fn control_groups(&self) -> String {
        fs::read_to_string(self.process.path("cgroup")).unwrap_or_default()
    }

    fn is_in(&self, scope: &Scope) -> bool {
        match scope {
            Scope::Host | Scope::Processes(_) => true,
            Scope::SlurmJob(ids) => {
                let groups = self.control_groups();
                let in_groups = groups
                    .split(['/', '\n'])
                    .filter_map(|part| part.strip_prefix("job_"));
                in_groups
                    .chain(self.environment.get("SLURM_JOB_ID"))
                    .any(|own| ids.iter().any(|id| id == own))
            }
            // systemd spells a uid with underscores.
            Scope::Pods(uids) => {
                let groups = self.control_groups().replace('_', "-");
                uids.iter().any(|uid| groups.contains(&format!("pod{uid}")))
            }
        }
    }

    fn describe(&self, tree: &ProcessTree, stat: &Stat, has_device: bool) -> Trainer {
        let Self {
            process,
            maps,
            environment,
            ..
        } = self;
        let own_variables = environment.without(&pod_rank::foreign_variables(tree, process, environment));
        let install = Install::find(process, maps);
        let rank = identity::identify(process, maps, &own_variables, install.as_ref());
        let needs_table = rank.is_rank_inferred && install.is_some();
        let rank_table_error = if needs_table {
            rank_table::rank_of(process, environment, rank.device).err()
        } else {
            None
        };
        let groups = self.control_groups();
        let container = groups
            .split(|c: char| !c.is_ascii_hexdigit())
            .rfind(|word| word.len() == CONTAINER_ID_DIGITS);
        Trainer {
            job: JobKey::of(process, environment, stat.pgrp),
            world_size: rank.world_size,
            rank,
            command: stat.comm.clone(),
            parent: stat.ppid as u32,
            start_time: stat.starttime,
            container: container.map(|id| id[..SHORT_CONTAINER_ID_DIGITS].into()),
            has_device,
            rank_table_error: rank_table_error.as_ref().map(Diagnostic::of),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process is given as its parent or 0, whether it has a device, and its rank. Pids count from 1.
    fn chosen(processes: &[(u32, bool, Option<u32>)]) -> Vec<u32> {
        let facts_of = |&(parent, has_device, rank): &(u32, bool, Option<u32>)| CandidateFacts {
            parent: Some(parent).filter(|parent| *parent != 0),
            has_device,
            rank_variables: vec![rank],
        };
        choose(&(1..).zip(processes.iter().map(facts_of)).collect())
    }

    #[test]
    fn a_launcher_stands_for_its_ranks_and_not_for_their_workers() {
        for has_device in [true, false] {
            let ranks = [
                (0, false, None),
                (1, has_device, Some(0)),
                (1, has_device, Some(1)),
            ];
            assert_eq!(
                chosen(&[&ranks[..], &[(2, false, Some(0)), (4, false, Some(0))]].concat()),
                [2, 3]
            );
        }
    }

    #[test]
    fn a_trainer_that_starts_the_other_ranks_is_one_of_them() {
        assert_eq!(
            chosen(&[
                (0, true, None),
                (1, true, Some(1)),
                (1, false, None),
                (1, true, None)
            ]),
            [1, 2]
        );
    }

    #[test]
    fn children_with_devices_need_no_rank_of_their_own() {
        assert_eq!(
            chosen(&[
                (0, false, None),
                (1, true, None),
                (1, true, None),
                (1, false, None)
            ]),
            [2, 3]
        );
    }
}
