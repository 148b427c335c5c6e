//! The job's shape: its layout, its MFU and its communication matrix.

mod html;
mod json;
mod sentences;
mod text;

pub(super) use self::html::section;
pub(super) use self::json::{matrix_json, mfu_json};
pub(super) use self::text::{matrix_lines, summary_lines};
