//! Records when the task queue *passed* each step's end: when it had run all that it held at that end.
//!
//! The queue has passed an end once it runs a task that was enqueued later, or once the step's thread waits
//! for the device. If neither is seen, the end has no passage, and `readiness` falls back on a time-out.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::mem;

use foldhash::fast::FixedState;
use tracer_analysis::model::Time;

use super::step_finder::StepEnd;

/// Optimizers that never end a step cannot make the list grow beyond this.
const MAX_WATCHED_ENDS: usize = 1 << 14;

/// The ends of steps that are not yet sealed, each with when the task queue passed it.
#[derive(Clone, Default)]
pub struct QueueProgress {
    /// In order of time.
    ends: VecDeque<WatchedEnd>,
    /// A hash of the operators that have been enqueued since the current step began to close.
    closing_hash: u64,
}

#[derive(Clone)]
struct WatchedEnd {
    end: StepEnd,
    closing_hash: u64,
    passage: Option<QueuePassage>,
}

/// How the task queue was seen to pass a step's end.
///
/// It passed at some time between `since` and `at`. In between, it may have run operators that no probe sees
/// run.
#[derive(Clone, Copy)]
pub struct QueuePassage {
    /// When the queue was seen to be past the end.
    pub at: Time,
    /// When the queue began the last task that was seen before that.
    pub since: Time,
    /// How many of the unseen operators were enqueued before the end.
    pub unseen_before: usize,
    /// How many were enqueued after it.
    pub unseen_after: usize,
}

impl QueueProgress {
    /// Starts to wait for the queue to pass a possible end of a step.
    pub fn watch(&mut self, end: StepEnd) {
        if self.ends.len() == MAX_WATCHED_ENDS {
            self.ends.pop_front();
        }
        self.ends.push_back(WatchedEnd {
            end,
            closing_hash: mem::take(&mut self.closing_hash),
            passage: None,
        });
    }

    /// A backward pass has begun, or a range that may end the step.
    pub fn begin_closing(&mut self) {
        self.closing_hash = 0;
    }

    pub fn on_operator_enqueued(&mut self, name: &str) {
        self.closing_hash = FixedState::default().hash_one((self.closing_hash, name));
    }

    /// At `now`, the queue began a task that was enqueued at `enqueued`, so it has run all earlier ones.
    ///
    /// `unseen` gives the enqueue times of the operators that the queue has run unseen after `since`.
    pub fn on_task_started(
        &mut self,
        enqueued: Time,
        now: Time,
        since: Time,
        unseen: impl Fn() -> Vec<Time>,
    ) {
        self.record_passage(now, since, unseen, |end| end.time < enqueued);
    }

    /// At `now`, a thread began to wait for the device. The other arguments are those of
    /// [`Self::on_task_started`].
    pub fn on_drained(&mut self, tid: u32, now: Time, since: Time, unseen: impl Fn() -> Vec<Time>) {
        self.record_passage(now, since, unseen, |end| end.tid == tid && end.time < now);
    }

    /// The queue keeps order, so when it has passed one end, it has passed all earlier ones.
    fn record_passage(
        &mut self,
        at: Time,
        since: Time,
        unseen: impl Fn() -> Vec<Time>,
        is_passed: impl Fn(&StepEnd) -> bool,
    ) {
        let newest_first = self.ends.iter_mut().rev();
        let waiting = newest_first.take_while(|watched| watched.passage.is_none());
        // This runs for every task, and nearly always no end is passed. So the times are collected only when
        // needed.
        let mut unseen_times = None;
        for watched in waiting.skip_while(|watched| !is_passed(&watched.end)) {
            let unseen_times = unseen_times.get_or_insert_with(&unseen);
            let unseen_before = unseen_times.partition_point(|time| *time < watched.end.time);
            watched.passage = Some(QueuePassage {
                at,
                since,
                unseen_before,
                unseen_after: unseen_times.len() - unseen_before,
            });
        }
    }

    fn first_from(&self, time: Time) -> Option<&WatchedEnd> {
        let index = self.ends.partition_point(|watched| watched.end.time < time);
        self.ends.get(index)
    }

    pub fn passage(&self, end: Time) -> Option<QueuePassage> {
        self.first_from(end)?.passage
    }

    /// A hash that is equal for steps that closed with the same operators.
    pub fn closing_hash(&self, end: Time) -> Option<u64> {
        self.first_from(end).map(|watched| watched.closing_hash)
    }

    /// The next end, even if it lies beyond the window.
    pub fn end_after(&self, end: Time) -> Option<Time> {
        let next = self.ends.partition_point(|watched| watched.end.time <= end);
        self.ends.get(next).map(|watched| watched.end.time)
    }

    pub fn forget_before(&mut self, time: Time) {
        while self
            .ends
            .pop_front_if(|watched| watched.end.time < time)
            .is_some()
        {}
    }
}
