//! Reads a file of trace events, also one that its profiler did not finish.

use std::path::Path;

use anyhow::Result;

use super::document::Document;
use super::repair::repair;
use crate::formats::content::{FileText, cut_off, read_text_up_to_cut};
use crate::formats::draft::Detail;

/// Parses the file, and gives it to `read`.
pub fn read_document<T>(path: &Path, detail: Detail, read: impl FnOnce(&Document) -> Result<T>) -> Result<T> {
    parse_or_repair(read_text_up_to_cut(path)?, detail, |document| read(document))
}

/// Only a text that is not valid JSON is repaired, and parsed a second time.
pub(super) fn parse_or_repair<T>(
    FileText { text, is_cut_off }: FileText,
    detail: Detail,
    read: impl FnOnce(&mut Document) -> Result<T>,
) -> Result<T> {
    let first_error = match Document::parse(&text, detail) {
        Ok(mut document) => return read(&mut document),
        Err(error) => error,
    };
    let repaired = repair(text).ok_or(first_error)?;
    let is_cut_off = is_cut_off || repaired.is_cut_off;
    let parsed = Document::parse(&repaired.text, detail);
    let has_slice = |document: &Document| document.events().iter().any(|event| event.is_slice());
    if is_cut_off && !parsed.as_ref().is_ok_and(has_slice) {
        return Err(cut_off().into());
    }
    let mut document = parsed?;
    document.is_cut_off = is_cut_off;
    read(&mut document)
}
