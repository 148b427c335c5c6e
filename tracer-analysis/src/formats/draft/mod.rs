//! A capture as its reader finds it, in no order, and how that becomes the steps of a rank.
//!
//! The reader of every other profiler's format fills a [`Draft`]. As in a live capture, work then belongs to the step
//! that asked for it, however late it runs.

mod builder;
mod cut;
mod graphs;
mod groups;
mod requests;
mod shapes;
mod slice;
mod steps;

pub use self::builder::{Detail, Draft, ImportedRank};
pub use self::groups::{DraftGroup, describe_transfers, position_among};
pub use self::shapes::{INPUT_DIMS, shapes_of_dims};
pub use self::slice::{DraftSlice, DraftStep, Link, ThreadTime, UNKNOWN_DEVICE, unnamed_thread};
