//! Reads a rank's capture from the best of what its folder holds: the timeline, else the database, else the table.

mod capture;
mod chip;
mod communicators;
pub mod csv_table;
mod cube_columns;
#[cfg(feature = "sqlite")]
mod database;
pub mod files;
mod join;
mod kernel_flops;
mod kernel_table;
mod links;
mod peers;
mod pipes;
pub(super) mod rank_facts;
mod sidecars;
mod sorted_table;
mod surroundings;
mod timeline;
mod timeline_peers;

pub use self::capture::{
    is_capture_database, read_around_lone_timeline, read_around_timeline, read_folder, read_lone_database,
    read_lone_table, read_lone_timeline, timeline_in_folder,
};
pub use self::kernel_table::is_kernel_table;
pub use self::sidecars::unreadable_file;
pub use self::surroundings::Surroundings;
pub use self::timeline::is_vendor_timeline;
