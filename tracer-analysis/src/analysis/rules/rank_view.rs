//! What a rule is, and what it is given.

use crate::analysis::breakdown::Breakdown;
use crate::analysis::finding::Finding;
use crate::analysis::ranks::Waiting;
use crate::analysis::statistics::{CountAndTime, scaled, share};
use crate::analysis::summary::{
    CollectiveRecord, RankSummary, SliceTotal, SliceTotals, StepIdleness, Summary,
};
use crate::analysis::typical_steps::typical_indices;
use crate::model::{Name, Rank, Time};

/// The device counts as often idle above this share of a step.
const MAX_NORMAL_IDLE_SHARE: f64 = 0.1;

/// A check of one rank. The caller sets the rank and the share of the finding that it returns.
pub(super) type Rule = fn(&RankView) -> Option<Finding>;

/// One rank, as the rules see it.
pub(super) struct RankView<'a> {
    pub rank: &'a Rank,
    pub summary: &'a Summary,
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

    /// The idle time of the typical step, if the device is often idle.
    pub fn high_idle_time(&self) -> Option<Time> {
        self.step
            .idle
            .filter(|&idle| self.share_of_step(idle) > MAX_NORMAL_IDLE_SHARE)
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
