//! One step of one rank, and the slices in it.

use std::cmp::Reverse;

use serde::Deserialize;
use smallvec::SmallVec;

use super::kernels::Purpose;
use super::{CounterValue, Name, name};

/// Nanoseconds since the Unix epoch, on a scale that does not jump during a capture.
pub type Time = i64;

/// One step, or a stretch of time where there are no steps, with all the work that it launched.
///
/// Its device work may end long after `end`, which is on the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepData {
    pub step: Option<u64>,
    pub start: Time,
    pub end: Time,
    /// Recording began after this step did, or ended before it did.
    pub partial: bool,
    /// An imported capture did not say when the host began and ended it, so `start` and `end` are its work's.
    pub is_inferred: bool,
    /// `None` if the device was not being recorded throughout.
    pub device: Option<DeviceCoverage>,
    pub slices: Vec<Slice>,
    pub counter_values: Vec<CounterValue>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceCoverage {
    /// Launches whose kernel or collective never came, and records that were dropped on the way.
    pub missing: u64,
    /// When the device finished the work of the units before this one.
    pub busy_until: Option<Time>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub category: Category,
    pub name: Name,
    pub track: Track,
    pub start: Time,
    pub end: Time,
    /// The slice of this unit that an arrow comes from: a kernel's launch, or a queued operator's enqueue.
    pub cause: Option<u32>,
    pub inferred: Inferred,
    pub args: Args,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    Framework,
    Api,
    Marker,
    #[serde(skip)]
    Kernel,
    #[serde(skip)]
    Collective,
    #[serde(skip)]
    Health,
    /// A sampled frame, or a garbage collection.
    #[serde(skip)]
    Python,
    /// A sampled system call.
    #[serde(skip)]
    System,
    /// On the device, but neither kernel nor collective: a copy, a wait, or a part of a collective.
    #[serde(skip)]
    Task,
    /// What another tool worked out from the rest.
    #[serde(skip)]
    Derived,
}

impl Category {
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

    /// Whether it counts as the device's being busy.
    pub fn is_work(self) -> bool {
        matches!(self, Self::Kernel | Self::Collective)
    }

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

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Track {
    Health,
    /// The id is the one that the job itself sees.
    Thread {
        id: u32,
        name: Name,
    },
    Stream {
        device: u32,
        id: u32,
    },
    Communicator(Name),
    /// A row of an imported capture that is none of these.
    Other(Name),
}

/// What about a slice was worked out rather than seen.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Inferred {
    pub start: bool,
    pub end: bool,
    /// The arrow from its cause.
    pub link: bool,
    /// The step that it was put in.
    pub step: bool,
}

pub type Arg = (Name, Value);
/// Launches, of which there are millions, have two at most.
pub type Args = SmallVec<[Arg; 2]>;

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Value {
    Number(i64),
    /// A pointer or an opaque handle.
    Address(u64),
    Text(Name),
    Flag(bool),
}

/// The arguments that code, and not only people, reads or writes.
pub mod key {
    use crate::model::{Name, name};

    pub const ALGORITHM: Name = name!("algorithm");
    pub const BYTES: Name = name!("bytes");
    pub const COMMUNICATOR: Name = name!("communicator");
    pub const COMMUNICATOR_HANDLE: Name = name!("communicator_handle");
    pub const CORRELATION_ID: Name = name!("correlation_id");
    pub const COUNT: Name = name!("count");
    pub const DATA_TYPE: Name = name!("data_type");
    pub const DEVICE: Name = name!("device");
    pub const DOMAIN: Name = name!("domain");
    pub const FILE: Name = name!("file");
    /// On a kernel that both computes and communicates.
    pub const FUSED: Name = name!("fused");
    pub const GENERATION: Name = name!("generation");
    /// On a kernel that carries out a collective, and so is not computing.
    pub const IN_COLLECTIVE: Name = name!("in_collective");
    /// On a launch: the name that it gives its kernel.
    pub const KERNEL: Name = name!("kernel");
    pub const KERNEL_TYPE: Name = name!("kernel_type");
    pub const LINE: Name = name!("line");
    /// The same on a marker's host and device sides.
    pub const MARKER_ID: Name = name!("marker_id");
    pub const PEER: Name = name!("peer");
    pub const QUEUE_DELAY: Name = name!("queue_delay_ns");
    pub const RANK_IN_GROUP: Name = name!("rank_in_group");
    pub const SEQUENCE: Name = name!("sequence");
    pub const STATUS: Name = name!("status");
    pub const STREAM: Name = name!("stream");
    pub const STREAM_HANDLE: Name = name!("stream_handle");
    /// A kernel's symbol in its binary, where that says more than the slice's name.
    pub const SYMBOL: Name = name!("symbol");

    // These come from the bridge to Python, or from an imported capture.
    /// Of the kernels that an operator with FLOPs launched.
    pub const DEVICE_TIME: Name = name!("device_ns");
    /// On a block of memory that was there when recording began.
    pub const EARLIER: Name = name!("earlier");
    pub const FLOPS: Name = name!("flops");
    pub const INPUT_SHAPES: Name = name!("input_shapes");
    pub const INPUT_TYPES: Name = name!("input_types");
    pub const MODULE: Name = name!("module");
    /// The framework's operator that a kernel was launched for.
    pub const OPERATOR: Name = name!("operator");

    // The rest are found only in imported captures.
    /// `static` or `dynamic`.
    pub const OP_STATE: Name = name!("op_state");
    pub const OP_TYPE: Name = name!("op_type");
    /// The share of a kernel's time for which its busiest unit worked.
    pub const PIPE_PERMILLE: Name = name!("busiest_pipe_permille");
    pub const SDMA_RATE: Name = name!("sdma_mb_per_s");
    /// How long a collective moved data.
    pub const TRANSIT: Name = name!("transit_ns");
}

impl Slice {
    pub fn new(category: Category, name: Name, track: Track, start: Time, end: Time) -> Self {
        let end = end.max(start);
        Self {
            category,
            name,
            track,
            start,
            end,
            cause: None,
            inferred: Inferred::default(),
            args: Args::new(),
        }
    }

    pub fn duration(&self) -> Time {
        self.end - self.start
    }

    /// Whether it is a kernel that does not communicate.
    pub fn is_computing(&self) -> bool {
        self.category == Category::Kernel && Purpose::of(self) == Purpose::Computing
    }

    pub fn is_fused(&self) -> bool {
        self.category == Category::Kernel && Purpose::of(self) == Purpose::Fused
    }

    pub fn arg(&self, key: Name) -> Option<&Value> {
        self.args
            .iter()
            .find(|(name, _)| *name == key)
            .map(|(_, value)| value)
    }

    pub fn number(&self, key: Name) -> Option<i64> {
        match self.arg(key)? {
            Value::Number(number) => Some(*number),
            _ => None,
        }
    }

    pub fn text(&self, key: Name) -> Option<&Name> {
        match self.arg(key)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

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

impl StepData {
    /// Its number, if it is a step that was recorded from its start to its end.
    pub fn whole_step(&self) -> Option<u64> {
        self.step.filter(|_| !self.partial)
    }

    /// Removes the other slices, and the arrows that come from them.
    pub fn retain(&mut self, is_kept: impl Fn(&Slice) -> bool) {
        let mut count = 0..;
        let places: Vec<Option<u32>> = self
            .slices
            .iter()
            .map(|slice| is_kept(slice).then(|| count.next()).flatten())
            .collect();
        self.slices.retain(is_kept);
        for slice in &mut self.slices {
            slice.cause = slice.cause.and_then(|cause| places[cause as usize]);
            slice.inferred.link &= slice.cause.is_some();
        }
    }

    /// Moves it to another clock.
    pub fn shift(&mut self, by: Time) {
        let edges = self
            .slices
            .iter_mut()
            .flat_map(|slice| [&mut slice.start, &mut slice.end]);
        let busy_until = self.device.iter_mut().flat_map(|device| &mut device.busy_until);
        let readings = self.counter_values.iter_mut().map(|reading| &mut reading.time);
        for time in edges
            .chain(busy_until)
            .chain(readings)
            .chain([&mut self.start, &mut self.end])
        {
            *time = time.saturating_add(by).max(0);
        }
    }

    /// The same unit with its slices in an order that depends on their content alone, for comparing.
    pub fn normalized(mut self) -> Self {
        let content = |slice: &Slice| {
            let Slice {
                category,
                name,
                track,
                start,
                end,
                inferred,
                args,
                cause: _,
            } = slice.clone();
            (start, Reverse(end), track, category, name, inferred, args)
        };
        let mut order: Vec<usize> = (0..self.slices.len()).collect();
        order.sort_by_cached_key(|&index| content(&self.slices[index]));
        let mut new_index = vec![0; order.len()];
        for (new, &old) in order.iter().enumerate() {
            new_index[old] = new as u32;
        }
        let moved = |slice: &Slice| Slice {
            cause: slice.cause.map(|old| new_index[old as usize]),
            ..slice.clone()
        };
        self.slices = order.iter().map(|&old| moved(&self.slices[old])).collect();
        self
    }
}
