//! Exports ranks in the vendor's layouts, one step at a time. What was not measured is left empty.

pub(super) mod columns;
pub(super) mod communication;
#[cfg(feature = "sqlite")]
mod database;
#[cfg(feature = "sqlite")]
mod database_schema;
mod export;
mod kernel_table;
mod layout;
mod memory;
pub(super) mod metadata;
mod msprof_tables;
mod rank_folder;
mod statistics;
mod tables;
mod timeline;
#[cfg(feature = "sqlite")]
pub(super) mod unnamed_database;
pub(super) mod work;

pub use self::export::AscendExport;
pub(super) use self::export::write_failure;
pub use self::layout::Layout;
