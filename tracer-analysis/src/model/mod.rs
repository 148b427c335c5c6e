//! The data that the rest of npu-trace works on: steps, slices, events, hang snapshots, metrics and notices.
//!
//! The central type is [`StepData`], which holds one step of one rank. Live captures and imported ones use the same
//! types. A step is any interval that repeats, so nothing here needs a step to have an optimizer or a backward pass.
//!
//! This module does no I/O.

mod activity_kind;
mod chip;
pub mod counter;
mod diagnostic;
pub mod event;
mod frame;
pub mod inputs;
pub mod kernels;
pub mod key;
pub mod language;
mod layout;
pub mod logs;
pub mod loss;
pub mod memory;
pub mod metrics;
mod name;
mod name_map;
mod notice;
pub mod origins;
mod outcome;
pub mod phase;
pub mod process_group;
mod provenance;
pub mod quantity;
mod range_set;
mod rank;
pub mod rl;
mod role;
mod samples;
pub mod serving;
mod slice;
pub mod snapshot;
mod spans;
mod step_data;
mod step_rule;
pub mod text;
mod time;
pub mod vocabulary;

pub use self::activity_kind::{ActivityKind, NameFilter};
pub use self::chip::{Chip, CubeCores};
pub use self::diagnostic::{Diagnose, Diagnostic, NotRunning, Usage};
pub use self::frame::Frame;
pub use self::inputs::Input;
pub use self::layout::Layout;
#[doc(hidden)]
pub use self::name::literal;
pub use self::name::{Name, Names, name};
pub use self::name_map::{NameCache, NameMap};
pub use self::notice::{Notice, NoticeKind};
pub use self::outcome::{CaptureOutcome, ClockBasis, CollectiveMatching, HostClock, Overhead};
pub use self::provenance::Provenance;
pub use self::range_set::RangeSet;
pub use self::rank::{ClusterTotals, ImportedDetails, LinkTotal, MeasuredLink, Rank};
pub use self::role::{Role, World};
pub use self::samples::{Sample, Samples};
pub use self::slice::{Arg, Args, Category, Inferred, Slice, Track, Value};
pub use self::spans::Spans;
pub use self::step_data::{CounterValue, DeviceCoverage, StepData};
pub use self::step_rule::StepRule;
pub use self::time::{MICROSECOND, MILLISECOND, SECOND, Span, Time};
