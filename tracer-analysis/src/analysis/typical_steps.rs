//! Separates a rank's typical steps from its outliers. Each function returns indices into the given steps, in order.

use super::breakdown::Breakdown;
use super::statistics::lower_median;
use crate::model::{MILLISECOND, Time};

/// An outlier takes more than this many times as long as the median step.
const OUTLIER_FACTOR: Time = 2;
/// An outlier also takes more than this much longer than the median step.
const MIN_OUTLIER_EXCESS: Time = 50 * MILLISECOND;
/// With fewer steps, none is an outlier.
const MIN_STEPS_TO_COMPARE: usize = 3;

/// The whole steps that are far slower than the rest, although they neither evaluate nor save.
pub(super) fn outlier_indices(steps: &[Breakdown]) -> Vec<usize> {
    let mut indices = indices_where(steps, is_ordinary);
    if indices.len() < MIN_STEPS_TO_COMPARE {
        return Vec::new();
    }
    let usual = lower_median(indices.iter().map(|&index| steps[index].duration)).unwrap_or(0);
    let limit = usual
        .saturating_mul(OUTLIER_FACTOR)
        .max(usual.saturating_add(MIN_OUTLIER_EXCESS));
    indices.retain(|&index| steps[index].duration > limit);
    indices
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

fn is_ordinary(step: &Breakdown) -> bool {
    step.whole_step().is_some() && !step.phases.evaluates_or_saves()
}

fn indices_where(steps: &[Breakdown], is_wanted: fn(&Breakdown) -> bool) -> Vec<usize> {
    (0..steps.len())
        .filter(|&index| is_wanted(&steps[index]))
        .collect()
}
