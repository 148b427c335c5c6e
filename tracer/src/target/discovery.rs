//! Finds the trainers among a host's processes.
//!
//! Launchers, data loader workers and compilers have torch and CANN mapped too. A trainer shows itself by the threads
//! that come with an open device, or else by having a rank that is not its parent's.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, bail};
use memchr::memmem;
use procfs::process::Stat;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::metrics::RankLabel;
use tracer_analysis::model::{Diagnostic, Rank};

use super::cann::{Install, LIBRARIES};
use super::jobs::JobKey;
use super::{Environment, Maps, Process, identity, pod_rank, rank_table};
use crate::os::ProcessTree;

const FRAMEWORK_LIBRARIES: [&str; 2] = ["libtorch_cpu.so", "libmindspore_"];
/// CANN's runtime, torch_npu's queue, and autograd's thread for a device. A fork has none of them.
const DEVICE_THREADS: [&str; 3] = ["RT_RECYCLE", "acl_thread", "pt_autograd_"];
const DATA_WORKER: &str = "pt_data_worker";

/// Where to look.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Scope {
    Host,
    /// Each of these stands for the trainers under it, or for itself if there are none.
    Processes(Vec<u32>),
    /// By the ids of its components, of which only a heterogeneous job has several.
    SlurmJob(Vec<String>),
    /// By their uids.
    Pods(Vec<String>),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Trainer {
    pub rank: Rank,
    pub command: String,
    pub parent: u32,
    /// Tells the process from a later one with its pid.
    pub start_time: u64,
    pub job: JobKey,
    pub world_size: Option<u32>,
    /// The start of its container's id.
    pub container: Option<String>,
    /// It is known to have opened a device.
    pub has_device: bool,
    /// Why its rank table gave it no rank.
    pub rank_table_fault: Option<Diagnostic>,
}

/// A process with a framework or CANN in it.
struct Candidate {
    process: Process,
    maps: Maps,
    environment: Environment,
    has_device_threads: bool,
    has_device_open: bool,
}

/// What decides whether a candidate is a trainer.
#[derive(Clone, Debug)]
struct Standing {
    /// The nearest candidate above it.
    parent: Option<u32>,
    has_device: bool,
    rank_variables: Vec<Option<u32>>,
}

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

/// The trainers under `root`, with or without CANN, but for those that `is_known` and whatever they have started.
pub fn newcomers_under(tree: &ProcessTree, root: u32, is_known: impl Fn(u32) -> bool) -> Vec<Trainer> {
    let is_new = |pid| !is_known(pid) && tree.is_under(pid, root);
    trainers(tree, is_new, |_, _| true)
}

/// Every trainer of this one's job on this host, with or without CANN.
pub fn kin(trainer: &Trainer) -> Vec<Trainer> {
    trainers(
        &ProcessTree::read(),
        |_| true,
        |_, other| other.job == trainer.job,
    )
}

/// Whether it has a framework or CANN in it.
pub fn may_train(pid: u32) -> bool {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let is_mapped = |name: &&str| memmem::find(&maps, format!("/{name}").as_bytes()).is_some();
    LIBRARIES.iter().chain(&FRAMEWORK_LIBRARIES).any(is_mapped)
}

pub(super) fn has_device_threads(process: &Process) -> bool {
    let is_device_thread = |tid| {
        let name = fs::read(process.path(&format!("task/{tid}/comm"))).unwrap_or_default();
        DEVICE_THREADS
            .iter()
            .any(|prefix| name.starts_with(prefix.as_bytes()))
    };
    process.threads().into_iter().any(is_device_thread)
}

/// Describes one process as a trainer, whatever it is.
pub fn describe(tree: &ProcessTree, pid: u32) -> Option<Trainer> {
    Some(Candidate::of(Process::open(pid).ok()?).describe(tree, tree.stat(pid)?, true))
}

/// Whether it has torch and no CANN, and torch is not about to load torch_npu by itself.
pub fn is_without_npu(trainer: &Trainer) -> bool {
    let look = || {
        let Candidate {
            process,
            maps,
            environment,
            ..
        } = Candidate::examine(trainer.rank.pid)?;
        let packages = maps
            .files
            .iter()
            .flat_map(|file| file.path.ancestors())
            .find(|it| it.ends_with("torch"))?
            .parent()?;
        let loads_backends = environment.get("TORCH_DEVICE_BACKEND_AUTOLOAD") != Some("0");
        Some(!loads_backends || process.resolve(&packages.join("torch_npu")).is_none())
    };
    !trainer.rank.versions.contains_key("CANN") && look() == Some(true)
}

fn trainers(
    tree: &ProcessTree,
    is_in_view: impl Fn(u32) -> bool,
    is_wanted: impl Fn(&Candidate, &Trainer) -> bool,
) -> Vec<Trainer> {
    let in_view = tree
        .processes()
        .filter(|(pid, stat)| stat.comm != DATA_WORKER && is_in_view(*pid));
    let candidates: BTreeMap<u32, (Candidate, &Stat)> = in_view
        .filter_map(|(pid, stat)| Some((pid, (Candidate::examine(pid)?, stat))))
        .collect();
    let standing = |(pid, (candidate, _)): (&u32, &(Candidate, _))| {
        let parent = tree
            .ancestors(*pid)
            .find(|ancestor| candidates.contains_key(ancestor));
        // A child inherits its parent's descriptors.
        let has_inherited = parent.is_some_and(|parent| candidates[&parent].0.has_device_open);
        let has_device = candidate.has_device_threads || (candidate.has_device_open && !has_inherited);
        (
            *pid,
            Standing {
                parent,
                has_device,
                rank_variables: identity::rank_variables(&candidate.environment),
            },
        )
    };
    let standings: BTreeMap<u32, Standing> = candidates.iter().map(standing).collect();
    let describe = |pid: u32| {
        let (candidate, stat) = &candidates[&pid];
        Some(candidate.describe(tree, stat, standings[&pid].has_device)).filter(|it| is_wanted(candidate, it))
    };
    choose(&standings).into_iter().filter_map(describe).collect()
}

/// Leaves out helpers, which are like the process that started them, and launchers, which start trainers.
fn choose(standings: &BTreeMap<u32, Standing>) -> Vec<u32> {
    let above =
        |pid: &u32| std::iter::successors(standings[pid].parent, |pid| standings[pid].parent).take(256);
    let is_helper = |pid: &u32| {
        let own = &standings[pid];
        above(pid).map(|pid| &standings[&pid]).any(|other| {
            let is_alike = own.rank_variables == other.rank_variables;
            if other.has_device {
                is_alike || !own.has_device
            } else {
                is_alike && !own.has_device
            }
        })
    };
    let others: Vec<u32> = standings.keys().copied().filter(|pid| !is_helper(pid)).collect();
    let is_launcher = |pid: &u32| {
        !standings[pid].has_device
            && others
                .iter()
                .any(|other| above(other).any(|ancestor| ancestor == *pid))
    };
    others.iter().copied().filter(|pid| !is_launcher(pid)).collect()
}

impl Trainer {
    /// A trainer of the one job that all such trainers belong to.
    #[cfg(test)]
    pub fn for_tests(rank: Rank) -> Self {
        let environment = Environment::parse(&[b"MASTER_ADDR=node0".into(), b"MASTER_PORT=29500".into()]);
        Self {
            rank,
            command: String::new(),
            parent: 1,
            start_time: 0,
            job: JobKey::from_variables(&environment, 1, 1),
            world_size: None,
            container: None,
            has_device: true,
            rank_table_fault: None,
        }
    }

    /// How metrics and their files name it.
    pub fn label(&self) -> RankLabel {
        RankLabel {
            job: self.job.name().into(),
            rank: self.rank.rank,
            host: self.rank.host.clone(),
            pid: self.rank.pid,
            device: self.rank.device,
        }
    }
}

impl Candidate {
    fn examine(pid: u32) -> Option<Self> {
        may_train(pid).then_some(())?;
        Some(Self::of(Process::open(pid).ok()?))
            .filter(|it| it.environment.get("MS_ROLE") != Some("MS_SCHED"))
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
        let rank_table_fault =
            needs_table.then(|| rank_table::rank_of(process, environment, rank.device).err());
        let groups = self.control_groups();
        let container = groups
            .split(|c: char| !c.is_ascii_hexdigit())
            .rfind(|word| word.len() == 64);
        Trainer {
            job: JobKey::of(process, environment, stat.pgrp),
            world_size: rank.world_size,
            rank,
            command: stat.comm.clone(),
            parent: stat.ppid as u32,
            start_time: stat.starttime,
            container: container.map(|id| id[..12].into()),
            has_device,
            rank_table_fault: rank_table_fault.flatten().map(|error| Diagnostic::of(&error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is its parent or 0, whether it has a device, and its rank. Pids count from 1.
    fn chosen(processes: &[(u32, bool, Option<u32>)]) -> Vec<u32> {
        let standing = |&(parent, has_device, rank): &(u32, bool, Option<u32>)| Standing {
            parent: Some(parent).filter(|parent| *parent != 0),
            has_device,
            rank_variables: vec![rank],
        };
        choose(&(1..).zip(processes.iter().map(standing)).collect())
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
