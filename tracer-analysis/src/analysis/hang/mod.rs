//! Decides from snapshots of a job whether it is stuck, and on which rank. docs/hangs.md has the rules.

#[cfg(test)]
mod tests;
pub(crate) mod transfers;
mod verdict;
pub(crate) mod waits;

pub use self::verdict::{HangDiagnosis, HangVerdict};
