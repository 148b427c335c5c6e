//! What a look at a job sees.

use serde::{Deserialize, Serialize};

use super::process_group::ProcessGroup;
use super::{Frame, Name, Notice, Rank, Time};

/// Native frames in which a thread waits for the device or for other ranks.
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
const WAITING_LIBRARIES: [&str; 5] = [
    "libruntime.so",
    "libhccl.so",
    "libhcomm.so",
    "libascend_hal.so",
    "libacl_rt_impl.so",
];
pub const COLLECTIVES_FILE: &str = "/torch/distributed/distributed_c10d.py";

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct JobSnapshot {
    pub ranks: Vec<RankSnapshot>,
    /// The ranks that a host should have, and of which no process is left there.
    pub dead: Vec<(u32, String)>,
    pub notices: Vec<Notice>,
    /// Since the first look began.
    pub length: Time,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct RankSnapshot {
    pub rank: Rank,
    /// The one that trains is the first.
    pub threads: Vec<ThreadSnapshot>,
    /// Those of its data loader's processes that are fetching, if it waits for them.
    pub workers: Vec<ThreadSnapshot>,
    pub groups: Vec<ProcessGroup>,
    /// In this look, and in any so far, it issued or finished a collective, or launched work.
    pub is_advancing: bool,
    pub has_advanced: bool,
    /// Other threads or processes of its own compute, or it moves data.
    pub has_busy_helpers: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ThreadSnapshot {
    pub pid: u32,
    pub tid: u32,
    pub name: Name,
    pub state: char,
    pub blocked: Option<BlockedCall>,
    /// The innermost first.
    pub python: Vec<Frame>,
    pub native: Vec<Frame>,
    /// The rank that was given to the `send` or `recv` that it is in.
    pub peer: Option<u32>,
    /// The rest are known only for a thread that was watched.
    pub activity: ThreadActivity,
    /// The text of the innermost line that is the job's own.
    pub source: Option<String>,
    /// Its innermost line is the whole of a `while True:`.
    pub is_endless: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ThreadActivity {
    /// It was seen in several places, or computes between its sleeps.
    #[default]
    Moves,
    /// It runs, and was seen in one place.
    Spins,
    /// It is blocked in one place, and woke this often.
    Stays { wakeups: u64 },
}

impl ThreadSnapshot {
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }

    /// Whether it waits for the device, or for other ranks.
    pub fn is_waiting(&self) -> bool {
        let is_wait = |it: &Frame| {
            WAITING_FUNCTIONS.iter().any(|name| it.function.starts_with(name))
                || WAITING_LIBRARIES.contains(&&*it.file)
        };
        self.native.iter().any(is_wait) || self.collective().is_some()
    }

    /// The function of `torch.distributed` that it is in.
    pub fn collective(&self) -> Option<&Name> {
        self.python
            .iter()
            .take_while(|it| !it.is_users())
            .filter(|it| it.file.ends_with(COLLECTIVES_FILE))
            .last()
            .map(|it| &it.function)
    }

    pub fn is_in(&self, file: &str) -> bool {
        self.python.iter().any(|frame| frame.file.ends_with(file))
    }

    pub fn is_loading(&self) -> bool {
        self.is_in("/utils/data/dataloader.py")
    }

    /// The innermost Python frame that is the job's own, or else any; or the like among native ones.
    pub fn location(&self) -> Option<&Frame> {
        // A frame with no file only stands for some that could not be read.
        let is_own = |it: &&Frame| !it.file.is_empty() && !it.file.contains(".so") && &*it.function != "?";
        let native = || self.native.iter().find(is_own).or(self.native.first());
        self.python
            .iter()
            .find(|it| it.is_users())
            .or(self.python.first())
            .or_else(native)
    }

    /// Such as `is in read of /data/x`.
    pub fn doing(&self) -> String {
        let wants_gil = self
            .native
            .iter()
            .any(|it| ["take_gil", "PyEval_RestoreThread", "PyEval_AcquireThread"].contains(&&*it.function));
        let (call, kind) = self.blocked.as_ref().map(|it| (&it.call, it.kind)).unzip();
        let seconds = self
            .blocked
            .as_ref()
            .and_then(|it| it.timeout)
            .map(|it| it as f64 / 1e9)
            .filter(|it| *it >= 1.0);
        let limit = seconds
            .map(|it| format!(", for up to {it:.0} s"))
            .unwrap_or_default();
        let is_known = |it: &&Frame| WAITING_FUNCTIONS.iter().any(|name| it.function.starts_with(name));
        let waits_in = self
            .collective()
            .or(self.native.iter().find(is_known).map(|it| &it.function));
        match (self.state, call, kind) {
            ('T', ..) => "is stopped by a signal".into(),
            ('t', ..) => "is stopped by a debugger".into(),
            _ if self.is_waiting() => {
                waits_in.map_or("waits for the device".into(), |it| format!("waits in {it}"))
            }
            (_, None, _) => "is running".into(),
            _ if wants_gil => "waits for the GIL".into(),
            ('D', Some(call), _) => format!("is in uninterruptible I/O, in {call}"),
            (_, Some(call), Some(WaitKind::Sleep)) => format!("sleeps in {call}{limit}"),
            (_, Some(call), Some(WaitKind::Lock)) => format!("waits on a lock, in {call}{limit}"),
            (_, Some(call), Some(WaitKind::Io)) => format!("waits for I/O, in {call}{limit}"),
            (_, Some(call), Some(WaitKind::Child)) => format!("waits for a child process, in {call}"),
            (_, Some(call), _) => format!("is in {call}"),
        }
    }

    /// A running thread's native frames differ from instant to instant.
    pub fn is_where(&self, other: &Self) -> bool {
        let are_blocked = self.blocked.is_some() && other.blocked.is_some();
        self.python == other.python
            && self.is_stopped() == other.is_stopped()
            && (!are_blocked || self.native == other.native)
    }

    /// Makes its conduct that of both looks.
    fn follow(&mut self, earlier: &Self) {
        self.activity = match (earlier.activity, self.activity) {
            (ThreadActivity::Stays { wakeups: before }, ThreadActivity::Stays { wakeups })
                if self.is_where(earlier) =>
            {
                ThreadActivity::Stays {
                    wakeups: before + wakeups,
                }
            }
            _ if !self.is_where(earlier) && !self.is_endless => ThreadActivity::Moves,
            (_, conduct) => conduct,
        };
    }
}

impl RankSnapshot {
    pub fn lead(&self) -> &ThreadSnapshot {
        &self.threads[0]
    }

    /// What it does, and where.
    pub fn doing(&self) -> String {
        let at = |it: &ThreadSnapshot| {
            it.location()
                .map(|frame| format!(", at {frame}"))
                .unwrap_or_default()
        };
        let lead = self.lead();
        match (lead.is_loading(), self.workers.first()) {
            (true, Some(worker)) => {
                format!(
                    "waits for its data loader, whose worker (pid {}) {}{}",
                    worker.pid,
                    worker.doing(),
                    at(worker)
                )
            }
            (true, None) => format!("is in its data loader, and {}{}", lead.doing(), at(lead)),
            _ if lead.is_endless => format!("is in an endless loop{}", at(lead)),
            _ => lead.doing() + &at(lead),
        }
    }
}

impl JobSnapshot {
    pub fn merge(&mut self, other: Self) {
        self.ranks.extend(other.ranks);
        self.dead.extend(other.dead);
        self.notices.extend(other.notices);
        self.ranks.sort_by_key(|it| (it.rank.rank, it.rank.pid));
    }

    /// The same, with what an earlier look adds.
    pub fn after(mut self, earlier: &Self) -> Self {
        for sight in &mut self.ranks {
            let Some(before) = earlier.ranks.iter().find(|it| it.rank == sight.rank) else {
                continue;
            };
            sight.is_advancing |= super::process_group::has_advanced(&before.groups, &sight.groups);
            sight.has_advanced = sight.is_advancing || before.has_advanced;
            sight.threads[0].follow(before.lead());
            for worker in &mut sight.workers {
                if let Some(same) = before.workers.iter().find(|it| it.pid == worker.pid) {
                    worker.follow(same);
                }
            }
        }
        self
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    Sleep,
    Lock,
    Io,
    Child,
    Other,
}

/// A call, as people would want it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct BlockedCall {
    pub kind: WaitKind,
    /// Such as `read of /data/shard-0412.bin`.
    pub call: String,
    /// The longest that it may still take, if it has a time-out.
    #[serde(rename = "timeout_ns")]
    pub timeout: Option<Time>,
}
