//! Traces a running Ascend NPU training job. docs/architecture.md shows how the modules fit together.

pub mod analysis;
pub mod capture;
pub mod cli;
pub mod doctor;
pub mod formats;
pub mod plan;
pub mod sources;
pub mod target;
#[cfg(test)]
mod testing;
pub mod timeline;
