//! What a rule is, and what it is given.

use crate::analysis::breakdown::Breakdown;
use crate::analysis::finding::Finding;
use crate::analysis::ranks::Waiting;
use crate::analysis::statistics::{CountAndTime, scaled, share};
use crate::analysis::summary::{
    CollectiveRecord, RankSummary, SliceTotal, SliceTotals, StepIdleness, Summary,
};
use crate::analysis::typical_steps::{MAX_NORMAL_IDLE_SHARE, typical_indices};
use crate::analysis::workload::Workload;
use crate::model::{Name, Rank, Time};

/// A capture with fewer than two steps shows what recurs only if it has this many kernels and collectives.
const MIN_WORK_IN_ONE_STEP: u64 = 20;
/// Idle time that recurs must also be this share of a capture whose time is nearly all start-up and exit.
const MIN_IDLE_SHARE_OF_WHOLE: f64 = 0.01;

/// A check of one rank. The caller sets the rank and the share of the finding that it returns.
pub(super) type Rule = fn(&RankView) -> Option<Finding>;

/// One rank, as the rules see it.
pub(super) struct RankView<'a> {
    pub rank: &'a Rank,
    pub summary: &'a Summary,
    pub workload: Workload,
    /// The typical step: the mean without outliers, evaluation and checkpoints.
    pub step: Breakdown,
    /// The idle time of each step that counts as typical.
    pub idleness: Vec<&'a StepIdleness>,
    pub waiting: &'a Waiting,
    /// The rank's kept collectives.
    pub collectives: Vec<CollectiveView<'a>>,
    /// The factor that turns a total over the whole capture into a value for one step.
    pub per_step_factor: f64,
}

/// One collective of a rank.
#[derive(Clone, Copy)]
pub(super) struct CollectiveView<'a> {
    pub record: &'a CollectiveRecord,
    /// The least time that any member spent in it.
    pub shortest: Time,
}

/// Why a device is often idle.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IdleReason {
    LateLaunches,
    WaitsOnDevice,
    /// The capture lacks the launches.
    Unknown,
}

/// The count and the time of some slices in one step.
pub(super) struct StepTotal<'a> {
    pub count: u64,
    pub time: Time,
    /// The name with the most time.
    pub costliest: &'a Name,
}

impl<'a> RankView<'a> {
    /// Returns `None` for a rank that has no data.
    pub fn new(
        captured: &'a RankSummary,
        waiting: &'a Waiting,
        collectives: Vec<CollectiveView<'a>>,
    ) -> Option<Self> {
        let RankSummary { rank, summary } = captured;
        let indices = typical_indices(&summary.steps).into_iter();
        Some(Self {
            rank,
            summary,
            workload: Workload::of(captured),
            step: summary.typical()?,
            idleness: indices.map(|index| &summary.idleness.by_step[index]).collect(),
            waiting,
            collectives,
            per_step_factor: summary.per_step_factor(),
        })
    }

    /// Scales a time over the whole capture to one step.
    pub fn time_per_step(&self, total: Time) -> Time {
        scaled(total, self.per_step_factor)
    }

    /// Scales a count over the whole capture to one step.
    pub fn count_per_step(&self, count: u64) -> u64 {
        (count as f64 * self.per_step_factor).round() as u64
    }

    /// A time as a share of the typical step.
    pub fn share_of_step(&self, time: Time) -> f64 {
        share(time, self.step.period())
    }

    /// The mean of a value over the typical steps, or its total if the capture has no whole steps.
    pub fn typical_value(&self, value_of: impl Fn(&StepIdleness) -> i64) -> f64 {
        let step_count = if self.summary.has_whole_steps() {
            self.idleness.len()
        } else {
            1
        };
        let total: f64 = self.idleness.iter().map(|step| value_of(step) as f64).sum();
        total / step_count as f64
    }

    /// Whether the capture has enough steps, or else enough work, to show what recurs.
    pub fn shows_pattern(&self) -> bool {
        let summary = self.summary;
        summary.whole_steps().nth(1).is_some()
            || summary.kernels + summary.collectives >= MIN_WORK_IN_ONE_STEP
    }

    /// The idle time of the typical step, without the time that does not recur and without compilation.
    pub fn recurring_idle_time(&self) -> Option<Time> {
        let other = self.typical_value(|step| step.one_off + step.compiling) as Time;
        self.shows_pattern().then_some((self.step.idle? - other).max(0))
    }

    /// The length of the typical step, without the time that does not recur.
    pub fn recurring_time(&self) -> Time {
        self.step.period() - self.typical_value(|step| step.one_off + step.one_off_copying) as Time
    }

    /// The recurring idle time of the typical step, if the device is often idle.
    pub fn high_idle_time(&self) -> Option<Time> {
        self.recurring_idle_time().filter(|&idle| {
            share(idle, self.recurring_time()) > MAX_NORMAL_IDLE_SHARE
                && self.share_of_step(idle) > MIN_IDLE_SHARE_OF_WHOLE
        })
    }

    /// Whether the device is often idle, and why. The reason is that of most of the idle time whose reason is known.
    pub fn idle_reason(&self) -> Option<IdleReason> {
        let idle = self.high_idle_time()? as f64;
        let late = self.typical_value(|step| step.launches.late);
        let in_time = self.typical_value(|step| step.launches.in_time);
        Some(if late + in_time < idle / 2.0 {
            IdleReason::Unknown
        } else if late < in_time {
            IdleReason::WaitsOnDevice
        } else {
            IdleReason::LateLaunches
        })
    }

    /// The sum of the wanted totals, scaled to one step. It is `None` if none is wanted.
    pub fn total_per_step<'t>(
        &self,
        totals: &'t SliceTotals,
        is_wanted: impl Fn(&Name, &SliceTotal) -> bool,
    ) -> Option<StepTotal<'t>> {
        let wanted: Vec<_> = totals
            .iter()
            .filter(|(name, total)| is_wanted(name, total))
            .collect();
        let &(costliest, _) = wanted.iter().max_by_key(|(name, total)| (total.time, *name))?;
        let sum: CountAndTime = wanted.iter().map(|(_, total)| total.count_and_time()).sum();
        Some(StepTotal {
            count: self.count_per_step(sum.count),
            time: self.time_per_step(sum.time),
            costliest,
        })
    }
}
