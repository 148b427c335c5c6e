//! The phases of a reinforcement learning (RL) job on Ray, read from outside. The job runs no code of ours for them.
//!
//! A process's Python stacks show its phase. A coroutine that waits is on no stack, but Ray has its name in the
//! process's title. The engine catalogue says which names mean which phase.

mod phase_log;
mod reader;
mod sampler;

pub use self::phase_log::ActorStatus;
pub use self::sampler::PhaseSampler;
