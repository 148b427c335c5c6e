//! The events that the live sources report. Their times are already on the capture's one clock.
//!
//! Entries and exits come in the order in which they happened. MSPTI's records come late and in any order,
//! but never before the entries and exits that precede them.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Deserialize;

use super::name::Name;
use super::slice::{Arg, Category};
use super::time::Time;
use super::{kernels, vocabulary};

/// One thing that the probes or the agent saw in a traced process.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub enum Event {
    /// The name of a thread. It comes before the thread's other events.
    ThreadName {
        /// The thread's id.
        tid: u32,
        /// The thread's name.
        name: Name,
    },
    /// A thread entered a probed function.
    Entry(Entry),
    /// A thread left a probed function.
    Exit(Exit),
    /// MSPTI recorded a call on the host.
    Api(Api),
    /// The runtime put a kernel on a stream.
    Task(Task),
    /// MSPTI recorded a kernel or a collective on the device.
    Work(Work),
    /// MSPTI recorded one edge of an mstx marker.
    Marker(Marker),
    /// A source dropped events.
    Loss(Loss),
}

impl Event {
    /// The host thread that a slice of this event would be on.
    pub fn thread(&self) -> Option<u32> {
        match self {
            Self::Entry(Entry { tid, .. })
            | Self::Api(Api { tid, .. })
            | Self::Task(Task { tid, .. })
            | Self::Marker(Marker {
                place: MarkerTrack::Thread(tid),
                ..
            }) => Some(*tid),
            _ => None,
        }
    }
}

/// What a probed function means to the timeline, apart from being a slice.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum ProbeRole {
    /// An ordinary call, with no further meaning.
    #[default]
    Call,
    /// Opens a framework range, which is named by its text.
    RangeOpen,
    /// Closes the thread's innermost framework range.
    RangeClose,
    /// Opens a marker's range.
    MarkerOpen,
    /// Closes a marker's range.
    MarkerClose,
    /// Starts a backward pass.
    Backward,
    /// Belongs to a loss scaler, and is not drawn. The step ends, whether or not the scaler lets the update run.
    Scaler,
    /// Ends a step whose update was skipped.
    #[serde(skip)]
    Skip,
    /// Starts a backward pass in MindSpore.
    Gradient,
    /// Runs a graph in MindSpore.
    Graph,
    /// Runs a function that MindSpore's `jit` has compiled.
    Jit,
    /// Names the thread's next `Enqueue` or `Operator`, and is not drawn.
    NameNext,
    /// Puts an operator or a collective in the framework's task queue.
    Enqueue,
    /// Gives its arguments to the collectives that the thread enqueues next.
    Sequence,
    /// Acts as `Sequence`, and also as the `Enqueue` where that cannot be probed.
    SequenceAndEnqueue,
    /// Runs an operator that was enqueued.
    Operator,
    /// Issues a collective that was enqueued.
    Collective,
    /// Starts a group of collectives. Those that the thread issues next are not launched until `GroupEnd`.
    GroupStart,
    /// Launches the collectives that the thread has issued since `GroupStart`.
    GroupEnd,
    /// Launches a kernel.
    Launch,
    /// Runs a captured graph, whose kernels have no launches of their own.
    Replay,
    /// Waits for a stream or the device. The framework empties its task queue before it does so.
    Drain,
    /// Starts a profiler that cannot share the device with our MSPTI subscription.
    Profiler,
    /// Announces a task. It is reported as a [`Task`], and not as an entry.
    Task,
}

/// Whether the exit of a call is reported.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Eq, PartialEq)]
pub enum ExitSeen {
    /// The exit is not probed, so the call is drawn as an instant.
    Never,
    /// The exit is missed if an exception passes through the call, or if it jumps to a function with no exit probe.
    Usually,
    /// The exit is always reported.
    Always,
}

/// The entry of a thread into a probed function.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub struct Entry {
    /// When the function was entered.
    pub time: Time,
    /// The thread's id.
    pub tid: u32,
    /// The stack pointer. Stacks grow downwards.
    pub frame: u64,
    /// What the function means to the timeline.
    pub role: ProbeRole,
    /// The category of the call's slice.
    pub category: Category,
    /// The name of the call's slice.
    pub name: Name,
    /// The arguments that the probe read.
    pub args: Vec<Arg>,
    /// Whether an [`Exit`] will follow.
    pub exit: ExitSeen,
    /// The user chose this function as the marker of steps.
    pub ends_step: bool,
    /// The function is above the capture's level. It is probed only to learn where a step ends in the task queue.
    pub is_calibration: bool,
    /// The function's result is a status, with 0 for success.
    pub returns_status: bool,
    /// An id of the function's library. Two libraries may define the same function, and one may call the other.
    pub library: u32,
}

impl Entry {
    /// An entry of the framework that no probe reported, so it has no frame, arguments or library.
    pub fn unprobed(role: ProbeRole, name: Name, tid: u32, time: Time, exit: ExitSeen) -> Self {
        Self {
            time,
            tid,
            frame: 0,
            role,
            category: Category::Framework,
            name,
            args: Vec::new(),
            exit,
            ends_step: false,
            is_calibration: false,
            returns_status: false,
            library: 0,
        }
    }
}

/// The exit of a thread from a probed function.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug)]
pub struct Exit {
    /// When the function was left.
    pub time: Time,
    /// The thread's id.
    pub tid: u32,
    /// The stack pointer with which the function was entered.
    pub frame: u64,
    /// The return value. It is `None` if the function jumped to another, which has yet to run.
    pub result: Option<u64>,
}

/// MSPTI's record of a call on the host.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub struct Api {
    /// It is a call into the runtime, and not an operator's launch or a collective.
    pub is_runtime: bool,
    /// MSPTI's name for the call.
    pub name: Name,
    /// The thread's id.
    pub tid: u32,
    /// When the call began.
    pub start: Time,
    /// When the call ended.
    pub end: Time,
    /// The thread's latest correlation id when the call ended. A call that launched nothing repeats an earlier id.
    pub id: u64,
}

impl Api {
    /// Whether the call issues a collective.
    pub fn is_collective(&self) -> bool {
        !self.is_runtime && self.name.starts_with("hcom_")
    }

    /// Whether the call waits for a stream or the device, like [`ProbeRole::Drain`].
    pub fn is_drain(&self) -> bool {
        self.is_runtime
            && (self.name.starts_with("StreamSynchronize") || self.name.starts_with("DeviceSynchronize"))
    }

    /// Whether the call copies memory and waits for the copy.
    pub fn is_blocking_copy(&self) -> bool {
        self.is_runtime && vocabulary::BLOCKING_COPIES.contains(&self.name.as_str())
    }

    /// Whether the call runs a captured graph, like [`ProbeRole::Replay`].
    pub fn is_graph_replay(&self) -> bool {
        self.is_runtime && self.name.starts_with("ModelExecute")
    }
}

/// The runtime's announcement that it has put a kernel on a stream.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug)]
pub struct Task {
    /// When the kernel was announced.
    pub time: Time,
    /// The id of the launching thread.
    pub tid: u32,
    /// The device's id.
    pub device: u32,
    /// The stream's id.
    pub stream: u32,
    /// The runtime's hash of the kernel's name.
    pub name_hash: u64,
}

/// MSPTI's record of a kernel or a collective that ran on the device.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub struct Work {
    /// The kernel's symbol, or the collective's name.
    pub name: Name,
    /// The device's id.
    pub device: u32,
    /// The stream's id.
    pub stream: u32,
    /// When the work began.
    pub start: Time,
    /// When the work ended.
    pub end: Time,
    /// The correlation id of its launch.
    pub id: u64,
    /// Whether it is a kernel or a collective, with the details of each.
    pub kind: WorkKind,
}

impl Work {
    /// Whether the work is a kernel on the AI CPU.
    pub fn is_on_ai_cpu(&self) -> bool {
        matches!(&self.kind, WorkKind::Kernel { kernel_type } if kernel_type.as_str() == kernels::AI_CPU)
    }
}

/// The two kinds of [`Work`].
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub enum WorkKind {
    /// A kernel.
    Kernel {
        /// The kind of core that it ran on.
        kernel_type: Name,
    },
    /// A collective.
    Collective(Box<CollectiveDetails>),
}

/// What only a collective has. It is boxed, because all the kernels that wait for their step would grow by its size.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub struct CollectiveDetails {
    /// The name of its communicator.
    pub communicator: Name,
    /// The algorithm that HCCL chose.
    pub algorithm: Name,
    /// The `HcclDataType` of its elements.
    pub data_type: u32,
    /// The number of its elements.
    pub count: u64,
}

/// One edge of an mstx mark or range.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub struct Marker {
    /// The id that all edges of one marker share, on the host and on the device.
    pub id: u64,
    /// When the edge happened.
    pub time: Time,
    /// Which edge it is.
    pub edge: Edge,
    /// The thread or the stream that it is on.
    pub place: MarkerTrack,
    /// The marker's name. Only the first edge on the host has it.
    pub name: Name,
    /// The marker's mstx domain.
    pub domain: Name,
}

/// Which edge of a marker an event is.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Eq, PartialEq)]
pub enum Edge {
    /// A mark, which has no length.
    Instant,
    /// The start of a range.
    Start,
    /// The end of a range.
    End,
}

/// The thread or the stream that a marker is on.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug)]
pub enum MarkerTrack {
    /// The host thread with this id.
    Thread(u32),
    /// A stream on a device.
    Stream {
        /// The device's id.
        device: u32,
        /// The stream's id.
        id: u32,
    },
}

/// A number of events that a source dropped, at some time in a span.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug)]
pub struct Loss {
    /// The source that dropped them.
    pub source: LossSource,
    /// How many it dropped.
    pub count: u64,
    /// The start of the span.
    pub from: Time,
    /// The end of the span.
    pub to: Time,
}

/// The sources that can drop events.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum LossSource {
    /// The eBPF probes.
    Probes,
    /// The agent in the job, which forwards MSPTI's records.
    Agent,
}

impl LossSource {
    /// The name of the source in traces and in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Probes => "probes",
            Self::Agent => "agent",
        }
    }
}
