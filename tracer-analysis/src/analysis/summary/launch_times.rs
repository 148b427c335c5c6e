//! Finds how long the host needs to launch each kernel, without the time in which it waits for the device.
//!
//! A host runs ahead while its device waits for other ranks. So the device's idle time shows only a part of the host's
//! work, and the rest would show as soon as the device waited less.

use crate::analysis::statistics::{lower_quartile, median};
use crate::model::{Category, Slice, StepData, Time};

/// The host's pace is known if this many of a step's launches cannot have waited for the device.
const MIN_SAMPLES: usize = 8;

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
    /// The part after the device had finished all earlier work. The host cannot have waited for it then.
    after_work: Time,
    /// The rest.
    during_work: Time,
    /// Some work ended in it, which the host may have waited for: in a synchronisation, or because its queue was full.
    has_work_end: bool,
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

        let mut kernels = Vec::new();
        let mut host_work: Time = 0;
        for (slice, interval) in work.iter().zip(&intervals) {
            let may_wait = interval.has_work_end && interval.during_work > usual_limit;
            let during_work = if may_wait {
                usual_limit
            } else {
                interval.during_work
            };
            host_work = host_work
                .saturating_add(during_work)
                .saturating_add(interval.after_work);
            if slice.category == Category::Kernel {
                kernels.push(LaunchTime {
                    work: std::mem::take(&mut host_work),
                    follows_wait: may_wait && interval.after_work > 0,
                });
            }
        }
        Self {
            kernels,
            pace: median(samples.iter().copied()).unwrap_or(0),
        }
    }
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
    for slice in work {
        let launch = slice.cause.map_or(previous_launch, |cause| {
            step.slices[cause as usize].end.min(slice.start)
        });
        let launch = launch.max(previous_launch);
        // The ends of earlier steps' work are not known, apart from the last.
        let mut has_work_end = previous_launch < step.earlier_work_end();
        while let Some(end) = ends.next_if(|&end| end <= launch) {
            has_work_end |= end > previous_launch;
        }
        let work_end = busy_until.clamp(previous_launch, launch);
        intervals.push(Interval {
            after_work: launch.saturating_sub(work_end),
            during_work: work_end.saturating_sub(previous_launch),
            has_work_end,
        });
        previous_launch = launch;
        busy_until = busy_until.max(slice.end);
    }
    intervals
}
