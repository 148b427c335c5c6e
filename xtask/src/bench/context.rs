//! What every benchmark is given.

use std::time::Duration;

use anyhow::Result;

use super::cores::Cores;
use super::results::Results;

/// The settings of one run of the benchmarks, and its results so far.
pub struct Bench {
    pub cores: Cores,
    pub quick: bool,
    pub results: Results,
}

impl Bench {
    pub fn round_count(&self, usual: usize) -> usize {
        if self.quick { 1 } else { usual }
    }

    /// Calls `round` with the number of each round, and returns the results.
    pub fn repeat<T>(&self, usual_rounds: usize, round: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
        (0..self.round_count(usual_rounds)).map(round).collect()
    }

    /// Shortens a window that takes several seconds, in a quick run.
    pub fn window(&self, usual: Duration) -> Duration {
        if self.quick { usual / 4 } else { usual }
    }
}
