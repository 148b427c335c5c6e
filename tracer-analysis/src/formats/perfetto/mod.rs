//! The Perfetto trace, which is npu-trace's only stored format. docs/trace-format.md describes it.

mod event;
mod interner;
mod item;
pub(super) mod lanes;
pub(super) mod layout;
mod overlay;
mod packet_writer;
mod proto;
mod reader;
mod sequence_reader;
mod sequence_writer;
#[cfg(test)]
mod tests;
mod writer;

pub use self::item::{RankId, TraceItem};
pub use self::overlay::{CRITICAL_PATH_TRACK, FINDINGS_TRACK, FindingPlace, REPORT_GROUP, StoredFinding};
pub use self::reader::TraceReader;
pub(crate) use self::writer::PerfettoWriter;
