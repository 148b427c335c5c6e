//! When the task queue had run all that it held at each step's end.
//!
//! It has once it runs a task that was enqueued later, or once the step's thread waits for the device.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use tracer_analysis::model::Time;

use super::steps::Boundary;

/// Optimizers that never end a step cannot make the list grow beyond this.
const CAPACITY: usize = 1 << 14;

#[derive(Default)]
pub struct Passes {
    /// In order of time.
    ends: VecDeque<End>,
    /// Stands for the operators that have been enqueued since the step began to close.
    closing: u64,
}

struct End {
    boundary: Boundary,
    closing: u64,
    pass: Option<Pass>,
}

/// How the queue was seen to have passed an end.
#[derive(Clone, Copy)]
pub struct Pass {
    pub at: Time,
    /// When it began the last task that was seen before that.
    pub since: Time,
    /// How many operators it ran between the two unseen, that were enqueued before the end, and after it.
    pub unseen_before: usize,
    pub unseen_after: usize,
}

impl Passes {
    pub fn watch(&mut self, boundary: Boundary) {
        if self.ends.len() == CAPACITY {
            self.ends.pop_front();
        }
        self.ends.push_back(End {
            boundary,
            closing: std::mem::take(&mut self.closing),
            pass: None,
        });
    }

    /// A backward pass has begun, or a range that may end the step.
    pub fn begin_closing(&mut self) {
        self.closing = 0;
    }

    pub fn operator_enqueued(&mut self, name: &str) {
        self.closing = FixedState::default().hash_one((self.closing, name));
    }

    /// At `now`, all that was enqueued before `enqueued` had been run.
    /// `unseen` gives the times at which the operators were enqueued that it has run unseen `since`.
    pub fn reached(&mut self, enqueued: Time, now: Time, since: Time, unseen: impl Fn() -> Vec<Time>) {
        self.mark(now, since, unseen, |end| end.time < enqueued);
    }

    pub fn drained(&mut self, tid: u32, now: Time, since: Time, unseen: impl Fn() -> Vec<Time>) {
        self.mark(now, since, unseen, |end| end.tid == tid && end.time < now);
    }

    /// The queue keeps order, so with one end it has passed all before it.
    fn mark(
        &mut self,
        at: Time,
        since: Time,
        unseen: impl Fn() -> Vec<Time>,
        is_passed: impl Fn(&Boundary) -> bool,
    ) {
        let waiting = self.ends.iter_mut().rev().take_while(|end| end.pass.is_none());
        let mut times = None;
        for end in waiting.skip_while(|end| !is_passed(&end.boundary)) {
            let times = times.get_or_insert_with(&unseen);
            let unseen_before = times.partition_point(|time| *time < end.boundary.time);
            end.pass = Some(Pass {
                at,
                since,
                unseen_before,
                unseen_after: times.len() - unseen_before,
            });
        }
    }

    fn get(&self, end: Time) -> Option<&End> {
        self.ends
            .get(self.ends.partition_point(|known| known.boundary.time < end))
    }

    pub fn pass(&self, end: Time) -> Option<Pass> {
        self.get(end)?.pass
    }

    pub fn passed_at(&self, end: Time) -> Option<Time> {
        self.pass(end).map(|pass| pass.at)
    }

    /// It is the same for steps that closed with the same operators.
    pub fn closing(&self, end: Time) -> Option<u64> {
        self.get(end).map(|end| end.closing)
    }

    /// The next end, even if it lies beyond the window.
    pub fn end_after(&self, end: Time) -> Option<Time> {
        let next = self.ends.partition_point(|known| known.boundary.time <= end);
        self.ends.get(next).map(|next| next.boundary.time)
    }

    pub fn forget_before(&mut self, time: Time) {
        while self.ends.pop_front_if(|end| end.boundary.time < time).is_some() {}
    }
}
