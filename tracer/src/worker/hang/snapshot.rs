//! One look at the ranks of this host, all at the same time.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use tracer_analysis::model::process_group::{self, ProcessGroup};
use tracer_analysis::model::snapshot::{JobSnapshot, RankSnapshot, ThreadSnapshot};
use tracer_analysis::model::{Diagnose, Diagnostic, Notice, NoticeKind, Time};

use super::watch::Watch;
use crate::os::ProcessTree;
use crate::sources::groups::ProcessGroupReader;
use crate::sources::threads::{QUEUE_THREAD, Thread};
use crate::target::{Bytes, Environment, Maps, Process, Trainer, discovery};

pub const ROUND: Duration = Duration::from_millis(1100);
const GLANCES: u32 = 20;
/// Reading the memory of a process waits for its lock, which one that is stuck in the kernel may hold.
const PATIENCE: Duration = Duration::from_secs(15);
const MAX_WORKERS: usize = 32;
/// Helpers are busy if they use this share of a core, or move this many bytes in a round.
const BUSY_SHARE: f64 = 0.1;
const BUSY_BYTES: u64 = 256 << 10;

pub fn take_snapshot(trainers: &[Trainer]) -> JobSnapshot {
    let (deadline, tree) = (Instant::now() + ROUND, ProcessTree::read());
    let start = |trainer: &Trainer| {
        let (trainer, (sender, answer)) = (trainer.clone(), mpsc::channel());
        let children: Vec<u32> = tree
            .processes()
            .map(|it| it.0)
            .filter(|pid| tree.is_under(*pid, trainer.rank.pid))
            .collect();
        let _ = thread::Builder::new().spawn(move || drop(sender.send(see(&trainer, &children, deadline))));
        answer
    };
    let answers: Vec<_> = trainers.iter().map(start).collect();
    let mut look = JobSnapshot {
        dead: dead_siblings(trainers),
        ..JobSnapshot::default()
    };
    for (Trainer { rank, start_time, .. }, answer) in trainers.iter().zip(answers) {
        let answer = answer.recv_timeout((deadline + PATIENCE).saturating_duration_since(Instant::now()));
        match answer
            .context("its memory cannot be read in time: it may be stuck in the kernel")
            .flatten()
        {
            Ok((sight, notice)) => {
                look.ranks.push(sight);
                look.notices.extend(notice.map(|it| it.for_ranks([rank.rank])));
            }
            Err(_) if !Process::open(rank.pid).is_ok_and(|it| it.start_time() == *start_time) => {
                look.dead.push((rank.rank, rank.host.clone()))
            }
            Err(error) => look
                .notices
                .push(Notice::warning(NoticeKind::RankFailed, Diagnostic::of(&error)).for_ranks([rank.rank])),
        }
    }
    look.dead.sort();
    look.dead.dedup();
    look
}

/// A launcher tells each rank how many it started on this host.
fn dead_siblings(trainers: &[Trainer]) -> Vec<(u32, String)> {
    let expected = |trainer: &Trainer| {
        let process = Process::open(trainer.rank.pid).ok()?;
        let environment = Environment::read(&process, &Maps::read(&process).ok()?);
        let first = environment
            .number(&["RANK"])?
            .checked_sub(environment.number(&["LOCAL_RANK"])?)?;
        Some(
            first
                ..first.checked_add(
                    environment
                        .number(&["LOCAL_WORLD_SIZE"])
                        .filter(|it| *it <= 1024)?,
                )?,
        )
    };
    // A pod's RANK says nothing of its processes.
    let Some((trainer, expected)) = trainers
        .iter()
        .filter(|it| !it.rank.is_rank_inferred)
        .find_map(|it| Some((it, expected(it)?)))
    else {
        return Vec::new();
    };
    let mut absent: BTreeSet<u32> = expected
        .filter(|rank| trainers.iter().all(|it| it.rank.rank != *rank))
        .collect();
    if !absent.is_empty() {
        discovery::kin(trainer)
            .iter()
            .for_each(|it| _ = absent.remove(&it.rank.rank));
    }
    absent
        .into_iter()
        .map(|rank| (rank, trainer.rank.host.clone()))
        .collect()
}

fn see(trainer: &Trainer, children: &[u32], deadline: Instant) -> Result<(RankSnapshot, Option<Notice>)> {
    let process = Process::open(trainer.rank.pid)
        .ok()
        .filter(|it| it.start_time() == trainer.start_time)
        .context("it has exited")?;
    process.memory().diagnose(|| {
        Diagnostic::new("may not look into it").with_advice("In a container, npu-trace needs CAP_SYS_PTRACE.")
    })?;
    let (started, load) = (Instant::now(), Load::of(&process, children));
    let mut watch = Watch::start(process)?;
    let (lead, first) = watch.lead().context("it has exited")?;
    let (_, groups_before) = all_threads(&mut watch);
    let worker = |pid: &u32| {
        let mut watch = Watch::start(Process::open(*pid).ok()?).ok()?;
        let (thread, sight) = watch.lead()?;
        (sight.is_in("/utils/data/_utils/fetch.py") || sight.is_stopped()).then_some((watch, thread))
    };
    let mut workers: Vec<_> = children
        .iter()
        .filter(|_| first.is_loading())
        .take(MAX_WORKERS)
        .filter_map(worker)
        .collect();

    let pause = deadline.saturating_duration_since(Instant::now()).max(ROUND / 2) / GLANCES;
    for _ in 0..GLANCES {
        watch.glance(&lead);
        workers
            .iter_mut()
            .for_each(|(watch, thread)| watch.glance(thread));
        thread::sleep(pause);
    }

    let lead = watch.conclude(&lead).context("it has exited")?;
    let (mut threads, groups) = all_threads(&mut watch);
    threads.retain(|it| it.tid != lead.tid);
    // A runtime that waits for its device may keep waking the queue's thread.
    let has_launched =
        watch.used(|it| &*it.name == QUEUE_THREAD).turns > 0 && !(first.is_waiting() && lead.is_waiting());
    let is_advancing = has_launched || process_group::has_advanced(&groups_before, &groups);
    let now = Load::of(&watch.process, children);
    let in_python = watch
        .used(|it| {
            threads
                .iter()
                .any(|other| other.tid == it.tid && !other.python.is_empty())
        })
        .running;
    let computing = (in_python + now.children - load.children) as f64 / started.elapsed().as_nanos() as f64;
    threads.insert(0, lead);
    let mut rank = trainer.rank.clone();
    if rank.is_rank_inferred {
        // No group gives a process a higher rank than that of all processes.
        rank.rank = groups
            .iter()
            .filter_map(|group| group.rank)
            .max()
            .unwrap_or(rank.rank);
    }
    let sight = RankSnapshot {
        rank,
        threads,
        workers: workers
            .iter_mut()
            .filter_map(|(watch, thread)| watch.conclude(thread))
            .collect(),
        groups,
        is_advancing,
        has_advanced: is_advancing,
        has_busy_helpers: computing > BUSY_SHARE || now.bytes.saturating_sub(load.bytes) > BUSY_BYTES,
    };
    let unread = watch
        .python
        .and_then(Result::err)
        .map(|error| Notice::warning(NoticeKind::NoStacks, format!("no Python stacks: {error:#}")));
    Ok((sight, unread))
}

fn all_threads(watch: &mut Watch) -> (Vec<ThreadSnapshot>, Vec<ProcessGroup>) {
    let (threads, stacks): (Vec<ThreadSnapshot>, Vec<Bytes>) =
        Thread::all(&watch.process).iter().map(|it| watch.see(it)).unzip();
    // Some releases show no symbol for the function that a group's thread runs.
    let is_groups = |it: &ThreadSnapshot| {
        it.native.iter().any(|it| it.file.starts_with("libtorch_")) && it.python.is_empty()
    };
    let stacks = threads
        .iter()
        .zip(&stacks)
        .filter(|(thread, _)| is_groups(thread))
        .map(|(_, stack)| stack);
    let mut groups = ProcessGroupReader::of(&watch.process, watch.native.maps()).read(stacks);
    // It is a watchdog that strikes finished work off the list, and only now and then.
    if threads.iter().all(ThreadSnapshot::is_stopped) {
        groups.iter_mut().for_each(|group| group.pending = None);
    }
    (threads, groups)
}

/// Running totals of what is done for a rank outside its threads.
struct Load {
    children: Time,
    bytes: u64,
}

impl Load {
    fn of(process: &Process, children: &[u32]) -> Self {
        let time = |pid: &u32| Process::open(*pid).ok()?.cpu_time();
        let text = fs::read_to_string(process.path("io")).unwrap_or_default();
        let bytes = text
            .lines()
            .take(2)
            .filter_map(|line| line.split_once(": ")?.1.parse::<u64>().ok())
            .sum();
        Self {
            children: children.iter().filter_map(time).sum(),
            bytes,
        }
    }
}
