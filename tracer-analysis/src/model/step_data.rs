//! One step of one rank.

use std::cmp::Reverse;

use super::name::Name;
use super::slice::Slice;
use super::time::Time;

/// One step of one rank, with all the work that it launched. In a capture without steps, it is a span of time.
///
/// `start` and `end` are on the host. The work on the device may end long after `end`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepData {
    /// The step's number, or `None` for a span of time that is not a step.
    pub step: Option<u64>,
    /// When the step began.
    pub start: Time,
    /// When the step ended.
    pub end: Time,
    /// Recording began after this step did, or ended before it did.
    pub partial: bool,
    /// An imported capture did not have the step's times on the host, so `start` and `end` are those of its work.
    pub is_inferred: bool,
    /// How complete the device's data is. It is `None` unless the device was recorded during the whole step.
    pub device: Option<DeviceCoverage>,
    /// The slices of all tracks.
    pub slices: Vec<Slice>,
    /// The values of all counters. The values of one counter are adjacent, and in order of time.
    pub counter_values: Vec<CounterValue>,
}

/// What is known about the device's data in one step, apart from the slices.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceCoverage {
    /// The number of launches whose kernel or collective never came, and of records that were dropped.
    pub missing: u64,
    /// When the device finished the work of earlier steps.
    pub busy_until: Option<Time>,
}

/// One value of a counter. It holds from its time until the counter's next value.
#[derive(Clone, Debug, PartialEq)]
pub struct CounterValue {
    /// The counter's name, which includes its unit.
    pub counter: Name,
    /// When the value began to hold.
    pub time: Time,
    /// The value.
    pub value: f64,
}

impl StepData {
    /// The step's number, if it was recorded from its start to its end.
    pub fn whole_step(&self) -> Option<u64> {
        self.step.filter(|_| !self.partial)
    }

    /// When the device finished the work of earlier steps, or `Time::MIN` if that is not known.
    pub(crate) fn earlier_work_end(&self) -> Time {
        self.device
            .and_then(|device| device.busy_until)
            .unwrap_or(Time::MIN)
    }

    /// Removes the slices that are not kept, and the arrows that come from them.
    pub fn retain(&mut self, is_kept: impl Fn(&Slice) -> bool) {
        let mut new_indices = Vec::with_capacity(self.slices.len());
        let mut kept_count = 0;
        for slice in &self.slices {
            if is_kept(slice) {
                new_indices.push(Some(kept_count));
                kept_count += 1;
            } else {
                new_indices.push(None);
            }
        }
        self.slices.retain(is_kept);
        for slice in &mut self.slices {
            slice.cause = slice.cause.and_then(|cause| new_indices[cause as usize]);
            slice.inferred.link &= slice.cause.is_some();
        }
    }

    /// Adds `offset` to every time, to move the step to another clock.
    pub fn shift(&mut self, offset: Time) {
        let shift = |time: &mut Time| *time = time.saturating_add(offset).max(0);
        shift(&mut self.start);
        shift(&mut self.end);
        if let Some(busy_until) = self.device.as_mut().and_then(|device| device.busy_until.as_mut()) {
            shift(busy_until);
        }
        for slice in &mut self.slices {
            shift(&mut slice.start);
            shift(&mut slice.end);
        }
        for value in &mut self.counter_values {
            shift(&mut value.time);
        }
    }

    /// The same step with its slices in an order that depends only on their content, so that steps can be compared.
    pub fn normalized(mut self) -> Self {
        let content = |slice: &Slice| {
            let Slice {
                category,
                name,
                track,
                start,
                end,
                inferred,
                args,
                cause: _,
            } = slice.clone();
            (start, Reverse(end), track, category, name, inferred, args)
        };
        let mut order: Vec<usize> = (0..self.slices.len()).collect();
        order.sort_by_cached_key(|&index| content(&self.slices[index]));
        let mut new_index = vec![0; order.len()];
        for (new, &old) in order.iter().enumerate() {
            new_index[old] = new as u32;
        }
        let moved = |slice: &Slice| Slice {
            cause: slice.cause.map(|old| new_index[old as usize]),
            ..slice.clone()
        };
        self.slices = order.iter().map(|&old| moved(&self.slices[old])).collect();
        self
    }
}
