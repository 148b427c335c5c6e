//! The Perfetto trace, which is npu-trace's only stored format. docs/trace-format.md describes it.

mod event;
mod interner;
pub(super) mod lanes;
pub(super) mod layout;
mod proto;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use self::reader::{Item, Reader};
pub use self::writer::{RankId, Writer};

/// Raised when a reader of the previous version would misread a file.
pub const FORMAT_VERSION: u32 = 1;
