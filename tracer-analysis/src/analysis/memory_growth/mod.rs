//! Finds memory that grows steadily in a running job, and estimates when it runs out. docs/memory.md has the rules.
//!
//! - `series` keeps the readings of one kind of memory.
//! - `trend` finds a straight rise in a series.
//! - `candidate` decides whether a rise matters.
//! - `ledger` has the series of all ranks of a host, and measures their rises against the limits.
//! - `wording` describes them.

mod candidate;
mod ledger;
mod reading;
mod series;
#[cfg(test)]
mod tests;
mod trend;
mod wording;

pub use self::ledger::MemoryLedger;
pub use self::reading::{LimitId, Reading};
pub use self::wording::notice;
