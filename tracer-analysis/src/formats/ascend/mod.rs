//! Reads and writes the files of the vendor's profilers.

// Some helpers and fields serve only the databases.
#![cfg_attr(not(feature = "sqlite"), allow(dead_code))]

pub(crate) mod cluster;
mod kept_columns;
pub mod names;
#[cfg(not(feature = "sqlite"))]
mod no_sqlite;
pub(super) mod read;
mod schema;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use self::write::AscendExport;
pub use self::write::Layout;
