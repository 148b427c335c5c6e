//! Finds how long the host needs to launch each kernel, without the time in which it waits for the device.
//!
//! A host runs ahead while its device waits for other ranks. So the device's idle time shows only a part of the host's
//! work, and the rest would show as soon as the device waited less.

use crate::analysis::host_activity::is_synchronisation;
use crate::analysis::statistics::{lower_quartile, median};
use crate::model::{Category, Slice, Span, Spans, StepData, Time};

/// The host's pace is known if this many of a step's launches cannot have waited for the device.
const MIN_SAMPLES: usize = 8;
/// With fewer launches than this still to run, a stream's queue is assumed to have room.
const MIN_FULL_QUEUE: usize = 256;

/// The launches of one step.
#[derive(Default)]
pub(super) struct LaunchTimes {
    /// One entry for each kernel, or none if the capture has no launches.
    pub kernels: Vec<LaunchTime>,
    /// The median time between two launches, or 0 if that is not known.
    pub pace: Time,
}

/// What the host did for one kernel.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::analysis) struct LaunchTime {
    /// At least this much work of the host lies between the launch of the kernel before and this kernel's.
    pub work: Time,
    /// The host first waited until the device had finished.
    pub follows_wait: bool,
}

/// The time between two launches.
struct Interval {
    span: Span,
    /// The part after the device had finished all earlier work. The host cannot have waited for it then.
    after_work: Time,
    /// The rest.
    during_work: Time,
    /// Some work ended in it, which the host may have waited for: in a synchronisation, or because its queue was full.
    has_work_end: bool,
    /// The host may have waited for room in a queue. It can do that in calls that no capture has, such as an event's.
    may_have_full_queue: bool,
}

impl Interval {
    /// How long the host may have waited for the device. Up to `usual_limit`, it is taken to have worked.
    fn waiting(&self, usual_limit: Time, long_calls: Option<&Spans>) -> Time {
        if !self.has_work_end || self.during_work <= usual_limit {
            return 0;
        }
        let excess = self.during_work - usual_limit;
        match long_calls {
            Some(calls) if !self.may_have_full_queue => excess.min(calls.length_within(self.span)),
            _ => excess,
        }
    }
}

impl LaunchTimes {
    /// `work` is the step's kernels and collectives, in order of start.
    pub fn of(step: &StepData, work: &[&Slice]) -> Self {
        if work.iter().all(|slice| slice.cause.is_none()) {
            return Self::default();
        }
        let intervals = intervals(step, work);
        let samples: Vec<Time> = intervals
            .array_windows()
            .filter(|[before, own]| !own.has_work_end || (before.after_work > 0 && own.after_work > 0))
            .map(|[_, own]| own.after_work.saturating_add(own.during_work))
            .filter(|&length| length > 0)
            .collect();
        let samples = if samples.len() < MIN_SAMPLES {
            &[]
        } else {
            &samples[..]
        };
        let upper_quartile = -lower_quartile(samples.iter().map(|length| -length)).unwrap_or(0);
        let usual_limit = upper_quartile.saturating_add(upper_quartile / 10);
        let long_calls = long_calls(step, usual_limit);

        let mut kernels = Vec::new();
        let mut host_work: Time = 0;
        for (slice, interval) in work.iter().zip(&intervals) {
            let waiting = interval.waiting(usual_limit, long_calls.as_ref());
            host_work = host_work
                .saturating_add(interval.during_work - waiting)
                .saturating_add(interval.after_work);
            if slice.category == Category::Kernel {
                kernels.push(LaunchTime {
                    work: std::mem::take(&mut host_work),
                    follows_wait: waiting > 0 && interval.after_work > 0,
                });
            }
        }
        Self {
            kernels,
            pace: median(samples.iter().copied()).unwrap_or(0),
        }
    }
}

/// When the host was in a call into the runtime that is longer than `limit`. Only there can it wait for the device.
///
/// A step with no synchronisation gives `None`, because its capture may not record such calls.
fn long_calls(step: &StepData, limit: Time) -> Option<Spans> {
    let calls = step.slices.iter().filter(|slice| slice.category == Category::Api);
    let long = calls.clone().filter(|call| call.duration() > limit);
    (calls.clone().any(is_synchronisation)).then(|| long.map(|call| (call.start, call.end)).collect())
}

/// For each piece of work, the time since the launch before its own. It is empty if its launch is not known.
fn intervals(step: &StepData, work: &[&Slice]) -> Vec<Interval> {
    let mut ends: Vec<Time> = work.iter().map(|slice| slice.end).collect();
    ends.push(step.earlier_work_end());
    ends.sort();
    let mut ends = ends.into_iter().peekable();
    let mut previous_launch = step.start;
    let mut busy_until = step.earlier_work_end();
    let mut intervals = Vec::with_capacity(work.len());
    for (index, slice) in work.iter().enumerate() {
        let launch = slice.cause.map_or(previous_launch, |cause| {
            step.slices[cause as usize].end.min(slice.start)
        });
        let launch = launch.max(previous_launch);
        // The ends of earlier steps' work are not known, apart from the last.
        let has_earlier_work = previous_launch < step.earlier_work_end();
        let still_to_run = ends.len().saturating_sub(work.len() - index);
        let mut has_work_end = has_earlier_work;
        while let Some(end) = ends.next_if(|&end| end <= launch) {
            has_work_end |= end > previous_launch;
        }
        let work_end = busy_until.clamp(previous_launch, launch);
        intervals.push(Interval {
            span: (previous_launch, launch),
            after_work: launch.saturating_sub(work_end),
            during_work: work_end.saturating_sub(previous_launch),
            has_work_end,
            may_have_full_queue: has_earlier_work || still_to_run >= MIN_FULL_QUEUE,
        });
        previous_launch = launch;
        busy_until = busy_until.max(slice.end);
    }
    intervals
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Track;

    const BURSTS: Time = 10;
    const BURST_LENGTH: Time = 20;
    const BURST_INTERVAL: Time = 1000;

    /// The host launches in short bursts, and its device is busy throughout. `calls` are its other calls.
    fn host_work(calls: &[(&str, Span)]) -> Time {
        let slice =
            |category, name: &str, (start, end)| Slice::new(category, name.into(), Track::Health, start, end);
        let mut step = StepData::default();
        for index in 0..BURSTS * BURST_LENGTH {
            let launch = index / BURST_LENGTH * BURST_INTERVAL + index % BURST_LENGTH;
            let mut kernel = slice(Category::Kernel, "Add", (100 + 60 * index, 160 + 60 * index));
            kernel.cause = Some(step.slices.len() as u32);
            step.slices
                .extend([slice(Category::Api, "LaunchKernel", (launch, launch + 1)), kernel]);
        }
        step.slices
            .extend(calls.iter().map(|(name, span)| slice(Category::Api, name, *span)));
        let work: Vec<&Slice> = step.slices.iter().filter(|slice| slice.cause.is_some()).collect();
        LaunchTimes::of(&step, &work)
            .kernels
            .iter()
            .map(|launch| launch.work)
            .sum()
    }

    #[test]
    fn the_time_between_bursts_is_work_unless_the_host_is_in_a_call() {
        let at_the_end = ("aclrtSynchronizeStream", (9100, 12_100));
        let until_last_launch = (BURSTS - 1) * BURST_INTERVAL + BURST_LENGTH;

        assert_eq!(host_work(&[at_the_end]), until_last_launch);
        assert_eq!(
            host_work(&[("aclrtMemcpy", (2100, 2900)), at_the_end]),
            until_last_launch - 800
        );
    }

    #[test]
    fn without_synchronisations_in_the_capture_that_time_may_be_a_wait() {
        assert_eq!(host_work(&[]), BURSTS * BURST_LENGTH);
    }
}
