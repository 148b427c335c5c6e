//! Files. A format knows the timeline, and nothing of where it came from.

pub mod ascend;
pub mod authorship;
pub mod chrome;
pub mod folder;
pub mod fs;
pub mod import;
mod microseconds;
pub mod output;
pub mod perfetto;
