//! The job's shape for programs.

use serde_json::{Value, json};

use crate::analysis::{Matrix, Mfu, Peak};

/// The value of the key `mfu`.
pub fn mfu_json(mfu: &Mfu) -> Value {
    let chip = match &mfu.peak {
        Some(Peak::OfChip { name, cube }) => {
            json!({"name": name, "cores": cube.cores, "megahertz": cube.megahertz})
        }
        _ => Value::Null,
    };
    json!({
        "mfu": mfu.utilisation(),
        "flops_per_step": mfu.flops_per_step,
        "flops_per_s": mfu.flops_per_second,
        "peak_flops_per_s": mfu.peak.as_ref().map(Peak::flops_per_second),
        "chip": chip,
        "source": mfu.source,
        "counted_share": mfu.counted_share,
        "lower_bound": mfu.is_lower_bound(),
    })
}

/// The value of the key `communication_matrix`.
pub fn matrix_json(matrix: &Matrix) -> Value {
    json!({
        "source": matrix.source,
        "partial": matrix.is_partial,
        "ranks_per_block": matrix.ranks_per_block,
        "cells": matrix.cells,
    })
}
