//! Takes the place of `database.rs` in a build without SQLite.

use std::path::Path;

use anyhow::Result;

use crate::formats::import::Detail;
use crate::formats::import::draft::Draft;

pub fn is_capture_database(_path: &Path) -> bool {
    true
}

pub fn read(_path: &Path, _detail: Detail, _draft: &mut Draft) -> Result<()> {
    Err(crate::formats::ascend::no_sqlite().into())
}
