//! What a capture is, whatever it came from, and the rules that build one from live events.
//!
//! The unit is one step of one rank. Everything here is pure: it is tested by replaying events, without root.

pub mod assemble;
pub mod event;
pub mod inputs;
pub mod kernels;
mod name;
mod numbers;
pub mod origins;
pub mod phase;
pub mod quantity;
pub mod ranks;
mod record;
mod samples;
mod spans;
mod unit;
pub mod vocabulary;

pub use inputs::Input;
pub(crate) use name::name;
pub use name::{Name, Names};
pub use numbers::Numbers;
pub use record::{ClockBasis, Ending, HostClock, Imported, Matching, Notice, Overhead, Provenance, Rank};
pub use samples::{Frame, Reading, Sample, Samples, counter, memory};
pub use spans::Spans;
pub use unit::{Arg, Args, Category, DeviceCoverage, Inferred, Slice, Time, Track, Unit, Value, key};

pub const MICROSECOND: Time = 1_000;
pub const MILLISECOND: Time = 1_000_000;
pub const SECOND: Time = 1_000_000_000;
