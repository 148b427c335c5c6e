//! The live sources of events and samples. They know the job and the model's events, and nothing of formats or
//! analysis.

pub mod agent;
pub mod bridge;
pub mod engine_state;
pub mod memory_use;
pub mod probes;
pub mod process_groups;
pub mod rl;
pub mod sampler;
pub mod stacks;
pub mod system;
pub mod system_call;
pub mod threads;
pub mod training_loop;

pub use self::threads::{ThreadNames, vendor_profiler_is_running};
