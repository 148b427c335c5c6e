//! Says where the time went. This module does no I/O, and docs/report.md has every rule.
//!
//! Each rank's steps are added to a [`Summary`], whether they come from a live capture, a stored trace or an imported
//! one. A [`Report`] or a [`Comparison`] is then made from the summaries of all ranks.
//!
//! - `breakdown` divides the time of one step.
//! - `summary` keeps what the rest needs of one rank.
//! - `matching` finds the steps and the collectives that ranks have in common.
//! - `replay` rebuilds the steps of all ranks, and replays them with other durations.
//! - `ranks` uses the replay to find what holds the job up, and what that costs.
//! - `rules` has the findings that look at one rank at a time.
//! - `serving` has the numbers and the findings of an inference server.
//! - `rl` has the phases of reinforcement learning.
//! - `shape` has the parallel layout, the communication matrix and the MFU.
//! - [`hang`] diagnoses a hang from snapshots, and uses none of the others.
//! - [`memory_growth`] finds leaks in the readings of a monitor, and uses none of the others either.
//! - [`postmortem`] finds who failed first in a dead job, and [`loss`] judges the loss in a job's console.
//! - [`diagnosis`] turns the result of any of these into the job's state.

mod advice;
mod breakdown;
mod comparison;
mod copies;
pub mod diagnosis;
mod finding;
mod finding_step;
pub mod hang;
mod host_activity;
mod host_phases;
mod kernel_class;
mod lone_rank;
pub mod loss;
mod matching;
mod membership;
pub mod memory_growth;
mod microseconds;
mod peers;
pub mod postmortem;
mod ranks;
mod replay;
mod report;
mod rl;
mod rules;
mod serving;
mod shape;
mod statistics;
mod step_numbers;
mod summary;
pub mod tensors;
#[cfg(test)]
mod tests;
mod typical_steps;
mod verdict;
mod workload;

pub use self::breakdown::Breakdown;
pub use self::comparison::{Change, Comparison, LateRanks, Pairing, Section};
pub use self::finding::{Cause, Finding, FindingKind};
pub(crate) use self::host_phases::is_backward;
pub use self::ranks::{
    Bar, Communicator, PairTransfers, Pipeline, PipelineStage, ReplayResult, StageRow, Waiting,
};
pub use self::replay::{PathSegment, PathWork};
pub use self::report::Report;
pub(crate) use self::report::{has_only_totals, is_server};
pub use self::rl::{GeneratingRank, Generation, PhaseShare, ReinforcementLearning, RlStep};
pub use self::serving::{PhaseRow, Serving, SlowDecodeStep, StepCause, StepGroup};
pub use self::shape::{JobLayout, LayoutSource, Matrix, MatrixCell, MatrixSource, Mfu, Peak, Shape};
pub use self::statistics::percentile;
pub(crate) use self::summary::kept_memory::KeptLine;
pub use self::summary::{Arithmetic, EngineStep, FlopsSource, Listing, ListingRow, RankSummary, Summary};
pub(crate) use self::summary::{KernelStore, memory};
pub use self::verdict::{Verdict, VerdictKind};
