//! `diagnose`: finds out which of the other commands a job needs, and runs them. docs/diagnose.md gives the order.

mod answers;
pub mod files;
pub mod folder;
pub mod gone;
pub mod layer;
pub mod running;
mod summaries;
mod window;
