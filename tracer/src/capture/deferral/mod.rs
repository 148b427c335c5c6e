//! Records first and assembles later, for a job that launches so fast that assembling would slow it.
//!
//! While the window is open, a capture assembles only as many of MSPTI's records as `allowance` permits. All that
//! the assembler would have been told beyond that goes into a `journal`, whose bytes wait in a `spool` on disk.
//! The journal is replayed in order, so the steps are exactly those of a capture that had kept up.

mod allowance;
mod journal;
mod paced_assembler;
mod spool;
#[cfg(test)]
mod tests;
mod turn;

pub use self::paced_assembler::PacedAssembler;
pub use self::turn::Turn;
