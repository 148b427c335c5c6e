//! Files. A format knows the timeline, and nothing of where it came from.

pub mod output;
pub mod perfetto;
