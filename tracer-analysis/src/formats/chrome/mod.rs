//! Chrome's trace events in JSON: those of `torch.profiler` on a GPU, and npu-trace's own export.
//!
//! The vendor's timeline is in this format too, and uses the parser and the writer from here.

mod cursor;
mod document;
mod export;
mod export_reader;
mod file;
mod kineto;
mod kineto_groups;
mod large;
mod parser;
mod repair;
mod writer;

pub(super) use self::document::Document;
pub(crate) use self::export::ChromeExport;
pub(super) use self::export_reader::{is_export, read_export};
pub(super) use self::file::read_document;
pub(super) use self::kineto::read_kineto;
pub(super) use self::large::{LargeFile, PartPlan};
pub(super) use self::parser::{RawJson, TraceEvent, phase};
pub(super) use self::writer::{EventWriter, FlowPoint, TimeFormat, ViewerThread, json_args};
