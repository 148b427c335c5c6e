//! Decides from snapshots of a job whether it is stuck, and on which rank. docs/hangs.md has the rules.
//!
//! In this module, the *index* of a rank is its position in the snapshot, which may differ from its number.

mod diagnosis;
mod idle;
mod job_state;
mod logs;
mod rules;
mod severity;
#[cfg(test)]
mod tests;
mod transfers;
mod waits;
mod worlds;

pub use self::diagnosis::{HangDiagnosis, HangReason, HangVerdict};
