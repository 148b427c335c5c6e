//! The sources that are sampled at intervals. Each has a thread of its own, so that a slow one delays no other.
//! None of them changes the job.

mod counters;
mod garbage_collections;
mod options;
mod runner;
mod source;
mod stacks;
mod thread_list;

pub use self::options::SamplingOptions;
pub use self::runner::Sampler;
