//! Sorts the engines' processes on this host into jobs, and says which of them are ranks.
//!
//! A job is one server, or everything that one driver of Ray has started, with the servers under its actors.

use std::collections::{BTreeMap, BTreeSet};

use tracer_analysis::model::{Role, World};

use super::catalogue::catalogue;
use super::entry::{ProcessKind, group};
use super::member::Member;
use super::numbering::number_worlds;
use super::ray::{RayJob, RayProcess};
use super::server::{self, Placement, ServerId, TitledWorker};
use crate::os::ProcessTree;
use crate::target::command_line::CommandLine;
use crate::target::job_key::JobKey;
use crate::target::process::Process;
use crate::target::trainer::{Controller, Trainer};
use crate::target::trainer_hints::may_train;

/// A process of Ray has more threads than this. The open files of a process with fewer are not read.
const MIN_RAY_THREADS: i64 = 8;
/// The world of the workers that neither a title nor a variable gives a rank.
const UNRANKED_WORLD: &str = "unranked";

/// The processes that one job of an engine has on this host.
pub struct EngineJob {
    id: JobId,
    members: BTreeMap<u32, PlacedMember>,
}

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
enum JobId {
    Server(ServerId),
    Ray(RayJob),
}

struct PlacedMember {
    member: Member,
    placement: Placement,
}

impl EngineJob {
    /// The jobs that have a process for which `is_in_view` is true. Without one, no other process is read.
    pub fn around(tree: &ProcessTree, is_in_view: impl Fn(u32) -> bool) -> Vec<Self> {
        let mut members = read_members(tree, &is_in_view);
        if members.is_empty() {
            return Vec::new();
        }
        members.extend(read_members(tree, |pid| !is_in_view(pid)));
        // A forked child has its parent's title until it sets one.
        let rules: BTreeMap<u32, _> = members.iter().map(|(pid, member)| (*pid, member.rule)).collect();
        members.retain(|pid, member| {
            let parents_rule = tree.ancestors(*pid).next().and_then(|parent| rules.get(&parent));
            parents_rule.is_none_or(|rule| !std::ptr::eq(*rule, member.rule))
        });

        let mut jobs: BTreeMap<JobId, BTreeMap<u32, PlacedMember>> = BTreeMap::new();
        for (&pid, member) in &members {
            let placement = Placement::of(pid, &members, tree);
            let id = match ray_job_of(pid, &members, tree) {
                Some(job) => JobId::Ray(job.clone()),
                None => JobId::Server(placement.server.clone()),
            };
            let member = member.clone();
            jobs.entry(id)
                .or_default()
                .insert(pid, PlacedMember { member, placement });
        }
        let jobs = jobs.into_iter().map(|(id, members)| Self { id, members });
        jobs.filter(|job| job.pids().any(&is_in_view)).collect()
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.members.keys().copied()
    }

    /// Whether a title shows that the process is part of an engine. A driver of Ray may also be an ordinary trainer.
    pub fn has_titled(&self, pid: u32) -> bool {
        self.members
            .get(&pid)
            .is_some_and(|placed| placed.member.rule.title.is_some())
    }

    /// Whether its driver is among these processes, which then stand for the whole job.
    pub fn has_driver_among(&self, is_among: impl Fn(u32) -> bool) -> bool {
        self.members
            .iter()
            .any(|(pid, placed)| placed.member.is_ray_driver() && is_among(*pid))
    }

    /// The job's ranks. `describe` gets a pid and whether its rank variables count, and gives `None` for a process
    /// that has no framework.
    pub fn workers(
        &self,
        tree: &ProcessTree,
        describe: impl Fn(u32, bool) -> Option<Trainer>,
    ) -> Vec<Trainer> {
        let mut workers: Vec<Trainer> = self
            .members
            .iter()
            .filter(|(pid, _)| self.may_be_worker(**pid, tree))
            .filter_map(|(pid, placed)| describe(*pid, !placed.member.rule.gives_rank()))
            .collect();
        self.keep_ranked(&mut workers);

        let mut titled_worlds = self.titled_worlds(&workers);
        let controllers = self.controllers(&workers, tree);
        for worker in &mut workers {
            let titled_world = titled_worlds.remove(&worker.rank.pid);
            self.members[&worker.rank.pid].assign(worker, titled_world, &self.id);
            worker.controllers.clone_from(&controllers);
        }
        number_worlds(&mut workers);
        workers
    }

    fn kind_of(&self, pid: u32) -> ProcessKind {
        self.members[&pid].member.rule.kind
    }

    fn may_be_worker(&self, pid: u32, tree: &ProcessTree) -> bool {
        let PlacedMember { member, placement } = &self.members[&pid];
        let is_own_worker = |other: u32| {
            self.kind_of(other) == ProcessKind::Worker
                && (member.is_ray_driver() || tree.is_under(other, pid))
        };
        match member.rule.kind {
            ProcessKind::Worker | ProcessKind::WorkerIfRanked => true,
            ProcessKind::WorkerIfAlone => {
                !self.pids().any(is_own_worker) && !placement.expects_workers(member)
            }
            ProcessKind::Controller | ProcessKind::Helper => false,
        }
    }

    /// Where actors have devices, one without a device counts only if it is in a world with them. Where none has a
    /// device or a rank, all count.
    fn keep_ranked(&self, workers: &mut Vec<Trainer>) {
        let with_device = workers.iter().filter(|worker| worker.has_device);
        let worlds_with_device: Vec<JobKey> = with_device.map(|worker| worker.job.clone()).collect();
        let is_ranked = |worker: &Trainer| {
            let is_in_world = worlds_with_device.is_empty() || worlds_with_device.contains(&worker.job);
            self.kind_of(worker.rank.pid) != ProcessKind::WorkerIfRanked
                || worker.has_device
                || (!worker.rank.is_rank_inferred && is_in_world)
        };
        if workers.iter().any(is_ranked) {
            workers.retain(is_ranked);
        }
    }

    /// The places of the workers whose titles give their ranks, by pid.
    fn titled_worlds(&self, workers: &[Trainer]) -> BTreeMap<u32, World> {
        let mut servers: BTreeMap<&ServerId, (Vec<u32>, Vec<TitledWorker>)> = BTreeMap::new();
        for worker in workers {
            let PlacedMember { member, placement } = &self.members[&worker.rank.pid];
            if member.rule.gives_rank() {
                let (pids, titled) = servers.entry(&placement.server).or_default();
                pids.push(worker.rank.pid);
                titled.push(TitledWorker { member, placement });
            }
        }
        let servers = servers.into_values();
        servers
            .flat_map(|(pids, titled)| pids.into_iter().zip(server::worlds(&titled)))
            .collect()
    }

    /// The members that are no ranks and no helpers, and the script that has started a server by itself.
    fn controllers(&self, workers: &[Trainer], tree: &ProcessTree) -> Vec<Controller> {
        let is_controller = |pid: &u32| {
            !matches!(self.kind_of(*pid), ProcessKind::Helper | ProcessKind::Worker)
                && workers.iter().all(|worker| worker.rank.pid != *pid)
        };
        let script_role = |pid| Role {
            name: "driver".into(),
            title: CommandLine::read(pid).title(),
            ..Role::default()
        };
        let controller = |pid: u32| {
            Some(Controller {
                pid,
                start_time: tree.stat(pid)?.starttime,
                role: self
                    .members
                    .get(&pid)
                    .map_or_else(|| script_role(pid), |placed| placed.member.role()),
            })
        };
        self.pids()
            .filter(is_controller)
            .chain(self.scripts())
            .filter_map(controller)
            .collect()
    }

    /// The processes that use a server as a library.
    fn scripts(&self) -> BTreeSet<u32> {
        let parents = self.members.values().filter_map(|placed| placed.placement.parent);
        let is_script = |pid: &u32| !self.members.contains_key(pid) && may_train(*pid);
        parents.filter(is_script).collect()
    }
}

impl PlacedMember {
    /// Gives a worker its role, its place and its job.
    fn assign(&self, worker: &mut Trainer, titled_world: Option<World>, job: &JobId) {
        let Self { member, placement } = self;
        let mut role = member.role();
        role.is_server = member.rule.kind != ProcessKind::WorkerIfRanked;
        role.position = (member.rule.dimensions())
            .filter_map(|name| Some((name.into(), *placement.numbers.get(name)?)))
            .collect();
        let rank = &mut worker.rank;
        role.world = match titled_world {
            // A pid means something on one host only, and a job of Ray may have several.
            Some(world) if placement.server.meeting_point.is_empty() => World {
                name: format!("{} on {}", world.name, rank.host),
                ..world
            },
            Some(world) => world,
            None if rank.is_rank_inferred => World {
                name: UNRANKED_WORLD.into(),
                ..World::default()
            },
            None => World {
                name: worker.job.name().into(),
                rank: Some(rank.rank),
                size: rank.world_size,
            },
        };
        rank.rank = role.world.rank.unwrap_or(0);
        rank.is_rank_inferred = role.world.rank.is_none();
        rank.world_size = role.world.size;
        rank.device = member.numbers.get(group::DEVICE).copied().or(rank.device);
        rank.role = Some(role);
        worker.world_size = rank.world_size;
        match job {
            JobId::Ray(job) => worker.job = JobKey::of_ray(&job.session, &job.id),
            JobId::Server(server) if member.rule.gives_rank() => {
                worker.job = server.job_key();
            }
            // Its variables name its job.
            JobId::Server(_) => {}
        }
    }
}

fn read_members(tree: &ProcessTree, is_wanted: impl Fn(u32) -> bool) -> BTreeMap<u32, Member> {
    let wanted = tree.processes().filter(|(pid, _)| is_wanted(*pid));
    let member = |pid: u32, threads: i64| {
        let may_be_ray = threads >= MIN_RAY_THREADS;
        let ray = may_be_ray
            .then(|| RayProcess::of(&Process::open(pid).ok()?))
            .flatten();
        Member::recognise(catalogue(), CommandLine::read(pid), ray)
    };
    wanted
        .filter_map(|(pid, stat)| Some((pid, member(pid, stat.num_threads)?)))
        .collect()
}

/// That of the process or of its nearest ancestor. A server whose engine core drives Ray is part of that job.
fn ray_job_of<'a>(pid: u32, members: &'a BTreeMap<u32, Member>, tree: &ProcessTree) -> Option<&'a RayJob> {
    let engine = &members[&pid].engine.name;
    let drivers_under = members.iter().filter(|(other, member)| {
        member.is_ray_driver() && member.engine.name == *engine && tree.is_under(**other, pid)
    });
    std::iter::once(pid)
        .chain(tree.ancestors(pid))
        .chain(drivers_under.map(|(driver, _)| *driver))
        .find_map(|pid| Some(&members.get(&pid)?.ray.as_ref()?.job))
}
