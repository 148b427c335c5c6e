//! Decides from the values that a job has printed whether its training diverges. docs/diagnose.md has the rules.

use crate::model::loss::{LossQuantity, LossSeries, LossState, LossTrouble, LossValue};

/// Where the lines of ranks are mixed, so many of the last [`RECENT_VALUES`] must not be finite.
const MIN_RECENT_BAD_VALUES: usize = 3;
const RECENT_VALUES: usize = 24;
/// With loss scaling, the gradients overflow now and then, and for many steps at the start.
const MIN_BAD_NORMS: usize = 4;
const MIN_BAD_NORMS_AT_START: usize = 40;

/// A spike has lasted for this many values.
const SPIKE_VALUES: usize = 3;
/// It is compared with the best run of [`USUAL_VALUES`] among this many values before it.
const COMPARED_VALUES: usize = 200;
const USUAL_VALUES: usize = 20;
const MIN_SPIKE_FACTOR: f64 = 1.5;
/// A loss near zero doubles by chance.
const MIN_SPIKE_RISE: f64 = 0.5;
/// A spike is above the usual values by this many times their spread.
const MIN_SPIKE_SPREADS: f64 = 3.0;

impl LossState {
    /// Judges one series.
    pub fn of(series: LossSeries) -> Self {
        let values = &series.values;
        let trouble = match series.quantity {
            LossQuantity::Loss => not_finite(values).or_else(|| spike(values)),
            LossQuantity::PolicyLoss => not_finite(values),
            LossQuantity::GradientNorm => endless_overflow(values),
        };
        Self {
            last_step: values.last().and_then(|last| last.step),
            trouble,
            file: series.file,
            rank: series.rank,
            quantity: series.quantity,
        }
    }
}

/// The ranks whose loss went wrong in a step in which that of another rank did not.
pub(super) fn first_ranks(states: &[LossState], quantity: LossQuantity) -> Vec<u32> {
    let ranked = || {
        states
            .iter()
            .filter(|state| state.quantity == quantity && state.rank.is_some())
    };
    let first_step_of = |state: &LossState| state.trouble?.first_step;
    let has_unknown_start = |state: &LossState| state.trouble.is_some() && first_step_of(state).is_none();
    let Some(first_step) = ranked().filter_map(first_step_of).min() else {
        return Vec::new();
    };
    let was_good_then = |state: &LossState| match first_step_of(state) {
        Some(own) => own > first_step,
        None => state.last_step >= Some(first_step),
    };
    if ranked().any(has_unknown_start) || !ranked().any(was_good_then) {
        return Vec::new();
    }
    let first = ranked().filter(|state| first_step_of(state) == Some(first_step));
    let mut ranks: Vec<u32> = first.filter_map(|state| state.rank).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

fn is_bad(value: &&LossValue) -> bool {
    !value.value.is_finite()
}

/// The trouble of a series whose values are not finite from this position on.
fn not_finite_from(values: &[LossValue], position: usize) -> LossTrouble {
    let before = values[..position].last();
    LossTrouble {
        first_step: before.and(values[position].step),
        before: before
            .map(|before| before.value)
            .filter(|value| value.is_finite()),
        spike: None,
    }
}

fn not_finite(values: &[LossValue]) -> Option<LossTrouble> {
    let in_a_row = values.iter().rev().take_while(is_bad).count();
    let start = values.len() - in_a_row;
    // A batch with no label gives NaN in a healthy job. Such a job has recovered from that before.
    let is_first_ever = in_a_row == 1 && start > 0 && !values[..start].iter().any(|value| is_bad(&value));
    if in_a_row > 1 || is_first_ever {
        return Some(not_finite_from(values, start));
    }
    let recent = || values.iter().rev().take(RECENT_VALUES);
    let goes_on = recent()
        .take(RECENT_VALUES / MIN_RECENT_BAD_VALUES)
        .any(|value| is_bad(&value));
    let first_bad = values.iter().position(|value| is_bad(&value))?;
    let bad_count = values.iter().filter(is_bad).count();
    let has_stayed_bad = bad_count * RECENT_VALUES >= (values.len() - first_bad) * MIN_RECENT_BAD_VALUES;
    (goes_on && has_stayed_bad && recent().filter(is_bad).count() >= MIN_RECENT_BAD_VALUES)
        .then(|| not_finite_from(values, first_bad))
}

/// Hugging Face's Trainer prints a loss of NaN as 0, so only the norm shows it.
fn endless_overflow(values: &[LossValue]) -> Option<LossTrouble> {
    let in_a_row = values.iter().rev().take_while(is_bad).count();
    let start = values.len() - in_a_row;
    let needed = if start == 0 {
        MIN_BAD_NORMS_AT_START
    } else {
        MIN_BAD_NORMS
    };
    (in_a_row >= needed).then(|| not_finite_from(values, start))
}

fn spike(values: &[LossValue]) -> Option<LossTrouble> {
    let finite: Vec<&LossValue> = values.iter().filter(|value| !is_bad(value)).collect();
    let finite = &finite[finite.len().saturating_sub(COMPARED_VALUES + SPIKE_VALUES)..];
    let (earlier, newest) = finite.split_last_chunk::<SPIKE_VALUES>()?;
    let runs = earlier.windows(USUAL_VALUES).map(|run| {
        let mut sorted: Vec<f64> = run.iter().map(|value| value.value).collect();
        sorted.sort_by(f64::total_cmp);
        sorted
    });
    let best = runs.min_by(|one, other| one[USUAL_VALUES / 2].total_cmp(&other[USUAL_VALUES / 2]))?;
    let usual = best[USUAL_VALUES / 2];
    // The lowest and the highest value may be outliers, or the start of the spike.
    let spread = best[USUAL_VALUES - 3] - best[2];
    let rise = (usual * (MIN_SPIKE_FACTOR - 1.0))
        .max(MIN_SPIKE_RISE)
        .max(MIN_SPIKE_SPREADS * spread);
    let is_high = |value: &&&LossValue| value.value > usual + rise;
    let in_a_row = finite.iter().rev().take_while(is_high).count();
    (usual > 0.0 && in_a_row >= SPIKE_VALUES).then(|| LossTrouble {
        first_step: finite[finite.len() - in_a_row].step,
        before: Some(usual),
        spike: Some(newest[SPIKE_VALUES - 1].value),
    })
}
