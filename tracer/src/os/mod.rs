//! What npu-trace needs from Linux for itself: the clock, cores, signals, limits, perf events, child processes and the
//! calling user.

mod caller;
pub mod child;
pub mod clock;
pub mod cores;
pub mod limits;
pub mod perf_events;
mod process_tree;
pub mod runtime;
pub mod signals;
pub mod threads;
mod toml_text;

pub use self::caller::Caller;
pub use self::clock::Clock;
pub use self::process_tree::ProcessTree;
pub use self::toml_text::read_toml_text;
