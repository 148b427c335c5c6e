//! Finds the captures at a path, and reads those of other profilers. docs/importing.md lists the forms and the limits.

mod candidate;
mod find;
mod identify;
mod large_timeline;
mod listing;
mod part_reader;
mod rank_stream;
mod search;
mod source;
#[cfg(test)]
mod tests;

pub(crate) use self::find::find;
pub(crate) use self::identify::InputFile;
pub(crate) use self::rank_stream::RankStream;
pub(crate) use self::source::{CaptureForm, ForeignCapture};
pub(crate) use super::draft::Detail;
#[cfg(feature = "sqlite")]
pub use super::sqlite::{Database, DatabaseRow};
