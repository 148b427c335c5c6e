//! Puts together what several files say about one pid.
//!
//! Containers give the same pids to the ranks of every host and of every run. So a pid alone never decides.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::model::logs::{LogTime, ProcessLog};

/// The lines of one event are at most this far apart.
const SAME_MOMENT: LogTime = 60;
/// A host's clock may be set back by this much while a job runs.
const CLOCK_STEP: LogTime = 3600;

/// One entry for each process, as far as pids, folders and times show.
pub fn join_by_pid(mut logs: Vec<ProcessLog>) -> Vec<ProcessLog> {
    // Those that say who a process is come first, so that the others can choose among them.
    logs.sort_by_key(|log| {
        (
            log.console.is_some(),
            !is_set_up(log),
            Reverse(log.folder.len()),
            log.first_time,
        )
    });
    let mut processes: Vec<ProcessLog> = Vec::with_capacity(logs.len());
    let mut in_or_below: HashMap<(u32, String), Vec<usize>> = HashMap::default();
    for log in logs {
        let Some(pid) = log.pid else {
            processes.push(log);
            continue;
        };
        let candidates = in_or_below.get(&(pid, log.folder.to_string()));
        if let Some(index) = candidates.and_then(|candidates| choose(&log, candidates, &processes)) {
            processes[index].absorb(log);
            continue;
        }
        for folder in folder_and_parents(&log.folder) {
            in_or_below
                .entry((pid, folder.into()))
                .or_default()
                .push(processes.len());
        }
        processes.push(log);
    }
    processes
}

/// A folder and all folders above it, down to the empty path.
pub fn folder_and_parents(folder: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(folder), |folder| {
        (!folder.is_empty()).then(|| folder.rsplit_once('/').map_or("", |(parent, _)| parent))
    })
}

fn is_set_up(log: &ProcessLog) -> bool {
    log.server.is_some()
        || log.started_at.is_some()
        || log.groups.iter().any(|group| group.set_up_at.is_some())
}

fn choose(log: &ProcessLog, candidates: &[usize], processes: &[ProcessLog]) -> Option<usize> {
    let mut possible: Vec<usize> = candidates.to_vec();
    possible.retain(|index| may_be_the_same(&processes[*index], log));
    let is_confirmed = |index: &usize| {
        let known = &processes[*index];
        let rank = log.rank.or(log.likely_rank.filter(|_| !log.addresses.is_empty()));
        let has_its_rank = rank.is_some() && known.largest_group().map(|group| group.rank) == rank;
        has_its_rank
            || log
                .groups
                .iter()
                .any(|group| known.membership(&group.group).is_some())
    };
    if possible.iter().any(is_confirmed) {
        possible.retain(is_confirmed);
    }
    let host = |index: &usize| (&processes[*index].folder, &processes[*index].server);
    let first = possible.first()?;
    if possible.iter().any(|index| host(index) != host(first)) {
        return None;
    }
    let start = |index: &usize| processes[*index].first_time;
    let had_started = |index: &&usize| {
        log.first_time
            .is_none_or(|time| start(index) <= Some(time + SAME_MOMENT))
    };
    let newest = possible
        .iter()
        .filter(had_started)
        .max_by_key(|index| start(index));
    newest
        .or(possible.iter().min_by_key(|index| start(index)))
        .copied()
}

fn may_be_the_same(known: &ProcessLog, log: &ProcessLog) -> bool {
    if known.contradicts(log) {
        return false;
    }
    let exit_time = |process: &ProcessLog| process.exit()?.0.time;
    let has_ended_twice = exit_time(known)
        .zip(exit_time(log))
        .is_some_and(|(first, second)| first != second);
    let has_ended_before = log
        .last_time
        .zip(known.first_time)
        .is_some_and(|(end, start)| end + CLOCK_STEP < start);
    !has_ended_twice && !has_ended_before && !is_rerun(known, log)
}

/// Two files that each set up a communicator of all ranks, and share none, are from two runs.
fn is_rerun(known: &ProcessLog, log: &ProcessLog) -> bool {
    let (Some(first), Some(second)) = (known.largest_group(), log.largest_group()) else {
        return false;
    };
    let are_apart = first.set_up_at.zip(second.set_up_at);
    are_apart.is_some_and(|(first, second)| (first - second).abs() > SAME_MOMENT)
        && first.size == second.size
        && log
            .groups
            .iter()
            .all(|group| known.membership(&group.group).is_none())
}
