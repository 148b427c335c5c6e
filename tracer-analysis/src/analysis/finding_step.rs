//! Chooses the step in which a finding is seen best, so that it can be drawn there.

use std::collections::BTreeSet;

use super::finding::{Cause, Finding, FindingKind};
use super::host_activity::HostActivity;
use super::report::Report;
use super::summary::{EngineStep, RankSummary, Summary};
use super::typical_steps::{outlier_indices, typical_indices};
use crate::model::serving::BatchKind;
use crate::model::{Span, Time};

impl Report {
    /// The index of the step of one rank that shows a finding best. It is `None` if the rank has no such step.
    ///
    /// A finding about single steps is in one of those. Any other is in the step in which its symptom is strongest, or
    /// else in the median step.
    pub(crate) fn step_showing(
        &self,
        finding: &Finding,
        summaries: &[RankSummary],
        rank_index: usize,
    ) -> Option<usize> {
        let summary = &summaries[rank_index].summary;
        let steps = &summary.steps;
        let all = || 0..steps.len();
        let idleness = |index: usize| &summary.idleness.by_step[index];
        let idle_in = |activity| strongest(all(), |index| Some(idleness(index).activity(activity).idle));
        let typical_with_most =
            |time_of: &dyn Fn(usize) -> Option<Time>| strongest(typical_indices(steps), time_of);
        let most_communication = || typical_with_most(&|index| steps[index].communication);

        let with_symptom = match finding.kind {
            FindingKind::SkippedSteps => return all().find(|&index| steps[index].skipped),
            FindingKind::Evaluation => return strongest(all(), |index| steps[index].phases.evaluation),
            FindingKind::Checkpoint => return strongest(all(), |index| steps[index].phases.checkpoint),
            FindingKind::StartUp => {
                let first_slow = outlier_indices(steps).first().copied();
                first_slow.or_else(|| strongest(all(), |index| Some(idleness(index).one_off)))
            }
            FindingKind::SlowStep => strongest(outlier_indices(steps), |index| Some(steps[index].duration))
                .or_else(|| longest_engine_step(summary, |step| step.batch.kind == BatchKind::Decode)),
            FindingKind::GraphFallback => longest_engine_step(summary, |step| {
                step.batch.kind == BatchKind::Decode && step.replays_graph == Some(false)
            }),
            FindingKind::PrefillInterference => {
                longest_engine_step(summary, |step| step.batch.kind == BatchKind::Mixed)
            }
            FindingKind::SlowRank if finding.cause == Some(Cause::Link) => most_communication(),
            FindingKind::SlowRank | FindingKind::MovingStraggler => strongest(all(), |index| {
                self.lateness[rank_index].get(&steps[index].step).copied()
            }),
            FindingKind::SlowCollective | FindingKind::SlowLink | FindingKind::Retransmission => {
                most_communication()
            }
            FindingKind::DeviceWaits | FindingKind::DeviceIdle | FindingKind::HostBound => {
                typical_with_most(&|index| steps[index].idle)
            }
            FindingKind::DataLoading => idle_in(HostActivity::DataLoading),
            FindingKind::GarbageCollection => idle_in(HostActivity::GarbageCollection),
            FindingKind::Compilation => idle_in(HostActivity::Compilation),
            FindingKind::AllocationChurn => idle_in(HostActivity::Allocation),
            FindingKind::HostPause => strongest(all(), |index| Some(idleness(index).pauses.time)),
            _ => None,
        };
        with_symptom.or_else(|| median_step(summary))
    }
}

impl Summary {
    /// The time from a step's start on the host to its end, or to the end of its work on the device if that is later.
    pub(crate) fn span_of_step(&self, index: usize) -> Option<Span> {
        let times = self.timeline.steps.get(index)?;
        Some((times.start - times.host_lead, times.end))
    }
}

/// The first of these steps with the highest value, if that is above 0.
fn strongest(
    indices: impl IntoIterator<Item = usize, IntoIter: DoubleEndedIterator>,
    value_of: impl Fn(usize) -> Option<Time>,
) -> Option<usize> {
    let backwards = indices.into_iter().rev();
    backwards
        .filter(|&index| value_of(index) > Some(0))
        .max_by_key(|&index| value_of(index))
}

fn longest_engine_step(summary: &Summary, is_wanted: fn(&EngineStep) -> bool) -> Option<usize> {
    let wanted = summary.engine.steps.iter().filter(|step| is_wanted(step));
    let numbers: BTreeSet<u64> = wanted.map(|step| step.number).collect();
    strongest(0..summary.steps.len(), |index| {
        let step = &summary.steps[index];
        numbers.contains(&step.step?).then(|| step.period())
    })
}

fn median_step(summary: &Summary) -> Option<usize> {
    let mut indices = typical_indices(&summary.steps);
    indices.sort_by_key(|&index| summary.steps[index].period());
    indices.get(indices.len().saturating_sub(1) / 2).copied()
}
