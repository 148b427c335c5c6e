//! The statistics of a tensor.

use serde::{Deserialize, Serialize};

use crate::model::name::Name;

/// One tensor's statistics in one step.
#[derive(Clone, Debug, Default)]
pub struct TensorRow {
    /// What the tensor is, by msprobe's name for it, such as `grad_unreduced`.
    pub kind: Name,
    /// The index of the tensor's model among the models of the rank.
    pub stage: u32,
    /// The tensor's name.
    pub name: Name,
    /// The micro-batch, if the row is for only one.
    pub micro_step: Option<u32>,
    /// The tensor's size along each axis.
    pub shape: Vec<u64>,
    /// The type of its elements.
    pub data_type: Name,
    /// The names of the statistics.
    pub columns: Vec<Name>,
    /// The values of the statistics, in the order of `columns`.
    pub values: Vec<f64>,
}

/// The two names of a layer in a pipeline.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LayerName {
    /// The index of the layer's model among the rank's models.
    pub virtual_stage: u32,
    /// Its name in its stage, which numbers its layers from 0.
    pub in_stage: Name,
    /// Its name in the whole model.
    pub in_model: Name,
}

impl TensorRow {
    /// The kind of the rows that hold the metrics of a whole step, such as its loss.
    pub const TRAINING_KIND: &str = "training";

    /// The row of one such metric.
    pub fn of_metric(name: &str, value: f64) -> Self {
        Self {
            kind: Self::TRAINING_KIND.into(),
            name: name.into(),
            columns: vec!["value".into()],
            values: vec![value],
            ..Self::default()
        }
    }
}
