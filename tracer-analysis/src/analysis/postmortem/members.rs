//! Gives the processes of one run their ranks and hosts, and joins what is said about each.

use std::collections::BTreeSet;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};

use super::same_process::folder_and_parents;
use crate::model::Name;
use crate::model::logs::{AddressOwner, Cause, Event, ExitStatus, ProcessLog, Stage};

/// The processes of a run, each once and with its global rank where that is known.
pub fn identify(mut logs: Vec<ProcessLog>) -> Vec<ProcessLog> {
    number_tasks(&mut logs);
    join(&mut logs, |log| {
        log.largest_group().map(|group| (group.group.clone(), group.rank))
    });
    number_by_communicators(&mut logs);
    number_by_hints(&mut logs);
    join(&mut logs, |log| log.rank);
    join_unique_pids(&mut logs);
    mark_stopped(&mut logs);
    for log in &mut logs {
        let recovered_at = log.recovered_at;
        log.symptoms
            .retain(|symptom| symptom.time.is_none() || symptom.time > recovered_at);
    }
    doubt_common_timeouts(&mut logs);
    logs.sort_by_key(|log| (log.rank.is_none(), log.rank));
    logs
}

/// Joins the processes that have the same key.
fn join<K: Eq + Hash>(logs: &mut Vec<ProcessLog>, key_of: impl Fn(&ProcessLog) -> Option<K>) {
    let mut first_with: HashMap<K, usize> = HashMap::default();
    for log in std::mem::take(logs) {
        let index = key_of(&log).map(|key| *first_with.entry(key).or_insert(logs.len()));
        match index.and_then(|index| logs.get_mut(index)) {
            Some(first) => first.absorb(log),
            None => logs.push(log),
        }
    }
}

/// Where no pid repeats among the ranks, the hosts have no containers, and a pid is enough.
fn join_unique_pids(logs: &mut Vec<ProcessLog>) {
    let mut seen = HashSet::default();
    let is_identified =
        |log: &&ProcessLog| log.rank.is_some() || log.server.is_some() && log.console.is_none();
    if logs
        .iter()
        .filter(is_identified)
        .filter_map(|log| log.pid)
        .all(|pid| seen.insert(pid))
    {
        let is_known = |log: &ProcessLog| log.console.is_some() || log.rank.is_some();
        join(logs, |log| {
            log.pid.filter(|pid| seen.contains(pid) && is_known(log))
        });
    }
}

/// A Slurm task is a rank, unless a launcher runs in it. A launcher's exit code only repeats that of its ranks.
fn number_tasks(logs: &mut [ProcessLog]) {
    let shows_launcher = |log: &ProcessLog| {
        let is_other_rank = log.rank.zip(log.task).is_some_and(|(rank, task)| rank != task);
        is_other_rank || log.console.as_ref().is_some_and(|console| console.has_launcher)
    };
    let are_launchers = logs.iter().any(shows_launcher);
    for log in logs
        .iter_mut()
        .filter(|log| log.task.is_some() && log.rank.or(log.pid).is_none())
    {
        if are_launchers {
            log.symptoms
                .retain(|symptom| !matches!(symptom.event, Event::Exit(ExitStatus::Code(_))));
        } else {
            log.rank = log.task;
        }
    }
}

/// The global rank is that in the largest communicator, unless that is only a part of the job.
fn number_by_communicators(logs: &mut [ProcessLog]) {
    let size = logs.iter().filter_map(|log| log.largest_group()?.size).max();
    let in_largest = |log: &ProcessLog| Some(log.largest_group().filter(|group| group.size == size)?.rank);
    let mut seen = HashSet::default();
    let is_whole_job = logs.iter().all(|log| {
        let own = in_largest(log);
        let agrees = log
            .rank
            .is_none_or(|rank| own.is_none_or(|own| own == rank) && size.is_none_or(|size| rank < size));
        agrees && own.is_none_or(|own| seen.insert(own))
    });
    for log in logs.iter_mut().filter(|_| is_whole_job) {
        log.rank = log.rank.or(in_largest(log));
    }
}

/// A number in a file's name or in a title is the global rank only if no other host uses it too.
fn number_by_hints(logs: &mut [ProcessLog]) {
    let mut holders: HashMap<u32, (&Name, Option<u32>)> = HashMap::default();
    let is_global = logs.iter().all(|log| {
        let Some(hint) = log.likely_rank else { return true };
        let (folder, pid) = holders.entry(hint).or_insert((&log.folder, log.pid));
        let is_same_pid = pid.zip(log.pid).is_none_or(|(first, second)| first == second);
        **folder == log.folder && is_same_pid && log.rank.is_none_or(|rank| rank == hint)
    });
    for log in logs.iter_mut().filter(|log| is_global && !log.has(&Event::Relay)) {
        log.rank = log.rank.or(log.likely_rank);
    }
}

/// A launcher ends the other ranks with SIGTERM once one has failed. An excerpt may lack the lines that say so.
fn mark_stopped(logs: &mut [ProcessLog]) {
    let is_terminated = |log: &ProcessLog| log.exit().map(|(_, status)| status == ExitStatus::TERMINATED);
    let with_failure = logs
        .iter()
        .filter(|log| is_terminated(log) == Some(false) && !log.has(&Event::StoppedByLauncher));
    let with_failure: HashSet<_> = with_failure.filter_map(|log| log.console.clone()).collect();
    for log in logs.iter_mut().filter(|log| is_terminated(log) == Some(true)) {
        if log
            .console
            .as_ref()
            .is_some_and(|console| with_failure.contains(console))
            && let Some((exit, _)) = log.exit()
        {
            let mut stopped = exit.clone();
            stopped.event = Event::StoppedByLauncher;
            log.add(stopped);
        }
    }
}

/// Kernels that time out on several ranks are kernels that communicate, and those ranks wait.
fn doubt_common_timeouts(logs: &mut [ProcessLog]) {
    let is_timeout = |event: &Event| {
        matches!(
            event,
            Event::Fault {
                cause: Cause::AiCoreError | Cause::AiCpuError,
                is_fatal: false,
                ..
            }
        )
    };
    let has_timeout = |log: &&ProcessLog| log.symptoms.iter().any(|symptom| is_timeout(&symptom.event));
    if logs.iter().filter(has_timeout).count() > 1 {
        let symptoms = logs.iter_mut().flat_map(|log| &mut log.symptoms);
        for symptom in symptoms.filter(|symptom| is_timeout(&symptom.event)) {
            symptom.event = Event::wait(Stage::Unknown, []);
        }
    }
}

/// What one folder holds.
#[derive(Default)]
struct Folder<'a> {
    servers: BTreeSet<&'a Name>,
    stated_names: BTreeSet<&'a Name>,
    is_marked: bool,
    has_cann_logs: bool,
    /// How many other folders of the run lie below it.
    subfolders: usize,
}

/// The name of each process's host.
pub fn host_names(logs: &[ProcessLog], owners: &[AddressOwner]) -> Vec<Option<String>> {
    let mut folders: HashMap<&str, Folder> = HashMap::default();
    for log in logs {
        let folder = folders.entry(&log.folder).or_default();
        folder.servers.extend(&log.server);
        folder.stated_names.extend(&log.host_name);
        folder.is_marked |= log.is_host_folder;
        folder.has_cann_logs |= log.console.is_none() || !log.groups.is_empty();
    }
    let paths: Vec<&str> = folders.keys().copied().collect();
    for parent in paths.iter().flat_map(|path| folder_and_parents(path).skip(1)) {
        folders.entry(parent).and_modify(|folder| folder.subfolders += 1);
    }
    let is_one_host = |folder: &Folder| {
        let is_named_better = paths.len() == 1 && !folder.has_cann_logs && !folder.stated_names.is_empty();
        let holds_one = folder.servers.len() <= 1 && folder.stated_names.len() <= 1 && folder.subfolders <= 1;
        holds_one && (folder.is_marked || paths.len() > 1 && folder.subfolders == 0) && !is_named_better
    };
    let hosts: Vec<&str> = paths
        .iter()
        .copied()
        .filter(|path| is_one_host(&folders[path]))
        .collect();
    let folder_names = distinct_names(&hosts);

    let named = owners
        .iter()
        .filter_map(|owner| Some((owner, owner.host.as_ref()?)));
    let by_address: HashMap<&Name, &Name> = named
        .clone()
        .map(|(owner, host)| (&owner.address, host))
        .collect();
    let mut by_folder: HashMap<&str, Option<&Name>> = HashMap::default();
    for (owner, host) in named.filter(|(owner, _)| owner.device.is_some()) {
        let only_host = by_folder.entry(&owner.folder).or_insert(Some(host));
        *only_host = only_host.filter(|only| *only == host);
    }
    let name_of = |log: &ProcessLog| {
        let of_folder = folder_names.get(log.folder.as_str()).copied();
        let of_address = log
            .addresses
            .iter()
            .chain(&log.server)
            .find_map(|address| by_address.get(address).copied());
        let collected = of_address.or(of_folder.and_then(|_| *by_folder.get(log.folder.as_str())?));
        let name = collected
            .map(Name::as_str)
            .or(of_folder)
            .or(log.host_name.as_deref());
        name.or(log.server.as_deref()).map(String::from)
    };
    logs.iter().map(name_of).collect()
}

/// The last part of each path, after the parts that all of them end with.
fn distinct_names<'a>(paths: &[&'a str]) -> HashMap<&'a str, &'a str> {
    let part = |path: &'a str, depth: usize| path.rsplit('/').nth(depth);
    let is_common = |depth: &usize| {
        let first = paths.first().and_then(|path| part(path, *depth));
        paths.len() > 1 && first.is_some() && paths.iter().all(|path| part(path, *depth) == first)
    };
    let depth = (0..).take_while(is_common).count();
    let named = paths.iter().filter_map(|path| Some((*path, part(path, depth)?)));
    named.filter(|(_, name)| !name.is_empty()).collect()
}
