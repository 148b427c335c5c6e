//! The names of torch's collective and point-to-point operations.

use tracer_analysis::model::process_group::BATCH;

/// The name of Python's function for each value of torch's `OpType`.
const OPERATIONS: [&str; 18] = [
    "broadcast",
    "all_reduce",
    "all_reduce",
    "reduce",
    "all_gather",
    "all_gather",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "all_to_all",
    "send",
    "recv",
    "recv",
    "barrier",
    "reduce_scatter",
    BATCH,
];
/// The `OpType` of an operation that has no type of its own.
pub const UNKNOWN_TYPE: u8 = 100;

/// The name for a value of `OpType`.
pub fn operation_of_type(op_type: u8) -> Option<&'static str> {
    if op_type == UNKNOWN_TYPE {
        Some(BATCH)
    } else {
        OPERATIONS.get(usize::from(op_type)).copied()
    }
}

/// The name of Python's function for one of torch's own names, such as `_ALLGATHER_BASE`.
pub fn operation_named(name: &str) -> String {
    if matches!(name, "UNKNOWN" | "COALESCED") {
        return BATCH.into();
    }
    let name = name
        .to_ascii_lowercase()
        .replace("_base", "")
        .replace("_coalesced", "");
    let name = name.trim_start_matches('_');
    OPERATIONS
        .iter()
        .find(|operation| operation.replace('_', "") == name)
        .map_or(name, |operation| operation)
        .into()
}
