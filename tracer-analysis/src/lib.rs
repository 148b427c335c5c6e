//! The portable part of npu-trace. It needs no root and no NPU, and it builds for Linux, macOS and Windows.
//!
//! A module imports only those above it in this list. docs/architecture.md shows the whole.
//!
//! - [`model`]: steps, slices, events, hang snapshots, metrics and notices.
//! - [`align`]: matches steps, collectives and clocks across ranks.
//! - [`analysis`]: summaries, findings, comparisons and the hang verdict.
//! - [`formats`]: reads and writes files.
//! - [`merge`]: turns many inputs into one trace, summary or export.
//! - [`render`]: results as text, JSON and HTML.

#![deny(missing_docs)]

rust_i18n::i18n!("locales");
// Without this, Cargo would not build the crate again when only a translation has changed.
const _: &str = include_str!("../locales/zh-CN.yml");

pub mod align;
pub mod analysis;
pub mod formats;
pub mod merge;
pub mod model;
pub mod render;
#[cfg(test)]
mod testing;
