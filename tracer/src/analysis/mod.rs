//! Where the time went. Each analysis folds over units, so it serves a live capture and a stored trace alike.

mod breakdown;
mod summary;

pub use breakdown::Breakdown;
pub use summary::{KernelTotal, Summary};
