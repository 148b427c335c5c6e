//! Puts the rows of a step back in the order in which they were computed, as far as their files show it.
//!
//! Each kind has a file of its own. Within it, the rows of one micro-batch are in their order.

use super::anomaly::{ModuleSide, split_side};
use super::row_kind::{
    ACTIVATION, ACTIVATION_GRADIENT, ATTENTION, COLLECTIVE_INPUT, COLLECTIVE_OUTPUT, LINEAR,
    REDUCED_GRADIENT, UNREDUCED_GRADIENT, WEIGHT_AFTER_UPDATE, WEIGHT_BEFORE_UPDATE,
};
use crate::model::metrics::TensorRow;

/// The kinds that a micro-batch has, in their order.
const PASSES: [&str; 5] = [
    ACTIVATION,
    ATTENTION,
    LINEAR,
    ACTIVATION_GRADIENT,
    UNREDUCED_GRADIENT,
];
/// The kinds that follow the last micro-batch. The optimizer's state comes next, and the new weights last.
const AFTER_PASSES: [&str; 4] = [
    COLLECTIVE_INPUT,
    COLLECTIVE_OUTPUT,
    REDUCED_GRADIENT,
    WEIGHT_BEFORE_UPDATE,
];

pub(super) fn restore(rows: &mut [TensorRow]) {
    rows.sort_by_key(|row| {
        let position_in = |kinds: &[&str]| kinds.iter().position(|kind| **kind == *row.kind);
        match position_in(&PASSES) {
            Some(position) => (row.micro_step.unwrap_or(u32::MAX - 1), position),
            None if &*row.kind == WEIGHT_AFTER_UPDATE => (u32::MAX, usize::MAX),
            None => (u32::MAX, position_in(&AFTER_PASSES).unwrap_or(AFTER_PASSES.len())),
        }
    });
    // msprobe writes the gradients of a module's inputs before those of its outputs, from which they are computed.
    for module_rows in rows.chunk_by_mut(are_gradients_of_one_call) {
        module_rows.sort_by_key(|row| split_side(&row.name).1 == Some(ModuleSide::Input));
    }
}

fn are_gradients_of_one_call(first: &TensorRow, second: &TensorRow) -> bool {
    [first, second]
        .iter()
        .all(|row| &*row.kind == ACTIVATION_GRADIENT)
        && first.micro_step == second.micro_step
        && split_side(&first.name).0 == split_side(&second.name).0
}
