//! The snapshot of one thread.

use serde::{Deserialize, Serialize};

use crate::model::frame::Frame;
use crate::model::language::{phrase, tr};
use crate::model::name::Name;
use crate::model::time::{SECOND, Time};

/// The prefixes of the native functions in which a thread waits for the device or for other ranks.
const WAITING_FUNCTIONS: [&str; 16] = [
    "aclrtSynchronize",
    "aclrtMemcpy",
    "rtStreamSynchronize",
    "rtDeviceSynchronize",
    "rtEventSynchronize",
    "Hccl",
    "c10d::Work::wait",
    "c10d::ProcessGroupGloo::",
    "c10d::Reducer::finalize_backward",
    "c10d::TCPStore::",
    "c10d_npu::ProcessGroupHCCL::",
    "c10_npu::npuSynchronizeDevice",
    "c10_npu::NPUStream::synchronize",
    "c10_npu::NPUEvent::synchronize",
    "c10_npu::Repository::MakeSureQueueEmpty",
    "c10_npu::Repository::Enqueue",
];
/// The libraries in which any function counts as such a wait.
const WAITING_LIBRARIES: [&str; 5] = [
    "libruntime.so",
    "libhccl.so",
    "libhcomm.so",
    "libascend_hal.so",
    "libacl_rt_impl.so",
];
/// The functions in which a thread waits for Python's global interpreter lock.
const GIL_FUNCTIONS: [&str; 3] = ["take_gil", "PyEval_RestoreThread", "PyEval_AcquireThread"];
/// The end of the path of the Python file that has torch's collectives.
pub const COLLECTIVES_FILE: &str = "/torch/distributed/distributed_c10d.py";
const DATA_LOADER_FILE: &str = "/utils/data/dataloader.py";

/// The stacks and the state of one thread.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ThreadSnapshot {
    /// The id of the thread's process.
    pub pid: u32,
    /// The thread's id.
    pub tid: u32,
    /// The thread's name.
    pub name: Name,
    /// The letter of its state in `/proc`, such as `R`, `S` or `D`.
    pub state: char,
    /// The system call that it is blocked in.
    pub blocked: Option<BlockedCall>,
    /// Its Python stack, with the innermost frame first.
    pub python: Vec<Frame>,
    /// Its native stack, with the innermost frame first.
    pub native: Vec<Frame>,
    /// The rank that was passed to the `send` or `recv` that it is in.
    pub peer: Option<u32>,
    /// What its place in the code means, if its process is part of an engine and the place is known.
    pub engine_state: Option<EngineState>,
    /// How it behaved over time. This field and the next two are known only for a thread that was watched.
    pub activity: ThreadActivity,
    /// The text of the innermost line of the job's own code.
    pub source: Option<String>,
    /// Its innermost line is the whole body of a `while True:`.
    pub is_endless: bool,
}

/// What a thread of an engine's process does.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineState {
    /// It waits for work.
    Idle,
    /// It is in a loop that looks for work. That may include collectives.
    Polling,
    /// It has work.
    Working,
    /// It waits for another process, and not in a collective of torch.
    Waiting,
}

/// How a thread behaved while it was watched.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ThreadActivity {
    /// The thread was seen at several locations, or it computes between its sleeps.
    #[default]
    Moves,
    /// The thread runs, but was seen at only one location.
    Spins,
    /// The thread is blocked at one location.
    Stays {
        /// How often it woke up there.
        wakeups: u64,
    },
}

/// The system call that a thread is blocked in.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct BlockedCall {
    /// What the call waits for.
    pub kind: WaitKind,
    /// The call as people read it, such as `read of /data/shard-0412.bin`.
    pub call: String,
    /// The longest that the call may still take, if it has a time-out.
    #[serde(rename = "timeout_ns")]
    pub timeout: Option<Time>,
}

/// What a blocked system call waits for.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    /// For time to pass.
    Sleep,
    /// For a lock or a condition variable.
    Lock,
    /// For a file, a pipe or a socket.
    Io,
    /// For a child process to exit.
    Child,
    /// For anything else.
    Other,
}

fn is_waiting_function(frame: &Frame) -> bool {
    WAITING_FUNCTIONS
        .iter()
        .any(|prefix| frame.function.starts_with(prefix))
}

impl ThreadSnapshot {
    /// Whether a signal or a debugger has stopped the thread.
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }

    /// Whether the thread waits for the device or for other ranks.
    pub fn is_waiting(&self) -> bool {
        self.engine_state == Some(EngineState::Waiting) || self.waits_for_device_or_group()
    }

    /// Like [`Self::is_waiting`], but a wait on an engine's own queue does not count.
    pub fn waits_for_device_or_group(&self) -> bool {
        let is_wait =
            |frame: &Frame| is_waiting_function(frame) || WAITING_LIBRARIES.contains(&frame.file.as_str());
        self.native.iter().any(is_wait) || self.collective().is_some()
    }

    /// The function of `torch.distributed` that the job's own code has called, if the thread is in one.
    pub fn collective(&self) -> Option<&Name> {
        self.python
            .iter()
            .take_while(|frame| !frame.is_user_code())
            .filter(|frame| frame.file.ends_with(COLLECTIVES_FILE))
            .last()
            .map(|frame| &frame.function)
    }

    /// Whether the path of any Python frame's file ends with `file`.
    pub fn is_in(&self, file: &str) -> bool {
        self.python.iter().any(|frame| frame.file.ends_with(file))
    }

    /// Whether the thread is in torch's data loader.
    pub fn is_loading(&self) -> bool {
        self.is_in(DATA_LOADER_FILE)
    }

    /// The frame that best says where the thread is.
    ///
    /// Python frames are preferred to native ones. Within each, the innermost frame of the job's own code is preferred
    /// to the innermost of all.
    pub fn location(&self) -> Option<&Frame> {
        // A frame with no file is a placeholder for frames that could not be read.
        let is_in_executable = |frame: &&Frame| {
            !frame.file.is_empty() && !frame.file.contains(".so") && frame.function.as_str() != "?"
        };
        self.python
            .iter()
            .find(|frame| frame.is_user_code())
            .or(self.python.first())
            .or_else(|| self.native.iter().find(is_in_executable))
            .or(self.native.first())
    }

    /// What the thread does, as the rest of a sentence about it, such as `is in read of /data/x`.
    pub fn description(&self) -> String {
        match (self.state, &self.blocked) {
            ('T', _) => phrase("is stopped by a signal").into(),
            ('t', _) => phrase("is stopped by a debugger").into(),
            _ if self.engine_state == Some(EngineState::Idle) => phrase("waits for work").into(),
            _ if self.waits_for_device_or_group() => match self.waiting_function() {
                Some(function) => tr!("waits in {function}", function),
                None => phrase("waits for the device").into(),
            },
            _ if self.is_waiting() => phrase("waits for another process").into(),
            (_, None) => phrase("is running").into(),
            _ if self.waits_for_gil() => phrase("waits for the GIL").into(),
            ('D', Some(blocked)) => tr!("is in uninterruptible I/O, in {call}", call = blocked.call),
            (_, Some(blocked)) => blocked.description(),
        }
    }

    fn waiting_function(&self) -> Option<&Name> {
        let native = self.native.iter().find(|frame| is_waiting_function(frame));
        self.collective().or(native.map(|frame| &frame.function))
    }

    fn waits_for_gil(&self) -> bool {
        self.native
            .iter()
            .any(|frame| GIL_FUNCTIONS.contains(&frame.function.as_str()))
    }

    /// Whether two snapshots show the same location in the code.
    ///
    /// Native stacks are compared only if both are blocked, because that of a running thread changes all the time.
    pub fn is_at_same_location(&self, other: &Self) -> bool {
        let are_blocked = self.blocked.is_some() && other.blocked.is_some();
        self.python == other.python
            && self.is_stopped() == other.is_stopped()
            && (!are_blocked || self.native == other.native)
    }

    /// Updates `activity` to cover the thread's previous snapshot too.
    pub(super) fn compare_with(&mut self, earlier: &Self) {
        if !self.is_at_same_location(earlier) {
            if !self.is_endless {
                self.activity = ThreadActivity::Moves;
            }
        } else if let ThreadActivity::Stays { wakeups } = &mut self.activity
            && let ThreadActivity::Stays {
                wakeups: earlier_wakeups,
            } = earlier.activity
        {
            *wakeups += earlier_wakeups;
        }
    }
}

impl BlockedCall {
    fn description(&self) -> String {
        let call = &self.call;
        let limit = match self.timeout {
            Some(timeout) if timeout >= SECOND => {
                tr!(
                    ", for up to {number} s",
                    number = format_args!("{:.0}", timeout as f64 / SECOND as f64)
                )
            }
            _ => String::new(),
        };
        match self.kind {
            WaitKind::Sleep => tr!("sleeps in {call}{limit}", call, limit),
            WaitKind::Lock => tr!("waits on a lock, in {call}{limit}", call, limit),
            WaitKind::Io => tr!("waits for I/O, in {call}{limit}", call, limit),
            WaitKind::Child => tr!("waits for a child process, in {call}", call),
            WaitKind::Other => tr!("is in {call}", call),
        }
    }
}
