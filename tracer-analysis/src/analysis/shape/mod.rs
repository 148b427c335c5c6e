//! The shape of a job: its parallel layout, the bytes that its ranks exchange, and its use of the chip's peak.
//!
//! docs/job-shape.md has the rules.
//!
//! - `groups` finds the members of each communicator. `role` reads its name, and `group_use` its traffic.
//! - `stated_layout` and `inferred_layout` give the layout from metadata and from traffic, and `layout` joins them.
//! - `matrix` has the bytes between ranks, and `traffic_model` estimates them where nothing measured them.
//! - `mfu` compares the FLOPs with the peak.

mod group_use;
mod groups;
mod inferred_layout;
mod job_shape;
mod layout;
mod matrix;
mod mfu;
mod role;
mod stated_layout;
#[cfg(test)]
mod tests;
mod traffic_model;

pub use self::job_shape::Shape;
pub use self::layout::{JobLayout, LayoutSource};
pub use self::matrix::{Matrix, MatrixCell, MatrixSource};
pub use self::mfu::{Mfu, Peak};
