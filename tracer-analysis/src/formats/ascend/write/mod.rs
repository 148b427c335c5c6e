//! Exports ranks in the vendor's layouts, one step at a time. What was not measured is left empty.

mod columns;
mod communication;
#[cfg(feature = "sqlite")]
mod database;
#[cfg(feature = "sqlite")]
mod database_schema;
mod export;
mod layout;
mod memory;
mod rank_folder;
mod statistics;
mod tables;
mod timeline;
mod work;

pub use self::export::AscendExport;
pub use self::layout::Layout;
