//! Slices: named intervals of time on a track.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Deserialize;
use smallvec::SmallVec;

use super::key;
use super::name::{Name, name};
use super::time::{Span, Time};

/// One thing that took time, such as a call, a kernel or a collective.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    /// The kind of thing that it is.
    pub category: Category,
    /// The name that the timeline shows.
    pub name: Name,
    /// The row of the timeline that it is drawn on.
    pub track: Track,
    /// When it began.
    pub start: Time,
    /// When it ended. This is never before `start`.
    pub end: Time,
    /// The index, in the same step, of the slice that caused it: a kernel's launch, or an operator's enqueue.
    pub cause: Option<u32>,
    /// Which parts of it were inferred, and not observed.
    pub inferred: Inferred,
    /// Its details. The module [`key`] has the names that code uses.
    pub args: Args,
}

/// The kind of a slice. The probe catalogue may name only the first three.
#[derive(
    BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd,
)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    /// A range or an operator of the framework.
    Framework,
    /// A call into CANN or HCCL.
    Api,
    /// An mstx mark or range.
    Marker,
    /// A kernel on the device.
    #[serde(skip)]
    Kernel,
    /// A collective on the device.
    #[serde(skip)]
    Collective,
    /// A fault of the capture itself, such as lost events.
    #[serde(skip)]
    Health,
    /// A sampled Python frame, or a garbage collection.
    #[serde(skip)]
    Python,
    /// A sampled system call.
    #[serde(skip)]
    System,
    /// Something on the device that is neither kernel nor collective: a copy, a wait, or a part of a collective.
    #[serde(skip)]
    Task,
    /// Something that was computed from other data, such as a phase.
    #[serde(skip)]
    Derived,
}

/// A row of a rank's timeline.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Track {
    /// The row for faults of the capture itself.
    Health,
    /// A thread on the host.
    Thread {
        /// The thread's id as the job sees it, which differs in a container.
        id: u32,
        /// The thread's name.
        name: Name,
    },
    /// A stream on a device.
    Stream {
        /// The device's id.
        device: u32,
        /// The stream's id.
        id: u32,
    },
    /// The collectives of the communicator with this name.
    Communicator(Name),
    /// Any other row, such as the phases or a row of an imported capture.
    Other(Name),
}

/// The parts of a slice that were inferred, and not observed.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Inferred {
    /// The time of its start.
    pub start: bool,
    /// The time of its end.
    pub end: bool,
    /// The arrow from its cause.
    pub link: bool,
    /// The step that it was put in.
    pub step: bool,
}

/// One argument of a slice, as `(key, value)`.
pub type Arg = (Name, Value);
/// The arguments of a slice. Four need no allocation, which is enough for the millions of kernels.
pub type Args = SmallVec<[Arg; 4]>;

/// The value of a slice's argument.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Value {
    /// An integer.
    Number(i64),
    /// A pointer or an opaque handle.
    Address(u64),
    /// A string.
    Text(Name),
    /// A boolean.
    Flag(bool),
}

impl Category {
    /// Every category.
    pub const ALL: [Self; 10] = [
        Self::Framework,
        Self::Api,
        Self::Marker,
        Self::Kernel,
        Self::Collective,
        Self::Health,
        Self::Python,
        Self::System,
        Self::Task,
        Self::Derived,
    ];

    /// Whether the device counts as busy during such a slice.
    pub fn is_work(self) -> bool {
        matches!(self, Self::Kernel | Self::Collective)
    }

    /// The name of the category in traces.
    pub fn name(self) -> Name {
        match self {
            Self::Framework => name!("framework"),
            Self::Api => name!("api"),
            Self::Marker => name!("marker"),
            Self::Kernel => name!("kernel"),
            Self::Collective => name!("collective"),
            Self::Health => name!("health"),
            Self::Python => name!("python"),
            Self::System => name!("system"),
            Self::Task => name!("task"),
            Self::Derived => name!("derived"),
        }
    }
}

impl Slice {
    /// A slice with no cause and no arguments. An `end` before `start` is moved to `start`.
    pub fn new(category: Category, name: Name, track: Track, start: Time, end: Time) -> Self {
        Self {
            category,
            name,
            track,
            start,
            end: end.max(start),
            cause: None,
            inferred: Inferred::default(),
            args: Args::new(),
        }
    }

    /// How long the slice lasts.
    pub fn duration(&self) -> Time {
        self.end - self.start
    }

    /// The start and the end of the slice.
    pub(crate) fn span(&self) -> Span {
        (self.start, self.end)
    }

    /// The id of the slice's thread, if it is on one.
    pub(crate) fn thread_id(&self) -> Option<u32> {
        match self.track {
            Track::Thread { id, .. } => Some(id),
            _ => None,
        }
    }

    /// The operation of a collective, such as `allReduce`.
    pub fn operation(&self) -> &str {
        match self.arg(key::OPERATION) {
            Some(Value::Text(operation)) => operation,
            _ => super::vocabulary::operation(&self.name),
        }
    }

    /// Whether the slice is a kernel that does not communicate.
    pub fn is_computing(&self) -> bool {
        self.category == Category::Kernel
            && self.arg(key::FUSED).is_none()
            && self.arg(key::IN_COLLECTIVE).is_none()
    }

    /// Whether the slice is a kernel that both computes and communicates.
    pub fn is_fused(&self) -> bool {
        self.category == Category::Kernel && self.arg(key::FUSED).is_some()
    }

    /// The value of an argument.
    #[inline]
    pub fn arg(&self, key: Name) -> Option<&Value> {
        self.args
            .iter()
            .find(|(name, _)| *name == key)
            .map(|(_, value)| value)
    }

    /// The value of an argument, if it is a number.
    pub fn number(&self, key: Name) -> Option<i64> {
        match self.arg(key)? {
            Value::Number(number) => Some(*number),
            _ => None,
        }
    }

    /// The value of an argument, if it is a string.
    pub fn text(&self, key: Name) -> Option<&Name> {
        match self.arg(key)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Adds an argument, or replaces its value.
    #[inline]
    pub fn set(&mut self, key: Name, value: impl Into<Value>) {
        match self.args.iter_mut().find(|(name, _)| *name == key) {
            Some((_, known)) => *known = value.into(),
            None => self.args.push((key, value.into())),
        }
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Number(number.try_into().unwrap_or(i64::MAX))
    }
}

impl From<u32> for Value {
    fn from(number: u32) -> Self {
        Self::Number(number.into())
    }
}

impl From<Name> for Value {
    fn from(text: Name) -> Self {
        Self::Text(text)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}
