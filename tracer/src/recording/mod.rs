//! Takes sealed units to a trace: those of live captures, and those of other traces.

mod desk;
mod merge;
mod recorder;

pub use desk::{Desk, Recorded, RecordedRank};
pub use merge::{Cut, Part, merge};
pub use recorder::{RankSink, Recorder};

use crate::timeline::{Rank, Unit};

/// Where one rank's sealed units go.
pub trait Sink {
    /// Called once, before any unit.
    fn introduce(&mut self, rank: &Rank);
    fn record(&mut self, unit: Unit);
    /// Whether it takes no more.
    fn is_full(&self) -> bool;
}
