//! Traces a running Ascend NPU training job. docs/architecture.md shows how the modules fit together.

pub mod capture;
pub mod cli;
pub mod commands;
pub mod exporters;
pub mod hosts;
pub mod os;
pub mod plan;
pub mod sources;
pub mod target;
#[cfg(test)]
mod testing;
pub mod worker;
