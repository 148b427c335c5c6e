//! Takes sealed units to a trace, a summary or an export: those of live captures, and those of files.

mod desk;
mod export;
mod inputs;
mod merge;
mod recorder;
mod tally;

use anyhow::Result;
pub use desk::{Desk, Recorded};
pub use export::{Format, export};
pub use inputs::{Inputs, is_same_file};
pub use merge::{Cut, Part, merge};
pub use recorder::{RankSink, Recorder};
use tally::Tally;

use crate::timeline::{Rank, Unit};

/// Where the units of merged ranks go.
pub trait Destination {
    /// Called for every rank before any is admitted.
    fn expect(&mut self, _rank: u32) {}
    /// Returns the number by which its units are given.
    fn admit(&mut self, rank: Rank) -> Result<usize>;
    fn take(&mut self, index: usize, unit: &Unit) -> Result<()>;
}

/// Where one rank's sealed units go.
pub trait Sink {
    /// Called once, before any unit.
    fn introduce(&mut self, rank: &Rank);
    fn record(&mut self, unit: Unit);
    /// Whether it takes no more.
    fn is_full(&self) -> bool;
}
