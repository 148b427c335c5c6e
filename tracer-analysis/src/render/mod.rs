//! Results as text, JSON and HTML. Nothing here reads or writes a file or a terminal.
//!
//! Each kind of result has a public module. The private modules are parts that several results show.

pub mod comparison;
pub mod diagnosis;
pub mod export;
pub mod findings;
mod flops;
pub mod hang;
mod listings;
mod memory;
pub mod monitor;
pub mod open;
mod overview;
pub mod postmortem;
mod rank_json;
mod replay;
pub mod report;
mod rl;
mod serving;
pub mod summary;
mod table;
pub mod tensors;
mod values;

pub use self::table::{Column, Table};
