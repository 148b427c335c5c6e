//! What a capture gets from the bridge to the job's Python: steps, operators, modules, memory and the
//! vendor's profile.

mod engine_steps;
mod events;
mod job_counts;
mod parts;
mod slices;
mod source;
mod work_check;

pub use self::engine_steps::FollowedEngine;
pub use self::source::PythonSource;
