//! Takes the place of `read/database.rs` in a build without SQLite, and gives the reason why databases are refused.

use std::path::Path;

use anyhow::{Result, bail};

use crate::formats::draft::{Detail, Draft};
use crate::model::Diagnostic;

/// The error for any use of a database.
pub fn refusal() -> Diagnostic {
    Diagnostic::new("this npu-trace was built without SQLite")
        .with_advice("Use the profiler's text files, or build npu-trace with the cargo feature `sqlite`.")
}

/// Any database may be a capture. Reading it then says why it cannot be read.
pub fn is_capture_database(_path: &Path) -> bool {
    true
}

pub fn read(_path: &Path, _detail: Detail, _draft: &mut Draft) -> Result<()> {
    bail!(refusal())
}
