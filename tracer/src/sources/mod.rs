//! The live sources of events. They know the job and the timeline's events, and nothing of formats.

pub mod agent;
mod child;
mod clock;
pub mod probes;
mod threads;

pub use clock::Clock;
pub use threads::{ThreadNames, vendor_profiler_is_running};
