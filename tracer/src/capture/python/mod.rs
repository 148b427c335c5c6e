//! What a capture gets from the bridge to the job's Python: steps, operators, modules, memory and the
//! vendor's profile.

mod job_counts;
mod parts;
mod slices;
mod source;

pub use self::source::PythonSource;
