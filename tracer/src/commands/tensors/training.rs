//! The metrics of each whole step, such as its loss, combined from those of the ranks.

use std::collections::BTreeMap;

use tracer_analysis::model::metrics::TensorRow;

use super::rows::decode_double;
use crate::sources::bridge::StepTable;

const LOSS: &str = "loss";
const GRADIENT_NORM: &str = "gradient_norm";
const LEARNING_RATE: &str = "learning_rate";
const LOSS_SCALE: &str = "loss_scale";
/// A rank's share of the square of the whole gradient's norm.
const GRADIENT_SQUARES: &str = "gradient_squares";

/// The metrics that the user sees, in the order of their columns.
pub const METRIC_NAMES: [&str; 4] = [LOSS, GRADIENT_NORM, LEARNING_RATE, LOSS_SCALE];

/// The metrics of every sampled step.
#[derive(Default)]
pub struct TrainingMetrics {
    pub steps: BTreeMap<u64, StepMetrics>,
}

/// The metrics of one step, from the ranks that have reported it so far.
#[derive(Default)]
pub struct StepMetrics {
    loss: SumOverRanks,
    gradient_squares: SumOverRanks,
    world_size: u32,
    /// The norm that the job computed, for clipping.
    job_gradient_norm: Option<f64>,
    learning_rate: Option<f64>,
    loss_scale: Option<f64>,
    /// The optimizer did not update the weights.
    pub is_skipped: bool,
}

#[derive(Default)]
struct SumOverRanks {
    sum: f64,
    ranks: u32,
}

impl TrainingMetrics {
    /// Adds what one rank reported for a step. Returns that rank's own metrics as rows.
    pub fn add(&mut self, step: u64, world_size: u32, table: &StepTable) -> Vec<TensorRow> {
        let metric = |name: &str| decode_double(table.metrics.get(name)?.as_bytes());

        let combined = self.steps.entry(step).or_default();
        combined.loss.add(metric(LOSS));
        combined.gradient_squares.add(metric(GRADIENT_SQUARES));
        combined.job_gradient_norm = combined.job_gradient_norm.or(metric(GRADIENT_NORM));
        combined.learning_rate = combined.learning_rate.or(metric(LEARNING_RATE));
        combined.loss_scale = combined.loss_scale.or(metric(LOSS_SCALE));
        combined.world_size = world_size;
        combined.is_skipped |= table.is_skipped;

        METRIC_NAMES
            .into_iter()
            .filter_map(|name| Some(TensorRow::of_metric(name, metric(name)?)))
            .collect()
    }

    pub fn skipped_steps(&self) -> impl Iterator<Item = u64> {
        self.steps
            .iter()
            .filter_map(|(step, metrics)| metrics.is_skipped.then_some(*step))
    }
}

impl StepMetrics {
    /// The values in the order of [`METRIC_NAMES`].
    pub fn values(&self) -> [Option<f64>; 4] {
        let mean_loss = (self.loss.ranks > 0).then(|| self.loss.sum / f64::from(self.loss.ranks));
        // We can compute the norm ourselves only from the shares of all ranks.
        let has_all_shares = self.gradient_squares.ranks == self.world_size;
        let own_norm = has_all_shares.then(|| self.gradient_squares.sum.sqrt());
        let gradient_norm = own_norm.or(self.job_gradient_norm);
        [mean_loss, gradient_norm, self.learning_rate, self.loss_scale]
    }
}

impl SumOverRanks {
    fn add(&mut self, value: Option<f64>) {
        if let Some(value) = value {
            self.sum += value;
            self.ranks += 1;
        }
    }
}
