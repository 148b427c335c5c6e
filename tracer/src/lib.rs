//! Traces a running Ascend NPU training job. docs/architecture.md shows how the modules fit together.

pub mod analysis;
mod caller;
pub mod capture;
pub mod cli;
pub mod doctor;
mod error;
pub mod fleet;
pub mod formats;
pub mod hang;
pub mod launch;
pub mod monitor;
mod open_files;
pub mod outlets;
pub mod plan;
pub mod recording;
mod signals;
pub mod sources;
pub mod target;
pub mod team;
pub mod tensors;
#[cfg(test)]
mod testing;
mod text;
pub mod timeline;
