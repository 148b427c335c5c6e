//! What a capture says about itself: whose it is, how it ended and what it lacks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Notice, Time};

/// How a capture was made.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Provenance {
    pub tool_version: String,
    /// By the option's long name.
    pub options: BTreeMap<String, String>,
}

/// One traced process.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Rank {
    /// 0 for a process that names no rank.
    pub rank: u32,
    pub device: Option<u32>,
    pub host: String,
    pub pid: u32,
    /// The pid as the job sees it, which differs in a container.
    pub inner_pid: u32,
    /// By component, such as `CANN` or `torch`.
    pub versions: BTreeMap<String, String>,
    /// With `host`, it tells which ranks share a clock.
    pub boot_id: String,
    /// The job's variables name no rank, so the number comes from its communicators, or is 0.
    pub is_rank_inferred: bool,
    /// Its steps could not be lined up with the other ranks', and keep their own numbers.
    pub has_own_steps: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub world_size: Option<u32>,
    /// Those of [`Self::SETTINGS`] whose value is known. An empty one is not set.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub imported: Option<Imported>,
}

/// What another profiler's capture says of a rank, beside its slices.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Imported {
    pub is_gpu: bool,
    /// Its place in its pipeline.
    pub stage: Option<u32>,
    /// What the job uses each communicator for, such as `tp`.
    pub roles: BTreeMap<String, String>,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_reserved_bytes: Option<u64>,
    /// The lowest and the highest clock of the working AI Cores.
    pub megahertz: Option<(u32, u32)>,
}

impl Rank {
    /// The variables of a job that bear on its speed.
    pub const SETTINGS: [&str; 8] = [
        "ACLNN_CACHE_LIMIT",
        "ASCEND_GLOBAL_LOG_LEVEL",
        "ASCEND_LAUNCH_BLOCKING",
        "HCCL_ALGO",
        "HCCL_RDMA_SL",
        "HCCL_RDMA_TC",
        "HOST_CACHE_CAPACITY",
        "PYTORCH_NPU_ALLOC_CONF",
    ];

    pub fn is_gpu(&self) -> bool {
        self.imported.as_ref().is_some_and(|imported| imported.is_gpu)
    }

    pub fn title(&self) -> String {
        self.title_among(0)
    }

    /// Padded so that it sorts, as text, with those of the ranks up to `highest`.
    pub fn title_among(&self, highest: u32) -> String {
        let width = highest.to_string().len();
        let device = self
            .device
            .map(|device| format!("{}:{device}", if self.is_gpu() { "gpu" } else { "npu" }));
        let host = Some(self.host.clone()).filter(|host| !host.is_empty());
        let pid = (self.pid != 0).then(|| format!("pid {}", self.pid));
        [device, host, pid]
            .iter()
            .flatten()
            .fold(format!("rank {:width$}", self.rank), |all, part| {
                format!("{all} · {part}")
            })
    }
}

/// The end-of-capture record. A trace without one was cut off.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct CaptureOutcome {
    /// How many events each source dropped.
    pub lost: BTreeMap<String, u64>,
    pub notices: Vec<Notice>,
    pub overhead: Overhead,
    /// For a trace of several ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collectives: Option<CollectiveMatching>,
    /// For a trace of several hosts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub clocks: Vec<HostClock>,
}

/// How the collectives of several ranks fit together. Each is counted once, however many ranks have it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct CollectiveMatching {
    pub matched: u64,
    pub unmatched: u64,
    /// Its other members were not traced, or it lies at the edge of a timed window.
    pub alone: u64,
    /// Why the first of the unmatched is.
    pub example: Option<String>,
}

/// What was added to a host's times.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct HostClock {
    pub host: String,
    pub offset_ns: Time,
    pub error_ns: Option<Time>,
    pub basis: ClockBasis,
}

/// The surest first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ClockBasis {
    /// The trace is on this host's clock.
    Reference,
    Collectives,
    /// Round trips over the connection to the host.
    Connection,
    /// The host keeps its own clock.
    None,
}

/// What the capture is estimated to have cost the job during the window. MSPTI's own cost is not known.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Overhead {
    pub probe_hits: u64,
    /// Of the time of the thread that paid most for those hits.
    pub busiest_thread_share: f64,
    /// Hits and MSPTI's records, from the attach on.
    pub events: u64,
}

impl CaptureOutcome {
    /// Takes in the ending of a part of the trace. Notices that differ only in their ranks become one.
    pub fn merge(&mut self, part: Self) {
        for (source, count) in part.lost {
            let sum = self.lost.entry(source).or_default();
            *sum = sum.saturating_add(count);
        }
        let (ours, theirs) = (&mut self.overhead, part.overhead);
        ours.probe_hits = ours.probe_hits.saturating_add(theirs.probe_hits);
        ours.events = ours.events.saturating_add(theirs.events);
        ours.busiest_thread_share = ours.busiest_thread_share.max(theirs.busiest_thread_share);
        self.clocks.extend(part.clocks);
        for notice in part.notices {
            match self
                .notices
                .iter_mut()
                .find(|known| known.says_the_same_as(&notice))
            {
                Some(known) => {
                    known.ranks.extend(notice.ranks);
                    known.span = known
                        .span
                        .into_iter()
                        .chain(notice.span)
                        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
                }
                None => self.notices.push(notice),
            }
        }
    }

    pub fn is_complete(&self) -> bool {
        self.notices.iter().all(|notice| !notice.incomplete)
    }
}
