//! Searches `/proc` for the threads that run on one core, a few files at a time.
//!
//! A host may have tens of thousands of threads, nearly all asleep. So the search reads each process first, and lists
//! the threads only of those that have run.

use std::fs;

use foldhash::HashMap;
use procfs::FromRead;
use procfs::process::Stat;
use tracer_analysis::model::{MILLISECOND, Time};

/// One call reads at most this many `stat` files, which takes a millisecond or two.
const MAX_READS: usize = 128;
/// The rest after the first pass through all processes. Each later rest is twice as long, up to the maximum.
const FIRST_REST: Time = 100 * MILLISECOND;
const MAX_REST: Time = 3200 * MILLISECOND;

/// One thread of any process on the host.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
}

/// A search that continues from call to call.
#[derive(Default)]
pub struct TaskSearch {
    /// The processes that this pass has not read yet.
    processes: Vec<u32>,
    /// The processes whose threads this pass has not listed yet.
    threaded: Vec<u32>,
    /// The threads that this pass has listed, and not read yet.
    threads: Vec<Task>,
    /// The CPU time in ticks of what this pass has read. A whole process has the thread id 0.
    ticks: HashMap<Task, u64>,
    earlier_ticks: HashMap<Task, u64>,
    rest: Time,
    next_pass_at: Time,
}

impl Task {
    /// `None` once the thread has ended.
    pub fn stat(self) -> Option<Stat> {
        Stat::from_file(format!("/proc/{}/task/{}/stat", self.pid, self.tid)).ok()
    }

    /// How long the thread has run.
    pub fn running_time(self) -> Option<Time> {
        let text = fs::read_to_string(format!("/proc/{}/task/{}/schedstat", self.pid, self.tid)).ok()?;
        text.split(' ').next()?.parse().ok()
    }
}

/// The `stat` of a whole process, or `None` once it has ended.
pub fn process_stat(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

impl TaskSearch {
    /// Goes on with the search. Returns the threads that it found running on `core`, or to have run there lately.
    pub fn advance(&mut self, core: i32, now: Time) -> Vec<Task> {
        if self.is_between_passes() {
            if now < self.next_pass_at {
                return Vec::new();
            }
            self.earlier_ticks = std::mem::take(&mut self.ticks);
            self.processes = numbered_entries("/proc");
            self.rest = (2 * self.rest).clamp(FIRST_REST, MAX_REST);
        }
        let mut found = Vec::new();
        for _ in 0..MAX_READS {
            if let Some(pid) = self.processes.pop() {
                found.extend(self.read_process(pid, core));
            } else if let Some(task) = self.threads.pop() {
                found.extend(self.read_thread(task, core));
            } else if let Some(pid) = self.threaded.pop() {
                let tids = numbered_entries(&format!("/proc/{pid}/task"));
                self.threads = tids.into_iter().map(|tid| Task { pid, tid }).collect();
            }
        }
        self.next_pass_at = now + self.rest;
        found
    }

    fn is_between_passes(&self) -> bool {
        self.processes.is_empty() && self.threaded.is_empty() && self.threads.is_empty()
    }

    /// Returns the process's main thread if that is on the core, and queues its other threads.
    fn read_process(&mut self, pid: u32, core: i32) -> Option<Task> {
        let stat = process_stat(pid)?;
        let has_run = self.has_run(Task { pid, tid: 0 }, &stat);
        // For a process whose main thread sleeps, only the next pass can tell whether other threads run.
        if stat.num_threads > 1 && has_run {
            self.threaded.push(pid);
        }
        let is_main_busy = stat.state == 'R' || (stat.num_threads == 1 && has_run);
        (is_main_busy && stat.processor == Some(core)).then_some(Task { pid, tid: pid })
    }

    fn read_thread(&mut self, task: Task, core: i32) -> Option<Task> {
        let stat = task.stat()?;
        (self.has_run(task, &stat) && stat.processor == Some(core)).then_some(task)
    }

    /// Whether a task runs, or has run since the last pass.
    fn has_run(&mut self, task: Task, stat: &Stat) -> bool {
        let ticks = stat.utime.saturating_add(stat.stime);
        self.ticks.insert(task, ticks);
        stat.state == 'R'
            || self
                .earlier_ticks
                .get(&task)
                .is_some_and(|&earlier| ticks > earlier)
    }
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}
