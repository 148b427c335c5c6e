//! Finds who failed first in a dead job, from what its logs say. docs/dead-jobs.md has the rules.
//!
//! A module imports only those above it in this list.
//!
//! - `result`, `memory`, `advice`: the answer, and what to do about each cause.
//! - `same_process`, `runs`: puts together what several files say about one process, and about one run.
//! - `fault`: whether a process failed by itself.
//! - `members`, `kernel`, `job`, `peers`: the ranks of one run, what the kernel did to them, and those that left no log.
//! - `graph`, `waits`: who waited for whom.
//! - `blame`, `own_faults`, `links`, `stalemate`, `absent`, `ends`: the rules.
//! - `verdict`: applies the rules in their order.
//! - `live`: the rules for a job that still waits.

mod absent;
mod advice;
mod blame;
mod ends;
mod fault;
mod graph;
mod job;
mod kernel;
mod links;
mod live;
mod members;
mod memory;
mod own_faults;
mod peers;
mod result;
mod runs;
mod same_process;
mod stalemate;
mod verdict;
mod waits;

pub(crate) use self::live::examine_waiting;
pub use self::memory::{MemoryKind, OutOfMemory};
pub use self::result::{Party, Postmortem, Run, Verdict};
pub use self::verdict::examine_runs;
