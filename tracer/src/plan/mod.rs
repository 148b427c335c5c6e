//! What to probe in one process: the catalogue, resolved against the files that it has mapped.
//!
//! Every row resolves or says why not, and one miss leaves the rest intact.

pub mod arguments;
pub mod catalogue;
mod code;
mod probe;
mod resolved;
#[cfg(test)]
mod vendor_tests;

pub use self::code::getter_offset;
pub use self::probe::{Probe, Site, SiteKind};
pub use self::resolved::{Plan, StepMarker};
