//! What the live sources report, already on the capture's one clock.
//!
//! Entries and exits come in the order in which they happened. MSPTI's records come late and in any order,
//! but never before the entries and exits that precede them.

use serde::Deserialize;

use super::{Arg, Category, Name, Time};

#[derive(Clone, Debug)]
pub enum Event {
    /// Comes before the thread's first other event.
    ThreadName {
        tid: u32,
        name: Name,
    },
    Entry(Entry),
    Exit(Exit),
    Api(Api),
    Task(Task),
    Work(Work),
    Marker(Marker),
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
                place: Place::Thread(tid),
                ..
            }) => Some(*tid),
            _ => None,
        }
    }
}

/// What a probed function means to the timeline, beyond being a slice.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Call,
    /// Opens a framework range, named by its text.
    RangeOpen,
    /// Closes the thread's innermost framework range.
    RangeClose,
    MarkerOpen,
    MarkerClose,
    /// Starts a backward pass.
    Backward,
    /// A loss scaler is at work, and is no slice. The step ends, whether or not it lets the optimizer run.
    Scaler,
    /// A step has ended in which the optimizer did not run.
    #[serde(skip)]
    Skip,
    /// MindSpore starts a backward pass, runs a graph, or runs a function that `jit` has compiled.
    Gradient,
    Graph,
    Jit,
    /// Names the thread's next `Enqueue` or `Operator`, and is no slice itself.
    NameNext,
    /// Puts an operator or a collective in the framework's task queue.
    Enqueue,
    /// Gives its arguments to the collectives that the thread enqueues next.
    Sequence,
    /// The same, and stands for the enqueue where that cannot be probed.
    SequenceAndEnqueue,
    /// Runs an operator that was enqueued.
    Operator,
    /// Issues a collective that was enqueued.
    Collective,
    /// The collectives that the thread issues between these two are launched by the second.
    GroupStart,
    GroupEnd,
    Launch,
    /// Runs a captured graph, whose kernels have no launches of their own.
    Replay,
    /// Waits for a stream or the device. The framework empties its task queue before it does so.
    Drain,
    /// Starts a profiler that cannot share the device with our MSPTI subscription.
    Profiler,
    /// Announces a task, and gives a [`Task`] in place of an entry.
    Task,
}

/// Whether a call's exit is reported.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ExitSeen {
    /// It is drawn as an instant.
    Never,
    /// Unless an exception passes through it, or it jumps to a function whose exits are not probed.
    Usually,
    Always,
}

/// A probed function was entered.
#[derive(Clone, Debug)]
pub struct Entry {
    pub time: Time,
    pub tid: u32,
    /// The stack pointer. Stacks grow downwards.
    pub frame: u64,
    pub role: Role,
    pub category: Category,
    pub name: Name,
    pub args: Vec<Arg>,
    pub exit: ExitSeen,
    /// The user chose this function as the marker of steps.
    pub ends_step: bool,
    /// It is above the capture's level, and probed only to learn where a step ends in the task queue.
    pub is_calibration: bool,
    /// Whether its result is a status, with 0 for success.
    pub returns_status: bool,
    /// Tells apart the libraries that define the same function, of which one calls the other.
    pub library: u32,
}

impl Entry {
    /// An entry of the framework that no probe reported, so it has no frame, arguments or library.
    pub fn unprobed(role: Role, name: Name, tid: u32, time: Time, exit: ExitSeen) -> Self {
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

/// A thread left the function that it entered with this stack pointer.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub time: Time,
    pub tid: u32,
    pub frame: u64,
    /// `None` for a jump to another function, which has yet to run.
    pub result: Option<u64>,
}

/// MSPTI's record of a host call.
#[derive(Clone, Debug)]
pub struct Api {
    /// A call into the runtime, as opposed to an operator's launch or a collective.
    pub is_runtime: bool,
    pub name: Name,
    pub tid: u32,
    pub start: Time,
    pub end: Time,
    /// The thread's latest correlation id when the call ended: a call that launched nothing repeats one.
    pub id: u64,
}

impl Api {
    pub fn is_collective(&self) -> bool {
        !self.is_runtime && self.name.starts_with("hcom_")
    }

    /// As [`Role::Drain`].
    pub fn is_drain(&self) -> bool {
        self.is_runtime
            && (self.name.starts_with("StreamSynchronize") || self.name.starts_with("DeviceSynchronize"))
    }

    pub fn is_blocking_copy(&self) -> bool {
        self.is_runtime && super::vocabulary::BLOCKING_COPIES.contains(&&*self.name)
    }

    pub fn is_graph_replay(&self) -> bool {
        self.is_runtime && self.name.starts_with("ModelExecute")
    }
}

/// The runtime has put a kernel on a stream.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub time: Time,
    pub tid: u32,
    pub device: u32,
    pub stream: u32,
    pub name_hash: u64,
}

/// Something that ran on the device.
#[derive(Clone, Debug)]
pub struct Work {
    pub name: Name,
    pub device: u32,
    pub stream: u32,
    pub start: Time,
    pub end: Time,
    pub id: u64,
    pub kind: WorkKind,
}

impl Work {
    pub fn is_on_ai_cpu(&self) -> bool {
        matches!(&self.kind, WorkKind::Kernel { kernel_type } if &**kernel_type == super::kernels::AI_CPU)
    }
}

#[derive(Clone, Debug)]
pub enum WorkKind {
    Kernel {
        kernel_type: Name,
    },
    Collective {
        communicator: Name,
        algorithm: Name,
        data_type: u32,
        count: u64,
    },
}

/// One edge of an mstx mark or range. Only the host's first edge has the name.
#[derive(Clone, Debug)]
pub struct Marker {
    pub id: u64,
    pub time: Time,
    pub edge: Edge,
    pub place: Place,
    pub name: Name,
    pub domain: Name,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Edge {
    Instant,
    Start,
    End,
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Thread(u32),
    Stream { device: u32, id: u32 },
}

/// A source dropped events at some time in a span.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub source: Source,
    pub count: u64,
    pub from: Time,
    pub to: Time,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Source {
    Probes,
    Agent,
}

impl Source {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Probes => "probes",
            Self::Agent => "agent",
        }
    }
}
