//! Matches what the framework puts in its task queue with what its queue thread runs.
//!
//! The queue keeps order, so a task is the oldest waiting entry of its name. Tasks queued before we came can
//! take the entries of later ones, but that mends itself whenever the queue runs empty. The match is certain
//! from the first synchronisation on, and is marked as inferred until then.

use std::collections::VecDeque;

use tracer_analysis::model::{Arg, Name, Time};

use super::passes::Passes;

/// torch_npu's queue holds 4,096 tasks, so anything further back was never going to be seen again.
const CAPACITY: usize = 2 * 4096;

#[derive(Clone, Debug)]
pub struct Enqueued {
    pub time: Time,
    pub tid: u32,
    /// `None` stands for any collective.
    pub name: Option<Name>,
    /// The serial number of the call that enqueued it.
    pub call: u64,
    pub args: Vec<Arg>,
}

#[derive(Default)]
pub struct TaskQueue {
    waiting: VecDeque<Enqueued>,
    consumer: Option<u32>,
    /// With a queue per stream, one thread's task says nothing of the entries before it.
    has_several_consumers: bool,
    is_certain: bool,
    /// When it began the last task that was seen.
    last_taken_at: Time,
    has_seen_operator: bool,
    newest_taken: Time,
    /// When the task before that one was enqueued. It has run to its end.
    newest_finished: Time,
    /// When the queue last ran a task that was not seen going in, before the match was certain.
    last_stranger: Time,
    pub longest_delay: Time,
    pub passes: Passes,
}

pub fn is_collective(name: &str) -> bool {
    name.get(..4)
        .is_some_and(|prefix| prefix.eq_ignore_ascii_case("hccl"))
}

impl Enqueued {
    fn operator(&self) -> Option<&str> {
        self.name.as_deref().filter(|name| !is_collective(name))
    }
}

/// When the operators among them were enqueued.
fn operator_times<'a>(entries: impl Iterator<Item = &'a Enqueued>) -> Vec<Time> {
    entries
        .filter(|it| it.operator().is_some())
        .map(|it| it.time)
        .collect()
}

impl TaskQueue {
    pub fn push(&mut self, entry: Enqueued) {
        if self.waiting.len() == CAPACITY {
            self.waiting.pop_front();
        }
        if let Some(operator) = entry.operator() {
            self.has_seen_operator = true;
            self.passes.operator_enqueued(operator);
        }
        self.waiting.push_back(entry);
    }

    /// The entry of the task that `tid` now runs, and whether the match is certain.
    /// A task with no name is the oldest aclnn operator: the others, such as Triton's, are run where no probe sees them.
    pub fn take(&mut self, tid: u32, name: Option<&str>, now: Time) -> Option<(Enqueued, bool)> {
        let position = self.waiting.iter().position(|entry| match (&entry.name, name) {
            // The two sides spell collectives in different case.
            (Some(queued), Some(name)) => queued.eq_ignore_ascii_case(name),
            (None, Some(name)) => is_collective(name),
            (Some(queued), None) => queued.starts_with("aclnn"),
            (None, None) => false,
        });
        let Some(position) = position else {
            if !self.is_certain && self.consumer.is_none_or(|consumer| consumer == tid) {
                self.last_stranger = now;
            }
            return None;
        };
        let entry = self.waiting.remove(position)?;
        self.has_several_consumers |= self.consumer.replace(tid).is_some_and(|previous| previous != tid);
        let skipped = if self.has_several_consumers { 0 } else { position };
        if !self.has_several_consumers || entry.tid == tid {
            let unseen = || operator_times(self.waiting.range(..skipped));
            self.passes.reached(entry.time, now, self.last_taken_at, unseen);
        }
        self.waiting.drain(..skipped);
        self.last_taken_at = now;
        self.longest_delay = self.longest_delay.max(now - entry.time);
        self.newest_finished = self.newest_taken;
        self.newest_taken = self.newest_taken.max(entry.time);
        let is_certain = name.is_some() && (self.is_certain || entry.tid == tid);
        Some((entry, is_certain))
    }

    /// A thread has begun to wait for the device, so whatever it enqueued has been run.
    pub fn drained(&mut self, tid: u32, now: Time) {
        self.passes.drained(tid, now, self.last_taken_at, || {
            operator_times(self.waiting.iter())
        });
        self.waiting.retain(|entry| entry.tid != tid);
        self.is_certain |= self.waiting.is_empty();
    }

    /// The one thread that runs the operators that are seen to be enqueued.
    pub fn consumer(&self) -> Option<u32> {
        self.consumer
            .filter(|_| self.has_seen_operator && !self.has_several_consumers)
    }

    pub fn forget_operators(&mut self) {
        self.waiting
            .retain(|entry| entry.name.as_deref().is_none_or(is_collective));
    }

    pub fn events_were_lost(&mut self) {
        self.waiting.clear();
        self.is_certain = false;
    }

    /// Whether a task enqueued after `time` has been seen from end to end, and so every one before it.
    pub fn has_finished_one_after(&self, time: Time) -> bool {
        self.newest_finished > time
    }

    /// Whether every task since `time` has been matched with its own entry, as far as can be told.
    pub fn has_been_in_step_since(&self, time: Time) -> bool {
        self.last_stranger <= time
    }

    /// Whether everything enqueued before `time` has been run.
    pub fn has_passed(&self, time: Time) -> bool {
        self.newest_taken >= time || self.waiting.front().is_none_or(|entry| entry.time >= time)
    }
}
