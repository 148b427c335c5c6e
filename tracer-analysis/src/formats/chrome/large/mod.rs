//! Reads a file of trace events that is too large for memory, a few steps at a time.
//!
//! Profilers write one track after another, so the events of one step are all over the file. `scan` reads the file once,
//! a `stretch` of it on each core, and notes in an `index` which times each block of it has. `plan` divides the time into
//! parts. The blocks of one part then make a small document, which the usual readers read.

mod delays;
mod file;
mod index;
mod json_stream;
mod plan;
mod scan;
mod stretch;

pub use self::file::LargeFile;
pub use self::plan::PartPlan;
