//! torch's process groups, read from the job's memory: which collectives each has issued, and which are unfinished.
//!
//! Nothing lists the groups, but each has a thread of its own, on whose stack is a pointer to it. No offset is taken
//! from a version number: a field is found by the code of its getter, or by a pattern of values that nothing else has.

mod classes;
mod gloo_workers;
mod objects;
mod operations;
mod reader;
mod status;
mod work;

pub use self::reader::ProcessGroupReader;
