//! Rebuilds each step of a job from its ranks' order of work, and replays it with other durations.
//!
//! Nothing here knows a schedule. A rank is a *lane* of pieces of its own work, between which it issues *calls* and
//! waits for them. A call is a collective, a transfer, or a kernel that waits for other ranks. Calls that belong
//! together form a *meeting*, and end after the last of them has arrived.
//!
//! - `rounds` chooses the steps that all ranks have, and `loading` puts one of them into a `graph`.
//! - `meetings` finds the meetings, with `kernel_waits`, `transfers`, `traffic` and `pairing`.
//! - `clocks` puts the ranks on one clock.
//! - `stages` finds the pipeline's stages, and with them the ranks that do the same work.
//! - `lanes` finds what each rank's work waited for.
//! - `simulation` replays a step, and `check` compares that with the capture.
//! - `building` puts all this together into a `job`.
//! - `typical`, `even` and `dependent_transfers` make the durations of a job in which one suspect is typical.
//! - `critical_path` finds the chain of work that decides how long the measured steps take.

mod building;
mod check;
mod clocks;
mod critical_path;
mod dependent_transfers;
mod even;
mod graph;
mod job;
mod kernel_types;
mod kernel_waits;
mod lanes;
mod loading;
mod meetings;
mod pairing;
mod positions;
mod rounds;
mod simulation;
mod stages;
mod traffic;
mod transfer_times;
mod transfers;
mod typical;

pub use self::critical_path::{PathSegment, PathWork};
pub(super) use self::graph::{Durations, Meeting, StepGraph};
pub(super) use self::job::Replay;
pub(super) use self::simulation::Activity;
pub(super) use self::typical::{OwnWork, Profile};
