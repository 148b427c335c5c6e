//! Takes a snapshot of all ranks of this host at the same time, and finds the ranks that have died.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracer_analysis::model::snapshot::{DeadRank, JobSnapshot};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Rank};

use super::rank_snapshot::{self, ObservedRank, SNAPSHOT_DURATION, Subject};
use crate::os::{ProcessTree, threads};
use crate::target::{Environment, Maps, Process, Trainer, discovery};

/// Reading a process's memory waits for a lock, which the process may hold while it is stuck in the kernel.
const MEMORY_READ_TIMEOUT: Duration = Duration::from_secs(15);
/// A larger `LOCAL_WORLD_SIZE` is not believed.
const MAX_RANKS_PER_HOST: u32 = 1024;

/// Takes about a second. A process that cannot be read becomes a notice.
pub fn take_snapshot(trainers: &[Trainer]) -> JobSnapshot {
    let end = Instant::now() + SNAPSHOT_DURATION;
    let tree = ProcessTree::read();
    let start = |subject: Subject| (start_observing(subject.clone(), end), subject);
    let ranks: Vec<_> = trainers
        .iter()
        .map(|trainer| start(as_subject(trainer, &tree)))
        .collect();
    let controllers: Vec<_> = controllers_of(trainers).into_iter().map(start).collect();
    let receive = |result: Receiver<Result<ObservedRank>>| {
        result
            .recv_timeout((end + MEMORY_READ_TIMEOUT).saturating_duration_since(Instant::now()))
            .context("its memory cannot be read in time: it may be stuck in the kernel")
            .flatten()
    };

    let mut job = JobSnapshot {
        dead: missing_ranks(trainers),
        ..JobSnapshot::default()
    };
    for (result, subject) in ranks {
        let rank = &subject.rank;
        match receive(result) {
            Ok(ObservedRank { snapshot, notice }) => {
                job.ranks.push(snapshot);
                job.notices
                    .extend(notice.map(|notice| notice.for_ranks([rank.rank])));
            }
            Err(_) if subject.open_process().is_none() => job.dead.push(DeadRank {
                rank: rank.rank,
                host: rank.host.clone(),
            }),
            Err(error) => {
                let notice = Notice::warning(NoticeKind::RankFailed, Diagnostic::of(&error));
                job.notices.push(notice.for_ranks([rank.rank]));
            }
        }
    }
    for (result, subject) in controllers {
        match receive(result) {
            Ok(observed) => job.controllers.push(observed.snapshot),
            Err(_) if subject.open_process().is_none() => {}
            Err(error) => {
                let diagnostic = Diagnostic::of(&error).prefixed(format!("pid {}", subject.rank.pid));
                job.notices
                    .push(Notice::warning(NoticeKind::NoStacks, diagnostic));
            }
        }
    }
    job.dead.sort();
    job.dead.dedup();
    job
}

fn as_subject(trainer: &Trainer, tree: &ProcessTree) -> Subject {
    let pids = tree.processes().map(|(pid, _)| pid);
    Subject {
        rank: trainer.rank.clone(),
        start_time: trainer.start_time,
        children: pids.filter(|pid| tree.is_under(*pid, trainer.rank.pid)).collect(),
    }
}

/// Each once. A controller's children are the job itself, so their work does not count as its own.
fn controllers_of(trainers: &[Trainer]) -> Vec<Subject> {
    let mut by_pid = BTreeMap::new();
    for trainer in trainers {
        for controller in &trainer.controllers {
            by_pid.entry(controller.pid).or_insert_with(|| Subject {
                rank: Rank {
                    host: trainer.rank.host.clone(),
                    boot_id: trainer.rank.boot_id.clone(),
                    pid: controller.pid,
                    role: Some(controller.role.clone()),
                    ..Rank::default()
                },
                start_time: controller.start_time,
                children: Vec::new(),
            });
        }
    }
    by_pid.into_values().collect()
}

/// Observes one process until `end`, on a thread that can be abandoned if it gets stuck.
fn start_observing(subject: Subject, end: Instant) -> Receiver<Result<ObservedRank>> {
    let (sender, result) = mpsc::channel();
    let thread_sender = sender.clone();
    let started = threads::spawn("snapshot", move || {
        let _ = thread_sender.send(threads::catch_panic(|| rank_snapshot::observe(&subject, end)));
    });
    if let Err(error) = started {
        let _ = sender.send(Err(error).context("cannot start a thread to read it"));
    }
    result
}

/// The ranks that the launcher started on this host and that no longer run, each with the host's name.
fn missing_ranks(trainers: &[Trainer]) -> Vec<DeadRank> {
    // Where the rank is inferred, `RANK` may be the number of a pod, which says nothing about its processes.
    let mut with_known_rank = trainers.iter().filter(|trainer| !trainer.rank.is_rank_inferred);
    let Some((trainer, launched)) =
        with_known_rank.find_map(|trainer| Some((trainer, launched_ranks(trainer)?)))
    else {
        return Vec::new();
    };
    let mut missing: BTreeSet<u32> = launched.collect();
    for trainer in trainers {
        missing.remove(&trainer.rank.rank);
    }
    // The user may have chosen only some of the ranks that run.
    if !missing.is_empty() {
        for sibling in discovery::trainers_of_same_job(trainer) {
            missing.remove(&sibling.rank.rank);
        }
    }
    missing
        .into_iter()
        .map(|rank| DeadRank {
            rank,
            host: trainer.rank.host.clone(),
        })
        .collect()
}

/// The ranks that were started on this host, according to the variables that the launcher gave to this trainer.
fn launched_ranks(trainer: &Trainer) -> Option<Range<u32>> {
    let process = Process::open(trainer.rank.pid).ok()?;
    let environment = Environment::read(&process, &Maps::read(&process).ok()?);
    // A title's rank has nothing to do with these variables, and in a job of several worlds they count inside one.
    let first = environment
        .number(&["RANK"])
        .filter(|rank| {
            *rank == trainer.rank.rank && !trainer.rank.role.as_ref().is_some_and(|role| role.is_server)
        })?
        .checked_sub(environment.number(&["LOCAL_RANK"])?)?;
    let count = environment
        .number(&["LOCAL_WORLD_SIZE"])
        .filter(|count| *count <= MAX_RANKS_PER_HOST)?;
    Some(first..first.checked_add(count)?)
}
