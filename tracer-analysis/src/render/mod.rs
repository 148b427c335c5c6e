//! Results as text, JSON and HTML. Nothing here reads or writes a file or a terminal.

pub mod comparison;
pub mod findings;
pub mod hang;
pub mod report;
pub mod summary;
mod table;

pub use self::table::{Column, Table};
