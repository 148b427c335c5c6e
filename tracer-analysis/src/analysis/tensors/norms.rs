//! The norms of one kind of tensor, by layer and by step.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::anomaly::split_side;
use super::row_kind;
use crate::model::metrics::TensorRow;

/// Steps share a column until there are no more columns than this.
const MAX_COLUMNS: usize = 160;

/// The largest norm of each layer's tensors on any rank, in each column of steps. NaN is larger than any number.
pub struct NormGrid {
    /// How many steps in a row share a column. It is a power of two.
    pub steps_per_column: u64,
    /// The columns, by their first step. Each has a value for some of the layers, by their index.
    pub columns: BTreeMap<u64, BTreeMap<usize, f64>>,
    layer_indices: IndexMap<String, ()>,
}

impl Default for NormGrid {
    fn default() -> Self {
        Self {
            steps_per_column: 1,
            columns: BTreeMap::new(),
            layer_indices: IndexMap::new(),
        }
    }
}

impl NormGrid {
    pub(super) fn add(&mut self, step: u64, row: &TensorRow, norm: f64) {
        let (layer, _) = self.layer_indices.insert_full(layer_of(row), ());
        self.put(step, layer, norm);
        while self.columns.len() > MAX_COLUMNS {
            self.steps_per_column *= 2;
            for (step, norms) in std::mem::take(&mut self.columns) {
                for (layer, norm) in norms {
                    self.put(step, layer, norm);
                }
            }
        }
    }

    fn put(&mut self, step: u64, layer: usize, norm: f64) {
        let column = self
            .columns
            .entry(step - step % self.steps_per_column)
            .or_default();
        let largest = column.entry(layer).or_insert(norm);
        if norm.is_nan() || norm > *largest {
            *largest = norm;
        }
    }

    /// The layers with their indices, in the model's order. Gradients come in the reverse of that.
    pub fn layers(&self) -> Vec<(usize, &str)> {
        let mut layers: Vec<(usize, &str)> = self
            .layer_indices
            .keys()
            .map(String::as_str)
            .enumerate()
            .collect();
        let number_of = |(_, name): &(usize, &str)| name.rsplit('.').next()?.parse::<u64>().ok();
        let mut numbers = layers.iter().filter_map(number_of);
        if numbers.next() > numbers.next_back() && layers.iter().filter_map(number_of).count() > 1 {
            layers.reverse();
        }
        layers
    }

    /// The median of a layer's finite norms.
    pub fn usual_norm(&self, layer: usize) -> Option<f64> {
        let norms = self
            .columns
            .values()
            .filter_map(|column| column.get(&layer).copied());
        let mut norms: Vec<f64> = norms.filter(|norm| norm.is_finite()).collect();
        norms.sort_by(f64::total_cmp);
        norms.get(norms.len().checked_sub(1)? / 2).copied()
    }
}

/// The name up to its first number, as `layers.7`. A name without a number stands for its module.
fn layer_of(row: &TensorRow) -> String {
    let components: Vec<&str> = row.name.split('.').collect();
    let layer = match components.iter().position(|part| part.parse::<u64>().is_ok()) {
        Some(number) => components[..=number].join("."),
        None if row_kind::is_of_module(&row.kind) => split_side(&row.name).0.into(),
        None => row
            .name
            .rsplit_once('.')
            .map_or(&*row.name, |(module, _)| module)
            .into(),
    };
    match (row.stage, layer.is_empty()) {
        (0, true) => "(model)".into(),
        (0, false) => layer,
        (stage, _) => format!("{stage}:{layer}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_its_one_nan_in_a_bounded_grid() {
        let mut grid = NormGrid::default();
        for step in 0..10_000 {
            for name in [
                "head.weight",
                "layers.1.mlp.weight",
                "layers.0.mlp.weight",
                "layers.0.qkv.bias",
            ] {
                let row = TensorRow {
                    name: name.into(),
                    ..TensorRow::default()
                };
                let is_planted = step == 7_001 && name == "layers.0.mlp.weight";
                grid.add(step, &row, if is_planted { f64::NAN } else { 2.0 });
            }
        }

        assert_eq!(grid.layers(), [(2, "layers.0"), (1, "layers.1"), (0, "head")]);
        assert_eq!((grid.steps_per_column, grid.columns.len()), (64, 157));
        assert!(grid.columns[&6_976][&2].is_nan());
        assert_eq!(grid.usual_norm(2), Some(2.0));
    }
}
