//! Measures which processes run on the core for which a launching thread waits. Without such a wait, it reads nothing.

use foldhash::HashMap;
use tracer_analysis::model::{MILLISECOND, Name, Time, counter};

use super::task_search::{Task, TaskSearch, process_stat};

/// The threads' waits are compared over this time, because the scheduler adds to them only when a thread gets its core.
const WINDOW: Time = 60 * MILLISECOND;
/// A thread is short of a core if it waits for this share of a window. A report names a wait of 5% of the capture.
const MIN_WAIT_SHARE: f64 = 0.04;
/// The search goes on for this long after the last wait, because a thread may want its core in only a part of a step.
const PATIENCE: Time = 500 * MILLISECOND;
/// A thread is no longer watched if it has not run on the core for this long.
const MAX_ABSENCE: Time = 1000 * MILLISECOND;
const MAX_WATCHED: usize = 32;
/// A process becomes a counter once it has run on the core for this long. Many, such as the kernel's, hardly run.
const MIN_TOTAL: Time = 5 * MILLISECOND;
/// Each process is a counter in the trace.
const MAX_PROCESSES: usize = 64;

/// How long one launching thread has waited for a core since it started.
#[derive(Clone, Copy)]
pub struct QueuedTime {
    pub tid: u32,
    pub total: Time,
}

/// The competitors of one rank's launching threads.
#[derive(Default)]
pub struct Competitors {
    window_start: Time,
    queued_at_window_start: Vec<QueuedTime>,
    waiter: Option<Waiter>,
    search: TaskSearch,
    watched: HashMap<Task, Watched>,
    /// The processes that have run on the core, by pid.
    processes: HashMap<u32, Competitor>,
}

/// The launching thread that waited most in the last window in which any was short of a core.
#[derive(Clone, Copy)]
struct Waiter {
    tid: u32,
    waited_at: Time,
}

/// A thread that was found on the core.
struct Watched {
    running_time: Time,
    on_core_at: Time,
}

struct Competitor {
    counter: Name,
    /// How long its threads have run on the core.
    total: Time,
    /// The last time at which one of its threads was watched.
    watched_at: Time,
}

impl Competitors {
    /// Returns the counter's name and the total time on the core for each process that is being watched.
    pub fn read(
        &mut self,
        pid: u32,
        queued: &[QueuedTime],
        now: Time,
    ) -> impl Iterator<Item = (&Name, Time)> {
        self.find_waiter(queued, now);
        let waiter = self.waiter.filter(|waiter| now - waiter.waited_at <= PATIENCE);
        match waiter {
            Some(Waiter { tid, .. }) => self.watch_core_of(Task { pid, tid }, now),
            None => self.watched.clear(),
        }
        self.processes
            .retain(|_, process| process.total >= MIN_TOTAL || process.watched_at == now);
        // A last reading with no growth brings a counter back to 0.
        self.processes
            .values()
            .filter(move |process| process.total >= MIN_TOTAL && now - process.watched_at <= PATIENCE)
            .map(|process| (&process.counter, process.total))
    }

    fn find_waiter(&mut self, queued: &[QueuedTime], now: Time) {
        let window = now - self.window_start;
        if window < WINDOW {
            return;
        }
        let wait_of = |thread: &QueuedTime| {
            let before = self
                .queued_at_window_start
                .iter()
                .find(|before| before.tid == thread.tid)?;
            Some((thread.total - before.total, thread.tid))
        };
        if let Some((wait, tid)) = queued.iter().filter_map(wait_of).max()
            && wait as f64 >= MIN_WAIT_SHARE * window as f64
        {
            self.waiter = Some(Waiter { tid, waited_at: now });
        }
        self.window_start = now;
        self.queued_at_window_start = queued.to_vec();
    }

    fn watch_core_of(&mut self, waiter: Task, now: Time) {
        let Some(core) = waiter.stat().and_then(|stat| stat.processor) else {
            return;
        };
        self.watched.retain(|&task, watched| {
            let (Some(running_time), Some(process)) =
                (task.running_time(), self.processes.get_mut(&task.pid))
            else {
                return false;
            };
            let ran_for = running_time - std::mem::replace(&mut watched.running_time, running_time);
            if ran_for > 0 && task != waiter && task.stat().is_some_and(|stat| stat.processor == Some(core)) {
                process.total += ran_for;
                watched.on_core_at = now;
            }
            process.watched_at = now;
            now - watched.on_core_at <= MAX_ABSENCE
        });
        for task in self.search.advance(core, now) {
            if task != waiter && self.watched.len() < MAX_WATCHED && !self.watched.contains_key(&task) {
                self.watch(task, waiter.pid, now);
            }
        }
    }

    fn watch(&mut self, task: Task, rank_pid: u32, now: Time) -> Option<()> {
        let running_time = task.running_time()?;
        if !self.processes.contains_key(&task.pid) && self.processes.len() < MAX_PROCESSES {
            let competitor = Competitor {
                counter: format!(
                    "{}{} {}",
                    counter::COMPETITOR,
                    task.pid,
                    describe(task.pid, rank_pid)?
                )
                .into(),
                total: 0,
                watched_at: now,
            };
            self.processes.insert(task.pid, competitor);
        }
        self.processes.get_mut(&task.pid)?.watched_at = now;
        let watched = Watched {
            running_time,
            on_core_at: now,
        };
        self.watched.insert(task, watched);
        Some(())
    }
}

/// The name of a process, and how it is related to the rank.
fn describe(pid: u32, rank_pid: u32) -> Option<String> {
    if pid == rank_pid {
        return Some("other threads of the rank".into());
    }
    if pid == std::process::id() {
        return Some(counter::OWN_PROCESS.into());
    }
    let process = process_stat(pid)?;
    let rank = process_stat(rank_pid)?;
    let name = &process.comm;
    Some(if process.ppid == rank.pid {
        format!("the rank's child {name}")
    } else if process.ppid == rank.ppid && process.comm == rank.comm {
        format!("the rank's sibling {name}")
    } else {
        name.clone()
    })
}
