//! The files of the vendor's profilers, in both directions.

// Some helpers and fields serve only the databases.
#![cfg_attr(not(feature = "sqlite"), allow(dead_code))]

pub mod names;
pub(super) mod read;
#[cfg(test)]
mod tests;
mod write;

pub use self::write::{Export, Layout};

const OUTPUT_FOLDER: &str = "ASCEND_PROFILER_OUTPUT";
const MSPROF_FOLDER: &str = "mindstudio_profiler_output";
const METADATA_FILE: &str = "profiler_metadata.json";
/// Our own entry in that file: the warnings of the trace that was exported.
const NOTICES_KEY: &str = "npu_trace_notices";
/// What the vendor writes for a number that it does not have.
const NO_NUMBER: u32 = u32::MAX;

#[cfg(not(feature = "sqlite"))]
fn no_sqlite() -> crate::model::Diagnostic {
    crate::model::Diagnostic::new("this npu-trace was built without SQLite")
        .with_advice("Use the profiler's text files, or build npu-trace with the cargo feature `sqlite`.")
}
