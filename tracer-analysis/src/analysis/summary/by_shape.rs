//! Counts and times by name and by the shapes of the inputs, and how many new shapes each step brings.

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashMap;

use crate::analysis::statistics::CountAndTime;
use crate::model::{Name, Slice, name};

/// A job's shapes may differ in every step. After this many pairs, all new shapes of a name are summed as one.
const MAX_PAIRS: usize = 1 << 14;

/// The totals of the slices that have shapes.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct ShapeTotals {
    /// By name and shapes.
    totals: HashMap<(Name, Name), CountAndTime>,
    /// How many of these pairs each step was the first to have, by the step's index.
    by_step: HashMap<usize, u64>,
}

impl ShapeTotals {
    /// `step_index` is that of the step in the summary.
    pub fn add(&mut self, slice: &Slice, name: &Name, shapes: Option<&Name>, step_index: usize) {
        let Some(shapes) = shapes else { return };
        let mut pair = (name.clone(), shapes.clone());
        if !self.totals.contains_key(&pair) {
            *self.by_step.entry(step_index).or_default() += 1;
            if self.totals.len() >= MAX_PAIRS {
                pair.1 = name!("others");
            }
        }
        // Beyond the limit, even the names may be without end.
        if self.totals.len() < 2 * MAX_PAIRS || self.totals.contains_key(&pair) {
            self.totals.entry(pair).or_default().add_one(slice.duration());
        }
    }

    /// Each name with its shapes and their total.
    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Name, CountAndTime)> {
        self.totals
            .iter()
            .map(|((name, shapes), total)| (name, shapes, *total))
    }

    pub fn is_empty(&self) -> bool {
        self.totals.is_empty()
    }

    /// How many pairs of name and shapes a step was the first to have.
    pub fn new_in_step(&self, step_index: usize) -> u64 {
        self.by_step.get(&step_index).copied().unwrap_or(0)
    }
}
