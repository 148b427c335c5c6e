//! Finds the trainers among a host's processes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tracer_analysis::model::Diagnostic;

use super::candidate::Candidate;
use super::engines::EngineJob;
use super::process::Process;
use super::selection;
use super::trainer::Trainer;
pub use super::trainer_hints::may_train;
use crate::os::ProcessTree;

/// The name that torch gives to a data loader's worker process.
const DATA_WORKER: &str = "pt_data_worker";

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

/// Finds the trainers in a scope on this host.
pub fn find(scope: &Scope) -> Result<Vec<Trainer>> {
    let tree = ProcessTree::read();
    let Scope::Processes(pids) = scope else {
        let has_npu = |trainer: &Trainer| trainer.rank.versions.contains_key("CANN");
        let is_wanted = |candidate: &Candidate, trainer: &Trainer| {
            (has_npu(trainer) || trainer.rank.role.is_some())
                && (trainer.has_device || !trainer.rank.is_rank_inferred)
                && scope.contains(candidate)
        };
        let mut found = trainers(&tree, |_| true, is_wanted);
        // An engine that runs on the CPU is meant only where nothing runs on an NPU.
        if found.iter().any(has_npu) {
            found.retain(has_npu);
        }
        return Ok(found);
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
            under.push(Candidate::of(process).describe(&tree, stat, false, true));
        }
        under.retain(|new| found.iter().all(|known| known.rank.pid != new.rank.pid));
        found.extend(under);
    }
    Ok(found)
}

/// The trainers under `root`, with or without CANN, leaving out the processes for which `is_known` is true.
pub fn new_trainers_under(tree: &ProcessTree, root: u32, is_known: impl Fn(u32) -> bool) -> Vec<Trainer> {
    let is_new = |pid| !is_known(pid) && tree.is_under(pid, root);
    trainers(tree, is_new, |_, trainer| is_new(trainer.rank.pid))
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
    Some(Candidate::of(Process::open(pid).ok()?).describe(tree, tree.stat(pid)?, true, true))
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
///
/// An engine's workers are in view too if its driver is, or if only processes that control them are.
fn trainers(
    tree: &ProcessTree,
    is_in_view: impl Fn(u32) -> bool,
    is_wanted: impl Fn(&Candidate, &Trainer) -> bool,
) -> Vec<Trainer> {
    let engine_jobs = EngineJob::around(tree, &is_in_view);
    let engine_pids: BTreeSet<u32> = engine_jobs.iter().flat_map(EngineJob::pids).collect();
    let candidates: BTreeMap<u32, Candidate> = tree
        .processes()
        .filter(|(pid, stat)| stat.comm != DATA_WORKER && (is_in_view(*pid) || engine_pids.contains(pid)))
        .filter_map(|(pid, _)| Some((pid, Candidate::examine(pid)?)))
        .collect();
    let facts = selection::facts_of(tree, &candidates);
    let describe = |pid: u32, uses_variables: bool| {
        let candidate = candidates.get(&pid)?;
        Some(candidate.describe(tree, tree.stat(pid)?, facts[&pid].has_device, uses_variables))
    };
    // A trainer may start an engine for its own use, which then counts as its helper.
    let is_ordinary_trainer = |pid: u32| {
        is_in_view(pid)
            && facts
                .get(&pid)
                .is_some_and(|facts| facts.has_device && facts.has_rank)
            && !engine_jobs.iter().any(|job| job.has_titled(pid))
    };

    let mut found = Vec::new();
    let mut ordinary: BTreeSet<u32> = candidates
        .keys()
        .copied()
        .filter(|pid| is_in_view(*pid))
        .collect();
    for job in &engine_jobs {
        let mut workers = job.workers(tree, describe);
        workers.retain(|worker| !tree.ancestors(worker.rank.pid).any(is_ordinary_trainer));
        if workers.is_empty() {
            continue;
        }
        ordinary.retain(|&pid| {
            let is_under_worker = workers.iter().any(|worker| tree.is_under(pid, worker.rank.pid));
            let is_launcher = workers.iter().any(|worker| tree.is_under(worker.rank.pid, pid));
            let is_helper = !facts[&pid].has_device && job.pids().any(|member| tree.is_under(pid, member));
            let is_member = job.pids().any(|member| member == pid) && !is_ordinary_trainer(pid);
            !(is_under_worker || is_launcher || is_helper || is_member)
        });
        if !job.has_driver_among(&is_in_view) && workers.iter().any(|worker| is_in_view(worker.rank.pid)) {
            workers.retain(|worker| is_in_view(worker.rank.pid));
        }
        found.extend(workers);
    }
    let chosen = selection::choose_among(&facts, &ordinary);
    found.extend(chosen.into_iter().filter_map(|pid| describe(pid, true)));
    found.retain(|trainer| is_wanted(&candidates[&trainer.rank.pid], trainer));
    found
}

impl Scope {
    fn contains(&self, candidate: &Candidate) -> bool {
        match self {
            Self::Host | Self::Processes(_) => true,
            Self::SlurmJob(ids) => {
                let groups = candidate.control_groups();
                let in_groups = groups
                    .split(['/', '\n'])
                    .filter_map(|part| part.strip_prefix("job_"));
                in_groups
                    .chain(candidate.environment.get("SLURM_JOB_ID"))
                    .any(|own| ids.iter().any(|id| id == own))
            }
            // systemd spells a uid with underscores.
            Self::Pods(uids) => {
                let groups = candidate.control_groups().replace('_', "-");
                uids.iter().any(|uid| groups.contains(&format!("pod{uid}")))
            }
        }
    }
}
