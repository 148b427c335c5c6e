//! Separates the runs of a job, as all jobs of a user write into one folder.
//!
//! Processes that share a communicator or a part of a console form a cluster. Clusters then join the newest run that
//! has room for them: two processes cannot both be rank 3. Hosts' clocks are never compared closely.

use std::cmp::Reverse;

use foldhash::HashMap;
use petgraph::unionfind::UnionFind;

use crate::model::Name;
use crate::model::logs::{Console, LogTime, Membership, ProcessLog};

/// A rank can die this long before the others of its host log their first line.
const START_UP: LogTime = 600;
/// A console shows only a run's end. Its ranks can fail this far apart.
const LONGEST_TIMEOUT: LogTime = 3 * 3600;
/// Two hosts' clocks are at most this far apart, with their time zones.
const TIME_ZONES: LogTime = 27 * 3600;
/// A cluster can join one of this many runs, which keeps the time linear.
const MAX_OPEN_RUNS: usize = 32;

/// Something of which a run has only one.
#[derive(Clone, Eq, Hash, PartialEq)]
enum Slot {
    Rank(u32),
    RankInGroup(Name, u32),
    /// The launcher whose first rank this is.
    Launcher(u32),
    /// The failure that a launcher reports, by its file, its Slurm task and its pid.
    Attempt(Name, Option<u32>, u32),
    WorldGroup,
    /// The Slurm job, or torchrun's attempt.
    Tag {
        is_attempt: bool,
    },
}

/// Processes that belong together, and what they hold.
#[derive(Default)]
struct Cluster {
    processes: Vec<ProcessLog>,
    claims: HashMap<Slot, String>,
    /// For each folder, the time before which nothing there belongs to this cluster.
    not_before: HashMap<Name, LogTime>,
    start: Option<LogTime>,
}

/// The processes of each run, the oldest run first.
pub fn split(processes: Vec<ProcessLog>) -> Vec<Vec<ProcessLog>> {
    let part_times = times_of_parts(&processes);
    let mut clusters: Vec<Cluster> = connected(processes).into_iter().map(Cluster::of).collect();
    clusters.sort_by_cached_key(|cluster| {
        let console = cluster
            .processes
            .iter()
            .filter_map(|log| log.console.clone())
            .max();
        let of_console = console.as_ref().map(|console| part_times[console]);
        Reverse((cluster.end().or(of_console), console))
    });

    let mut runs: Vec<Cluster> = Vec::new();
    for cluster in clusters {
        let first_open = runs.len().saturating_sub(MAX_OPEN_RUNS);
        match runs[first_open..]
            .iter_mut()
            .find(|run| run.has_room_for(&cluster))
        {
            Some(run) => run.absorb(cluster),
            None => runs.push(cluster),
        }
    }
    runs.into_iter().rev().map(|run| run.processes).collect()
}

/// A time for each part of a console. A part without one ended before the next part, or when its file was written.
fn times_of_parts(processes: &[ProcessLog]) -> HashMap<Console, LogTime> {
    let mut parts: Vec<(&Console, Option<LogTime>)> = processes
        .iter()
        .filter_map(|log| Some((log.console.as_ref()?, log.last_time)))
        .collect();
    parts.sort();
    let mut times = HashMap::default();
    let mut later: Option<(&Name, LogTime)> = None;
    for (console, time) in parts.into_iter().rev() {
        let of_later_part = later
            .filter(|(file, _)| **file == console.file)
            .map(|(_, time)| time);
        let time = time
            .or(of_later_part)
            .or(console.modified)
            .unwrap_or(LogTime::MAX);
        later = Some((&console.file, *times.entry(console.clone()).or_insert(time)));
    }
    times
}

fn connected(processes: Vec<ProcessLog>) -> Vec<Vec<ProcessLog>> {
    let mut sets = UnionFind::new(processes.len());
    let mut first_in_group: HashMap<&Name, usize> = HashMap::default();
    let mut first_in_part: HashMap<&Console, usize> = HashMap::default();
    for (index, log) in processes.iter().enumerate() {
        for membership in log
            .groups
            .iter()
            .filter(|membership| membership.has_unique_name())
        {
            sets.union(index, *first_in_group.entry(&membership.group).or_insert(index));
        }
        // What the job outlived may be from an earlier run in the same file.
        let is_current = log.groups.is_empty() || log.symptoms.iter().any(|symptom| !symptom.is_outlived);
        if let Some(console) = log.console.as_ref().filter(|_| is_current) {
            sets.union(index, *first_in_part.entry(console).or_insert(index));
        }
    }
    let mut clusters: Vec<Vec<ProcessLog>> = vec![Vec::new(); processes.len()];
    for (log, set) in processes.into_iter().zip(sets.into_labeling()) {
        clusters[set].push(log);
    }
    clusters.retain(|cluster| !cluster.is_empty());
    clusters
}

/// The largest communicator that the process set up. One that only its errors name may be any small group.
fn main_group(log: &ProcessLog) -> Option<&Membership> {
    let is_from_error = |group: &Name| log.waits().any(|(_, wait)| wait.group.as_ref() == Some(group));
    log.largest_group()
        .filter(|membership| membership.set_up_at.is_some() || !is_from_error(&membership.group))
}

impl Cluster {
    fn of(processes: Vec<ProcessLog>) -> Self {
        let mut cluster = Self::default();
        let world = processes
            .iter()
            .rev()
            .filter_map(main_group)
            .max_by_key(|group| group.size);
        if let Some(world) = world.filter(|world| world.has_unique_name()) {
            cluster.claims.insert(Slot::WorldGroup, world.group.to_string());
        }
        for log in &processes {
            let in_world =
                main_group(log).filter(|group| world.is_some_and(|world| world.size == group.size));
            cluster.add_claims(log, log.rank.or(in_world.map(|group| group.rank)));
            if let Some(start) = log.first_time {
                let has_its_start = log.started_at.is_some() || main_group(log).is_some();
                cluster.limit(
                    &log.folder,
                    start - if has_its_start { START_UP } else { LONGEST_TIMEOUT },
                );
                cluster.start = Some(cluster.start.map_or(start, |earlier| earlier.min(start)));
            }
        }
        Self { processes, ..cluster }
    }

    fn add_claims(&mut self, log: &ProcessLog, rank: Option<u32>) {
        if let Some(run) = log.console.as_ref().and_then(|console| console.run.as_ref()) {
            let is_attempt = run.starts_with("attempt");
            self.claims.insert(Slot::Tag { is_attempt }, run.to_string());
        }
        let Some(pid) = log.pid.map(|pid| pid.to_string()) else {
            return;
        };
        if let Some(rank) = rank {
            self.claims.insert(Slot::Rank(rank), pid.clone());
        }
        if let Some(membership) = log
            .largest_group()
            .filter(|membership| !membership.has_unique_name())
        {
            let slot = Slot::RankInGroup(membership.group.clone(), membership.rank);
            self.claims.insert(slot, pid.clone());
        }
        if let Some((exit, _)) = log.exit()
            && let Some(console) = &log.console
        {
            let first_rank = log
                .rank
                .zip(log.local_rank)
                .map(|(rank, local)| rank.saturating_sub(local));
            if let Some((first_rank, time)) = first_rank.zip(exit.time) {
                let newest = self.claims.entry(Slot::Launcher(first_rank)).or_default();
                *newest = time.to_string().max(std::mem::take(newest));
            }
            // The launchers of several hosts can have one pid, but only one of them starts with rank 0.
            if let Some(launcher) = console
                .launcher
                .filter(|_| first_rank.is_none_or(|first| first == 0))
            {
                let slot = Slot::Attempt(console.file.clone(), log.task, launcher);
                self.claims.insert(slot, console.part.to_string());
            }
        }
    }

    fn limit(&mut self, folder: &Name, time: LogTime) {
        let limit = self.not_before.entry(folder.clone()).or_insert(time);
        *limit = time.min(*limit);
    }

    fn end(&self) -> Option<LogTime> {
        self.processes.iter().filter_map(|log| log.last_time).max()
    }

    fn has_room_for(&self, other: &Self) -> bool {
        let is_taken =
            |(slot, holder): (&Slot, &String)| self.claims.get(slot).is_some_and(|own| own != holder);
        let is_too_early = other.end().is_some_and(|end| {
            let mut limits = other
                .not_before
                .keys()
                .filter_map(|folder| self.not_before.get(folder));
            limits.any(|limit| end < *limit) || self.start.is_some_and(|start| end < start - TIME_ZONES)
        });
        !is_too_early && !other.claims.iter().any(is_taken)
    }

    fn absorb(&mut self, other: Self) {
        for (folder, time) in &other.not_before {
            self.limit(folder, *time);
        }
        self.start = self.start.into_iter().chain(other.start).min();
        self.claims.extend(other.claims);
        self.processes.extend(other.processes);
    }
}
