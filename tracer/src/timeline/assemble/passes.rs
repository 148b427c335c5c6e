//! When the task queue had run all that it held at each step's end.
//!
//! It has once it runs a task that was enqueued later, or once the step's thread waits for the device.

use std::collections::VecDeque;

use super::steps::Boundary;
use crate::timeline::Time;

/// Optimizers that never end a step cannot make the list grow beyond this.
const CAPACITY: usize = 1 << 14;

/// Each end in order of time, and when the queue was seen to have passed it.
#[derive(Default)]
pub struct Passes(VecDeque<(Boundary, Option<Time>)>);

impl Passes {
    pub fn watch(&mut self, end: Boundary) {
        if self.0.len() == CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back((end, None));
    }

    /// At `now`, all that was enqueued before `enqueued` had been run.
    pub fn reached(&mut self, enqueued: Time, now: Time) {
        self.mark(now, |end| end.time < enqueued);
    }

    pub fn drained(&mut self, tid: u32, now: Time) {
        self.mark(now, |end| end.tid == tid && end.time < now);
    }

    /// The queue keeps order, so with one end it has passed all before it.
    fn mark(&mut self, now: Time, is_passed: impl Fn(&Boundary) -> bool) {
        let waiting = self.0.iter_mut().rev().take_while(|(_, passed_at)| passed_at.is_none());
        waiting.skip_while(|(end, _)| !is_passed(end)).for_each(|(_, passed_at)| *passed_at = Some(now));
    }

    pub fn passed_at(&self, end: Time) -> Option<Time> {
        self.0.get(self.0.partition_point(|(known, _)| known.time < end))?.1
    }

    /// The next end, even if it lies beyond the window.
    pub fn end_after(&self, end: Time) -> Option<Time> {
        self.0.get(self.0.partition_point(|(known, _)| known.time <= end)).map(|(next, _)| next.time)
    }

    pub fn forget_before(&mut self, time: Time) {
        while self.0.pop_front_if(|(end, _)| end.time < time).is_some() {}
    }
}
