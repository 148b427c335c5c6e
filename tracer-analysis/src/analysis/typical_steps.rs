//! Separates a rank's typical steps from its outliers. Each function returns indices into the given steps, in order.

use super::breakdown::Breakdown;
use super::statistics::{lower_median, saturating_sum, share};
use crate::model::{MILLISECOND, Time};

/// An outlier takes more than this many times as long as the median step.
const OUTLIER_FACTOR: Time = 2;
/// An outlier also takes more than this much longer than the median step.
const MIN_OUTLIER_EXCESS: Time = 50 * MILLISECOND;
/// The device counts as often idle above this share of a step.
pub(super) const MAX_NORMAL_IDLE_SHARE: f64 = 0.1;

/// The whole steps that are far slower than the rest, although they neither evaluate nor save.
pub(super) fn outlier_indices(steps: &[Breakdown]) -> Vec<usize> {
    let indices = indices_where(steps, is_ordinary);
    let usual = lower_median(indices.iter().map(|&index| steps[index].duration)).unwrap_or(0);
    let (mut outliers, others): (Vec<usize>, Vec<usize>) = indices
        .iter()
        .partition(|&&index| is_far_longer(steps[index].duration, usual));
    if let ([slow], [other]) = (&outliers[..], &others[..])
        && !is_delayed(&steps[*slow], &steps[*other])
    {
        return Vec::new();
    }
    outliers.extend(lone_stall(steps, &others));
    outliers.sort_unstable();
    outliers
}

fn is_far_longer(time: Time, usual: Time) -> bool {
    time > usual.saturating_mul(OUTLIER_FACTOR) && time > usual.saturating_add(MIN_OUTLIER_EXCESS)
}

/// Whether the slower of only two steps was delayed. It may instead have more work, or only wait for the other's work.
fn is_delayed(slow: &Breakdown, other: &Breakdown) -> bool {
    let more_computing = slow.computing.unwrap_or(0) - other.computing.unwrap_or(0);
    is_far_longer(slow.period(), other.period()) && more_computing < (slow.period() - other.period()) / 2
}

/// The one step that is longer because its device is idle, if the device would not be often idle without that step.
fn lone_stall(steps: &[Breakdown], indices: &[usize]) -> Option<usize> {
    let idle_of = |&index: &usize| steps[index].idle.unwrap_or(0);
    let period_of = |&index: &usize| steps[index].period();
    let is_often_idle = |indices: &[usize]| {
        let idle = saturating_sum(indices.iter().map(idle_of));
        share(idle, saturating_sum(indices.iter().map(period_of))) > MAX_NORMAL_IDLE_SHARE
    };
    let mut by_idle_time = indices.to_vec();
    by_idle_time.sort_by_key(idle_of);
    let (worst, others) = by_idle_time.split_last()?;
    let next_worst = idle_of(others.last()?);
    let longer_by = period_of(worst) - lower_median(others.iter().map(period_of))?;
    let stands_out =
        idle_of(worst) / OUTLIER_FACTOR > next_worst && longer_by > (idle_of(worst) - next_worst) / 2;
    (stands_out && is_often_idle(indices) && !is_often_idle(others)).then_some(*worst)
}

/// The whole steps that neither evaluate nor save, and are not outliers.
///
/// If there are none, all whole steps count as typical. If there are no whole steps either, everything does.
pub(super) fn typical_indices(steps: &[Breakdown]) -> Vec<usize> {
    let outliers = outlier_indices(steps);
    let mut indices = indices_where(steps, is_ordinary);
    indices.retain(|index| outliers.binary_search(index).is_err());
    if indices.is_empty() {
        indices = indices_where(steps, |step| step.whole_step().is_some());
    }
    if indices.is_empty() {
        indices = (0..steps.len()).collect();
    }
    indices
}

/// Whether the step is whole, and neither evaluates nor saves.
pub(super) fn is_ordinary(step: &Breakdown) -> bool {
    step.whole_step().is_some() && !step.phases.evaluates_or_saves()
}

fn indices_where(steps: &[Breakdown], is_wanted: fn(&Breakdown) -> bool) -> Vec<usize> {
    (0..steps.len())
        .filter(|&index| is_wanted(&steps[index]))
        .collect()
}
