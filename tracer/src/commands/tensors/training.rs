//! The figures of each step as a whole, put together from those of the ranks.

use std::collections::BTreeMap;

use tracer_analysis::model::metrics::TensorRow;

use super::rows::double;
use crate::sources::bridge::Sheet;

pub const FIGURES: [&str; 4] = ["loss", "gradient_norm", "learning_rate", "loss_scale"];

#[derive(Default)]
pub struct Training {
    pub steps: BTreeMap<u64, StepFigures>,
}

#[derive(Default)]
pub struct StepFigures {
    /// The sum, and of how many ranks.
    losses: (f64, u32),
    squares: (f64, u32),
    world: u32,
    jobs_norm: Option<f64>,
    learning_rate: Option<f64>,
    loss_scale: Option<f64>,
    pub is_skipped: bool,
}

impl Training {
    /// Returns the rank's own figures as rows.
    pub fn add(&mut self, step: u64, world: u32, sheet: &Sheet) -> Vec<TensorRow> {
        let figure = |name: &str| sheet.figures.get(name).and_then(|it| double(it.as_bytes()));
        let it = self.steps.entry(step).or_default();
        for (total, name) in [(&mut it.losses, "loss"), (&mut it.squares, "gradient_squares")] {
            figure(name)
                .into_iter()
                .for_each(|value| *total = (total.0 + value, total.1 + 1));
        }
        it.jobs_norm = it.jobs_norm.or(figure("gradient_norm"));
        it.learning_rate = it.learning_rate.or(figure("learning_rate"));
        it.loss_scale = it.loss_scale.or(figure("loss_scale"));
        (it.world, it.is_skipped) = (world, it.is_skipped || sheet.is_skipped);
        let row = |name: &str| {
            let (columns, values) = (vec!["value".into()], vec![figure(name)?]);
            Some(TensorRow {
                kind: TensorRow::TRAINING_KIND.into(),
                name: name.into(),
                columns,
                values,
                ..TensorRow::default()
            })
        };
        FIGURES.into_iter().filter_map(row).collect()
    }

    pub fn skipped(&self) -> impl Iterator<Item = u64> {
        self.steps.iter().filter(|it| it.1.is_skipped).map(|it| *it.0)
    }
}

impl StepFigures {
    /// In the order of [`FIGURES`]. Our own norm needs every rank's share.
    pub fn values(&self) -> [Option<f64>; 4] {
        let loss = (self.losses.1 > 0).then(|| self.losses.0 / f64::from(self.losses.1));
        let own_norm = (self.squares.1 == self.world).then(|| self.squares.0.sqrt());
        [
            loss,
            own_norm.or(self.jobs_norm),
            self.learning_rate,
            self.loss_scale,
        ]
    }
}
