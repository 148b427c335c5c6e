//! Matches what the framework puts in its task queue with what its queue thread runs.
//!
//! The queue keeps order, so a running task is the oldest waiting entry of its name. A task that was enqueued
//! before the attach can take the entry of a later one, but the error disappears whenever the queue runs
//! empty. So the match is certain from the first synchronisation on, and is marked as inferred until then.

use std::collections::VecDeque;

use tracer_analysis::model::{Arg, Name, Time};

use super::queue_progress::QueueProgress;

/// torch_npu's queue holds 4,096 tasks, so an entry further back will never be matched.
const MAX_WAITING: usize = 2 * 4096;

/// A task that was seen to go into the queue.
#[derive(Clone, Debug)]
pub struct QueuedTask {
    pub time: Time,
    pub tid: u32,
    /// `None` stands for any collective.
    pub name: Option<Name>,
    /// The serial number of the call that enqueued it.
    pub enqueue_serial: u64,
    pub args: Vec<Arg>,
}

/// The entry that a running task was matched with.
pub struct MatchedTask {
    pub task: QueuedTask,
    pub is_certain: bool,
}

/// Our copy of the framework's task queue, built from what the probes see go in and come out.
#[derive(Clone, Default)]
pub struct TaskQueue {
    waiting: VecDeque<QueuedTask>,
    /// The thread that ran the last task.
    consumer: Option<u32>,
    /// With a queue for each stream, one thread's task says nothing about the entries before it.
    has_several_consumers: bool,
    /// The queue has been seen empty, so matches are certain.
    is_certain: bool,
    has_seen_operator: bool,
    /// When the last matched task began to run.
    last_started_at: Time,
    /// When the newest task that has begun was enqueued.
    newest_started: Time,
    /// When the task before that one was enqueued. That task has run to its end.
    newest_finished: Time,
    /// When the queue last ran a task that was not seen going in, before matches were certain.
    last_unmatched_at: Time,
    /// The longest that a task has waited.
    pub max_delay: Time,
    pub progress: QueueProgress,
}

/// Whether a task or a call of this name is a collective.
pub fn is_collective(name: &str) -> bool {
    name.get(..4)
        .is_some_and(|prefix| prefix.eq_ignore_ascii_case("hccl"))
}

impl QueuedTask {
    /// Its name, unless it is a collective.
    fn operator(&self) -> Option<&str> {
        self.name.as_deref().filter(|name| !is_collective(name))
    }

    /// Whether a running task of this name may be this one.
    fn matches(&self, running: Option<&str>) -> bool {
        match (&self.name, running) {
            // The two sides spell collectives in different case.
            (Some(queued), Some(running)) => queued.eq_ignore_ascii_case(running),
            (None, Some(running)) => is_collective(running),
            // A task with no name is an aclnn operator. The others, such as Triton's, run where no probe sees
            // them.
            (Some(queued), None) => queued.starts_with("aclnn"),
            (None, None) => false,
        }
    }
}

/// When the operators among `tasks` were enqueued.
fn operator_times<'a>(tasks: impl Iterator<Item = &'a QueuedTask>) -> Vec<Time> {
    tasks
        .filter(|task| task.operator().is_some())
        .map(|task| task.time)
        .collect()
}

impl TaskQueue {
    pub fn push(&mut self, task: QueuedTask) {
        if self.waiting.len() == MAX_WAITING {
            self.waiting.pop_front();
        }
        if let Some(operator) = task.operator() {
            self.has_seen_operator = true;
            self.progress.on_operator_enqueued(operator);
        }
        self.waiting.push_back(task);
    }

    /// Removes the entry of the task that the thread `tid` now runs, and the older entries, which have run
    /// unseen.
    pub fn take(&mut self, tid: u32, name: Option<&str>, now: Time) -> Option<MatchedTask> {
        let Some(index) = self.waiting.iter().position(|task| task.matches(name)) else {
            if !self.is_certain && self.consumer.is_none_or(|consumer| consumer == tid) {
                self.last_unmatched_at = now;
            }
            return None;
        };
        let task = self.waiting.remove(index)?;
        self.has_several_consumers |= self.consumer.is_some_and(|previous| previous != tid);
        self.consumer = Some(tid);

        let unseen_count = if self.has_several_consumers { 0 } else { index };
        if !self.has_several_consumers || task.tid == tid {
            let unseen = || operator_times(self.waiting.range(..unseen_count));
            self.progress
                .on_task_started(task.time, now, self.last_started_at, unseen);
        }
        self.waiting.drain(..unseen_count);

        self.last_started_at = now;
        self.max_delay = self.max_delay.max(now - task.time);
        self.newest_finished = self.newest_started;
        self.newest_started = self.newest_started.max(task.time);
        let is_certain = name.is_some() && (self.is_certain || task.tid == tid);
        Some(MatchedTask { task, is_certain })
    }

    /// A thread has begun to wait for the device, so whatever it enqueued has been run.
    pub fn on_drained(&mut self, tid: u32, now: Time) {
        let unseen = || operator_times(self.waiting.iter());
        self.progress.on_drained(tid, now, self.last_started_at, unseen);
        self.waiting.retain(|task| task.tid != tid);
        self.is_certain |= self.waiting.is_empty();
    }

    /// The thread that runs the operators, if they are seen to be enqueued and only one thread runs them.
    pub fn sole_consumer(&self) -> Option<u32> {
        self.consumer
            .filter(|_| self.has_seen_operator && !self.has_several_consumers)
    }

    /// Keeps only the collectives, for when operators are no longer probed.
    pub fn forget_operators(&mut self) {
        self.waiting.retain(|task| task.operator().is_none());
    }

    /// Starts again with no entries, for when tasks may have left the queue unseen.
    pub fn reset(&mut self) {
        self.waiting.clear();
        self.is_certain = false;
    }

    /// Whether a task that was enqueued after `time` has run to its end, and so has every task before it.
    pub fn has_finished_task_after(&self, time: Time) -> bool {
        self.newest_finished > time
    }

    /// Whether every task since `time` has been matched with its own entry, as far as we can know.
    pub fn has_matched_all_since(&self, time: Time) -> bool {
        self.last_unmatched_at <= time
    }

    /// Whether everything that was enqueued before `time` has been run.
    pub fn has_passed(&self, time: Time) -> bool {
        self.newest_started >= time || self.waiting.front().is_none_or(|task| task.time >= time)
    }
}
