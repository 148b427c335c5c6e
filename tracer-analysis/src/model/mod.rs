//! What a capture is, whatever it came from, and the rules that build one from live events.
//!
//! The unit is one step of one rank. Everything here is pure: it is tested by replaying events, without root.

mod activity_kind;
mod diagnostic;
pub mod event;
pub mod inputs;
pub mod kernels;
pub mod metrics;
mod name;
mod notice;
pub mod origins;
pub mod phase;
pub mod process_group;
pub mod quantity;
mod range_set;
mod record;
mod samples;
pub mod snapshot;
mod spans;
mod step_data;
mod step_rule;
pub mod text;
pub mod vocabulary;

pub use self::activity_kind::{ActivityKind, NameFilter};
pub use self::diagnostic::{Diagnose, Diagnostic, Usage};
pub use self::inputs::Input;
pub use self::name::{Name, Names};
pub use self::notice::{Notice, NoticeKind};
pub use self::range_set::RangeSet;
pub use self::record::{
    CaptureOutcome, ClockBasis, CollectiveMatching, HostClock, Imported, Overhead, Provenance, Rank,
};
pub use self::samples::{CounterValue, Frame, Sample, Samples, counter, memory};
pub use self::spans::Spans;
pub use self::step_data::{
    Arg, Args, Category, DeviceCoverage, Inferred, Slice, StepData, Time, Track, Value, key,
};
pub use self::step_rule::StepRule;

#[doc(hidden)]
pub use self::name::literal;
pub use self::name::name;

pub const MICROSECOND: Time = 1_000;
pub const MILLISECOND: Time = 1_000_000;
pub const SECOND: Time = 1_000_000_000;
