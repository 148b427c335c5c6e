//! The engines that serve models or run reinforcement learning: what is known of each, and its processes on this host.
//!
//! docs/engines.md describes the catalogue.

mod catalogue;
mod entry;
mod jobs;
mod member;
mod numbering;
mod ray;
mod server;
mod stack_patterns;
mod step_functions;
#[cfg(test)]
mod tests;

pub use self::catalogue::{Catalogue, catalogue, engine_of, load, phase_of, use_files, user_files};
pub use self::entry::Engine;
pub(super) use self::jobs::EngineJob;
pub(super) use self::numbering::number_worlds;
pub use self::stack_patterns::{CallPattern, StackPatterns};
