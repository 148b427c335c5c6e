//! Takes the snapshot of one rank: its threads, its data loader's workers and its process groups.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use tracer_analysis::model::process_group::{self, ProcessGroup};
use tracer_analysis::model::snapshot::{EngineState, RankSnapshot, ThreadActivity, ThreadSnapshot};
use tracer_analysis::model::{Diagnose, Diagnostic, Notice, NoticeKind, Rank, Time};

use super::observer::{ProcessObserver, TrainingThread};
use crate::sources::process_groups::ProcessGroupReader;
use crate::sources::threads::{QUEUE_THREAD, Thread};
use crate::target::{CommandLine, Process};

/// How long a rank is observed for one snapshot.
pub(super) const SNAPSHOT_DURATION: Duration = Duration::from_millis(1100);
/// How often a thread is sampled in that time.
const SAMPLES: u32 = 20;
const GLOO_THREAD: &str = "pt_gloo_runloop";
const MAX_LOADER_WORKERS: usize = 32;
/// A rank's helpers are its child processes and its other Python threads. They count as busy if they use this share of
/// a core, or if the rank reads and writes this many bytes during the snapshot.
const BUSY_CORE_SHARE: f64 = 0.1;
const BUSY_IO_BYTES: u64 = 256 << 10;

/// The snapshot of one rank, and a notice if its Python stacks could not be read.
pub(super) struct ObservedRank {
    pub snapshot: RankSnapshot,
    pub notice: Option<Notice>,
}

/// A worker process of the data loader.
struct LoaderWorker {
    observer: ProcessObserver,
    thread: Thread,
}

/// All threads and process groups of a rank at one moment.
struct ThreadsAndGroups {
    threads: Vec<ThreadSnapshot>,
    groups: Vec<ProcessGroup>,
}

/// Running totals of the work for a rank that the CPU time of its own threads does not show.
struct BackgroundWork {
    children_cpu_time: Time,
    io_bytes: u64,
}

/// A rank or a controller that is to be observed.
#[derive(Clone)]
pub(super) struct Subject {
    pub rank: Rank,
    pub start_time: u64,
    /// The pids of the processes that work for it.
    pub children: Vec<u32>,
}

impl Subject {
    /// Returns `None` if it has exited, even if another process now has its pid.
    pub fn open_process(&self) -> Option<Process> {
        Process::open_again(self.rank.pid, self.start_time)
    }
}

/// Observes a process until `end`.
pub(super) fn observe(subject: &Subject, end: Instant) -> Result<ObservedRank> {
    let children = &subject.children;
    let process = subject.open_process().context("it has exited")?;
    process.memory().diagnose(|| {
        Diagnostic::new("may not look into it").with_advice("In a container, npu-trace needs CAP_SYS_PTRACE.")
    })?;
    let started = Instant::now();
    let work_before = BackgroundWork::read(&process, children);
    let mut observer = ProcessObserver::start(process, subject.rank.role.clone())?;
    if subject.rank.role.is_none() && subject.rank.is_rank_inferred {
        observer.guess_role();
    }
    let TrainingThread {
        thread,
        snapshot: training_before,
    } = observer.training_thread().context("it has exited")?;
    let groups_before = ThreadsAndGroups::read(&mut observer).groups;
    let mut workers = if training_before.is_loading() {
        loader_workers(children)
    } else {
        Vec::new()
    };

    sample_until(end, &mut observer, &thread, &mut workers);

    let mut training = observer.final_snapshot(&thread).context("it has exited")?;
    let ThreadsAndGroups { mut threads, groups } = ThreadsAndGroups::read(&mut observer);
    threads.retain(|other| other.tid != training.tid);

    // A runtime that only waits for its device may keep waking the task queue's thread.
    let has_only_waited = training_before.is_waiting() && training.is_waiting();
    let has_queue_run = observer
        .usage_since_start(|thread| &*thread.name == QUEUE_THREAD)
        .turns
        > 0;
    let mut is_advancing =
        (has_queue_run && !has_only_waited) || process_group::has_advanced(&groups_before, &groups);
    // A loop that looks for work is idle as long as it turns. If it stands still, it is stuck or waits for a rank.
    if training.engine_state == Some(EngineState::Polling)
        && (is_advancing || training.activity == ThreadActivity::Moves)
    {
        training.engine_state = Some(EngineState::Idle);
        is_advancing = false;
    }

    let work = BackgroundWork::read(&observer.process, children).since(&work_before);
    let helper_cpu_time = work.children_cpu_time + cpu_time_in_python(&observer, &threads);
    let helper_core_share = helper_cpu_time as f64 / started.elapsed().as_nanos() as f64;

    let mut rank = with_number_from_groups(subject.rank.clone(), &groups);
    rank.role = observer.role.take();
    if let Some(role) = &mut rank.role {
        // Ray puts the running method into the title.
        role.title = CommandLine::read(rank.pid).title();
    }
    threads.insert(0, training);
    let snapshot = RankSnapshot {
        rank,
        threads,
        workers: workers
            .iter_mut()
            .filter_map(|worker| worker.observer.final_snapshot(&worker.thread))
            .collect(),
        groups,
        is_advancing,
        has_advanced: is_advancing,
        has_busy_helpers: helper_core_share > BUSY_CORE_SHARE || work.io_bytes > BUSY_IO_BYTES,
    };
    let notice = observer.python_error().map(|error| {
        Notice::warning(
            NoticeKind::NoStacks,
            Diagnostic::of(error).prefixed("no Python stacks"),
        )
    });
    Ok(ObservedRank { snapshot, notice })
}

/// Even if little time is left, the samples are spread over half the usual duration.
fn sample_until(end: Instant, observer: &mut ProcessObserver, thread: &Thread, workers: &mut [LoaderWorker]) {
    let duration = end
        .saturating_duration_since(Instant::now())
        .max(SNAPSHOT_DURATION / 2);
    for _ in 0..SAMPLES {
        observer.sample(thread);
        for worker in workers.iter_mut() {
            worker.observer.sample(&worker.thread);
        }
        thread::sleep(duration / SAMPLES);
    }
}

/// The children that are fetching data for the rank, or that are stopped.
fn loader_workers(children: &[u32]) -> Vec<LoaderWorker> {
    let as_worker = |pid: &u32| {
        let mut observer = ProcessObserver::start(Process::open(*pid).ok()?, None).ok()?;
        let TrainingThread { thread, snapshot } = observer.training_thread()?;
        let is_wanted = snapshot.is_in("/utils/data/_utils/fetch.py") || snapshot.is_stopped();
        is_wanted.then_some(LoaderWorker { observer, thread })
    };
    children
        .iter()
        .take(MAX_LOADER_WORKERS)
        .filter_map(as_worker)
        .collect()
}

/// The CPU time since the start of those of the threads that run Python.
fn cpu_time_in_python(observer: &ProcessObserver, snapshots: &[ThreadSnapshot]) -> Time {
    let runs_python = |thread: &Thread| {
        snapshots
            .iter()
            .any(|snapshot| snapshot.tid == thread.tid && !snapshot.python.is_empty())
    };
    observer.usage_since_start(runs_python).running
}

/// Where no variable names the rank, it is the highest that any group gives the process. A rank within a subgroup is
/// never higher than the rank among all processes.
fn with_number_from_groups(mut rank: Rank, groups: &[ProcessGroup]) -> Rank {
    if rank.is_rank_inferred
        && let Some(highest) = groups.iter().filter_map(|group| group.rank).max()
    {
        rank.rank = highest;
    }
    rank
}

impl ThreadsAndGroups {
    fn read(observer: &mut ProcessObserver) -> Self {
        let mut threads = Vec::new();
        let mut group_stacks = Vec::new();
        for thread in Thread::all(&observer.process) {
            let (snapshot, stack) = observer.snapshot_with_stack(&thread);
            if may_serve_a_group(&snapshot) {
                group_stacks.push(stack);
            }
            threads.push(snapshot);
        }
        let mut groups = ProcessGroupReader::of(&observer.process, observer.maps()).read(group_stacks.iter());
        // Finished work is taken off a group's list by a watchdog thread, and only from time to time. So in a stopped
        // process the list is out of date.
        if threads.iter().all(ThreadSnapshot::is_stopped) {
            for group in &mut groups {
                group.pending = None;
            }
        }
        // Gloo's two threads can finish out of order, and then leave the older number as the last that has finished.
        if is_gloo_at_rest(&threads) {
            let gloo_groups = groups.iter_mut().filter(|group| group.backend == "gloo");
            for pending in gloo_groups.filter_map(|group| group.pending.as_mut()) {
                pending.clear();
            }
        }
        Self { threads, groups }
    }
}

/// Whether all threads that run Gloo's collectives wait for one.
fn is_gloo_at_rest(threads: &[ThreadSnapshot]) -> bool {
    let waits_for_collective = |thread: &ThreadSnapshot| {
        let innermost = thread
            .native
            .iter()
            .find(|frame| frame.file.starts_with("libtorch_"));
        thread.blocked.is_some() && innermost.is_some_and(|frame| frame.function.ends_with("Gloo::runLoop"))
    };
    let mut runners = threads
        .iter()
        .filter(|thread| &*thread.name == GLOO_THREAD)
        .peekable();
    runners.peek().is_some() && runners.all(waits_for_collective)
}

/// The test is by library, because some releases have no symbol for the function that a group's thread runs.
fn may_serve_a_group(thread: &ThreadSnapshot) -> bool {
    thread.python.is_empty()
        && thread
            .native
            .iter()
            .any(|frame| frame.file.starts_with("libtorch_"))
}

impl BackgroundWork {
    fn read(process: &Process, children: &[u32]) -> Self {
        let cpu_time = |pid: &u32| Process::open(*pid).ok()?.cpu_time();
        let io = fs::read_to_string(process.path("io")).unwrap_or_default();
        // The first two lines are `rchar` and `wchar`.
        let byte_counts = io.lines().take(2).filter_map(|line| {
            let (_, count) = line.split_once(": ")?;
            count.parse::<u64>().ok()
        });
        Self {
            children_cpu_time: children.iter().filter_map(cpu_time).sum(),
            io_bytes: byte_counts.sum(),
        }
    }

    fn since(&self, earlier: &Self) -> Self {
        Self {
            children_cpu_time: self.children_cpu_time - earlier.children_cpu_time,
            io_bytes: self.io_bytes.saturating_sub(earlier.io_bytes),
        }
    }
}
