//! Finds the captures at a path, and reads those of other profilers. docs/importing.md lists the forms and the limits.

mod candidate;
mod find;
mod identify;
mod listing;
mod search;
mod source;

pub(crate) use self::find::find;
pub(crate) use self::identify::InputFile;
pub(crate) use self::source::ForeignCapture;
pub(crate) use super::draft::{Detail, ImportedRank};
#[cfg(feature = "sqlite")]
pub use super::sqlite::{Database, DatabaseRow};
