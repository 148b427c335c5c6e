//! A sign of trouble in a log.

use serde::{Deserialize, Serialize};

use super::exit_status::ExitStatus;
use crate::model::frame::Frame;
use crate::model::name::Name;

/// Seconds on one host's wall clock, in that host's time zone. Two hosts' times cannot be compared as they are.
pub type LogTime = i64;

/// One line of a log.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct LogLine {
    /// The file's path. A member of an archive has the archive's path in front.
    pub file: Name,
    /// The line's number, from 1.
    pub line: u64,
    /// The line without its colour codes. Of a long line, it is only a part.
    pub text: Name,
}

/// An event, and the lines that show it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Symptom {
    /// What happened.
    pub event: Event,
    /// The line that reports it.
    pub line: LogLine,
    /// A further line, which names the peer or the Python frame.
    pub detail: Option<LogLine>,
    /// When it happened, if the line says so.
    pub time: Option<LogTime>,
    /// The console shows that the job made further steps afterwards.
    pub is_outlived: bool,
}

/// What a line reports about its process.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Event {
    /// An error of the process itself, whose meaning is known.
    Fault {
        /// The kind of error.
        cause: Cause,
        /// The rest of a sentence about the process, such as `had an exception in a vector core`.
        meaning: Name,
        /// No process goes on after this error.
        is_fatal: bool,
        /// The figures of an out-of-memory message.
        allocator: Option<Box<AllocatorState>>,
    },
    /// A Python exception.
    Exception(Box<Exception>),
    /// The process gave up waiting for others.
    Wait(Box<Wait>),
    /// HCCL's heartbeat reports another device.
    Heartbeat {
        /// The device that is reported.
        accused: Peer,
        /// It no longer answers. Otherwise it answers, but is stuck or has an error.
        is_lost: bool,
    },
    /// HCCL found that a peer calls a collective with other arguments. This is the process's own argument.
    Mismatch(Name),
    /// The process ended, as its launcher or its shell saw it.
    Exit(ExitStatus),
    /// The launcher told the process to end, because another had failed.
    StoppedByLauncher,
    /// The process only passes on the failure of a process under it.
    Relay,
    /// An error whose meaning is not known. Healthy jobs log such errors too.
    OtherError,
}

/// Why a job died. JSON holds these names in snake case, so a variant is never renamed.
/// Each has a row in docs/dead-jobs.md.
///
/// A cause earlier in the list is taken to explain a later one, if ranks have different causes.
#[derive(
    Clone,
    Copy,
    Debug,
    Deserialize,
    Eq,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    strum::Display,
    strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    /// The device's memory has a hardware fault.
    DeviceMemoryError,
    /// The device or the whole host no longer answers.
    DeviceLost,
    /// The host, or the job's cgroup, ran out of memory.
    HostOutOfMemory,
    /// The device ran out of memory.
    DeviceOutOfMemory,
    /// A kernel failed on an AI Core or a vector core.
    AiCoreError,
    /// A kernel failed on the AI CPU.
    AiCpuError,
    /// A device, a port or a setting was not usable when the job started.
    SetUpError,
    /// Python code raised an exception.
    PythonException,
    /// A signal ended the process.
    Signal,
    /// The process exited with an error, and no log says why.
    Exit,
    /// A link between devices failed.
    LinkError,
    /// A copy between devices failed.
    CopyError,
    /// Ranks called different collectives, or one collective with different arguments.
    CollectiveMismatch,
    /// Ranks waited for each other.
    WaitCycle,
    /// A rank did not reach a collective in time.
    NeverArrived,
    /// A wait timed out, and the logs do not show why.
    Timeout,
    /// A user or the scheduler ended the job.
    Stopped,
    /// CANN logged an error whose meaning is not known.
    OtherError,
}

/// The last line of a Python traceback.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Exception {
    /// The type and the first line of the message.
    pub text: Name,
    /// The innermost frame in the job's own code, or else the innermost frame.
    pub location: Option<Frame>,
    /// The exception is known to have ended the process.
    pub is_uncaught: bool,
    /// The traceback starts in the program's main module, as that of an uncaught exception does.
    pub is_from_main: bool,
}

/// A wait that timed out or broke off.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Wait {
    /// What the process was doing.
    pub stage: Stage,
    /// Whom it waited for. It is empty if the log does not say.
    pub peers: Vec<Peer>,
    /// The ranks that had connected to the root of a new communicator. It waited for all others.
    pub connected: Vec<u32>,
    /// The communicator.
    pub group: Option<Name>,
    /// HCCL's tag, which holds the operation and the communicator.
    pub tag: Option<Name>,
    /// The collective, such as `AllReduce`.
    pub operation: Option<Name>,
    /// How many collectives of the communicator the process had started.
    pub index: Option<u64>,
    /// The collective's number of elements.
    pub count: Option<u64>,
    /// The Python line that called the collective.
    pub location: Option<Frame>,
}

/// What a process was doing when it gave up.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Stage {
    /// As the root of a new communicator, it waited for the members to connect.
    Gathering,
    /// As a member of a new communicator, it waited for the root.
    Joining,
    /// It set up a link.
    Linking,
    /// RDMA gave up sending.
    Sending,
    /// A copy to or from a peer failed.
    Copying,
    /// A collective timed out.
    Collective,
    /// A peer closed its connection.
    Disconnected,
    /// It waited for its device, or a call into the communication library failed.
    #[default]
    Unknown,
}

/// Another rank, as a log names it.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub enum Peer {
    /// A rank within the communicator of the wait.
    Rank(u32),
    /// The address of a device or of a host, and perhaps the rank within the communicator.
    Address(Name, Option<u32>),
    /// The address of a host, and a physical id. Without an address, it is the process's own host.
    Device(Option<Name>, u32),
}

/// The figures of torch_npu's out-of-memory message, in bytes.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct AllocatorState {
    /// The request that failed.
    pub requested: u64,
    /// The device's memory.
    pub total: Option<u64>,
    /// What live tensors use.
    pub allocated: Option<u64>,
    /// That, and what is freed but still held for another stream.
    pub active: Option<u64>,
    /// What the device has free.
    pub free: Option<u64>,
    /// The limit that `set_per_process_memory_fraction` has set.
    pub allowed: Option<u64>,
    /// What the caching allocator holds.
    pub reserved: Option<u64>,
}

impl Event {
    /// A fault without figures.
    pub fn fault(cause: Cause, meaning: impl Into<Name>, is_fatal: bool) -> Self {
        Self::Fault {
            cause,
            meaning: meaning.into(),
            is_fatal,
            allocator: None,
        }
    }

    /// A wait of which only this much is known.
    pub fn wait(stage: Stage, peers: impl IntoIterator<Item = Peer>) -> Self {
        Self::Wait(Box::new(Wait {
            stage,
            peers: peers.into_iter().collect(),
            ..Wait::default()
        }))
    }
}

impl Symptom {
    /// The wait that it reports, if it reports one.
    pub fn wait(&self) -> Option<&Wait> {
        match &self.event {
            Event::Wait(wait) => Some(wait),
            _ => None,
        }
    }

    /// The exception that it reports, if it reports one.
    pub fn exception(&self) -> Option<&Exception> {
        match &self.event {
            Event::Exception(exception) => Some(exception),
            _ => None,
        }
    }

    /// The cause of the fault that it reports, if it reports one.
    pub fn cause(&self) -> Option<Cause> {
        match self.event {
            Event::Fault { cause, .. } => Some(cause),
            _ => None,
        }
    }

    /// Its lines, in the order of the file.
    pub fn lines(&self) -> Vec<LogLine> {
        let mut lines: Vec<LogLine> = [&self.line].into_iter().chain(&self.detail).cloned().collect();
        lines.sort_by_key(|line| line.line);
        lines
    }
}

impl Peer {
    /// The host's address and the physical id in `SERVER/DEVICE`, or a plain address.
    pub fn of_location(location: &str) -> Self {
        let device = location.rsplit_once('/');
        match device.and_then(|(server, device)| Some((server, device.parse().ok()?))) {
            Some((server, device)) => Self::Device(Some(server.into()), device),
            None => Self::Address(location.into(), None),
        }
    }
}
