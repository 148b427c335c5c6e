//! Chrome's trace events in JSON: those of the vendor, of `torch.profiler` on a GPU, and our own.

pub(super) mod events;
mod kineto;
mod own;
pub(super) mod writer;

use std::path::Path;

use anyhow::Result;

use self::events::Document;
pub use self::own::Export;
use super::ascend;
use super::import::draft::Draft;
use super::import::{Detail, bytes};

pub(super) fn read(path: &Path, detail: Detail) -> Result<Vec<Draft>> {
    let text = bytes::text_of(path)?;
    let document = Document::parse(&text, detail)?;
    Ok(if document.field(own::HEADER).is_some() {
        own::read(&document)?
    } else if ascend::read::is_vendors(&document) {
        vec![ascend::read::lone_timeline(path, &document)?]
    } else {
        vec![kineto::read(&document)?]
    })
}
