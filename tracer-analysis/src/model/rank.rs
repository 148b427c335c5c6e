//! The description of a traced process.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::chip::Chip;
use super::layout::Layout;
use super::role::{Role, World};
use super::time::Time;

/// One traced process: which rank of the job it is, and where it runs.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Rank {
    /// The global rank. It is 0 for a process that names no rank.
    pub rank: u32,
    /// The id of the device that the process uses.
    pub device: Option<u32>,
    /// The name of the host.
    pub host: String,
    /// The pid as the host sees it.
    pub pid: u32,
    /// The pid as the job sees it, which differs in a container.
    pub inner_pid: u32,
    /// The version of each component, such as `CANN` or `torch`.
    pub versions: BTreeMap<String, String>,
    /// The kernel's boot id. Ranks share a clock if they have the same `host` and `boot_id`.
    pub boot_id: String,
    /// The job's variables name no rank, so the number comes from its communicators, or is 0.
    pub is_rank_inferred: bool,
    /// Its steps could not be aligned with those of the other ranks, and keep their own numbers.
    pub has_own_steps: bool,
    /// Its steps are those of reinforcement learning: each ends after an update, however many optimizer steps that has.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_rl_steps: bool,
    /// The number of ranks in the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub world_size: Option<u32>,
    /// The variables of [`Self::SETTINGS`] whose value is known. An empty value means that the variable is not set.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
    /// The chip of its device.
    #[serde(skip_serializing_if = "Chip::is_unknown")]
    pub chip: Chip,
    /// Its role, if it is a worker of a known engine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
    /// The inference engine whose steps are the rank's steps, such as `vllm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serving_engine: Option<String>,
    /// Further facts, if the rank comes from another profiler's capture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub imported: Option<ImportedDetails>,
}

/// What another profiler's capture says about a rank, apart from its slices.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ImportedDetails {
    /// The rank ran on a GPU, and not on an NPU.
    pub is_gpu: bool,
    /// The rank's stage in its pipeline.
    pub stage: Option<u32>,
    /// What the job uses each communicator for, such as `tp`.
    pub roles: BTreeMap<String, String>,
    /// The global ranks of each communicator's members, in the communicator's own order.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub members: BTreeMap<String, Vec<u32>>,
    /// The most device memory that tensors used.
    pub peak_allocated_bytes: Option<u64>,
    /// The most device memory that the allocator held.
    pub peak_reserved_bytes: Option<u64>,
    /// The lowest and the highest frequency of the AI Cores while they worked.
    pub megahertz: Option<(u32, u32)>,
    /// The degrees of parallelism that the trainer's arguments state.
    #[serde(skip_serializing_if = "Layout::is_unknown")]
    pub layout: Layout,
    /// The traffic that the profiler measured on the rank's links.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<MeasuredLink>,
    /// The columns of the kernel table whose cells each kernel keeps for an export.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub table_columns: Vec<String>,
    /// It is set if the rank is known only from msprof-analyze's summary, which has no kernels.
    #[serde(skip)]
    pub totals: Option<ClusterTotals>,
}

/// What msprof-analyze's summary has about a rank, apart from the times of its steps.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterTotals {
    /// What the rank sent to others.
    pub links: Vec<LinkTotal>,
}

/// All that one rank sent to another in a mean step, over one kind of link.
#[derive(Clone, Debug, PartialEq)]
pub struct LinkTotal {
    /// The receiver's rank.
    pub to: u32,
    /// The kind of link, such as `HCCS` or `RDMA`.
    pub transport: String,
    /// How much was sent.
    pub bytes: u64,
    /// How long the data moved.
    pub transit: Time,
}

/// The traffic between two members of a communicator.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct MeasuredLink {
    /// The communicator's name.
    pub communicator: String,
    /// The position of the sender in the communicator.
    pub from: u32,
    /// The position of the receiver. It equals `from` for copies within the device.
    pub to: u32,
    /// The bytes in a mean step.
    pub bytes: u64,
}

impl Rank {
    /// The environment variables that affect a job's speed.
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

    /// Adds what another imported capture of the same process says about it.
    pub(crate) fn absorb(&mut self, other: &Self) {
        self.device = self.device.or(other.device);
        self.world_size = self.world_size.or(other.world_size);
        if let Some((own, other)) = self.imported.as_mut().zip(other.imported.as_ref()) {
            own.stage = own.stage.or(other.stage);
            if own.table_columns.is_empty() {
                own.table_columns.clone_from(&other.table_columns);
            }
            own.roles.extend(other.roles.clone());
            own.members.extend(other.members.clone());
            own.peak_allocated_bytes = own.peak_allocated_bytes.max(other.peak_allocated_bytes);
            own.peak_reserved_bytes = own.peak_reserved_bytes.max(other.peak_reserved_bytes);
            let rates = own.megahertz.into_iter().chain(other.megahertz);
            own.megahertz = rates.reduce(|first, second| (first.0.min(second.0), first.1.max(second.1)));
        }
    }

    /// Whether the rank is a worker of a server.
    pub fn is_server(&self) -> bool {
        self.role.as_ref().is_some_and(|role| role.is_server)
    }

    /// What msprof-analyze's summary says, if the rank is known from nothing else.
    pub fn cluster_totals(&self) -> Option<&ClusterTotals> {
        self.imported.as_ref()?.totals.as_ref()
    }

    /// Whether the rank ran on a GPU.
    pub fn is_gpu(&self) -> bool {
        self.imported.as_ref().is_some_and(|imported| imported.is_gpu)
    }

    /// The rank's title in a timeline, such as `rank 3 · npu:3 · node1 · pid 4121`.
    pub fn title(&self) -> String {
        self.title_among(0)
    }

    /// The ranks of the job that are in this one's world. The range is empty if the world's size is not known.
    pub fn ranks_of_world(&self) -> Range<u32> {
        let Some(World { rank, size, .. }) = self.role.as_ref().map(|role| &role.world) else {
            return 0..self.world_size.unwrap_or(0);
        };
        let first = self.rank.saturating_sub(rank.unwrap_or(self.rank));
        first..first.saturating_add(size.unwrap_or(0))
    }

    /// The title, padded so that the titles of the ranks up to `highest` sort correctly as text.
    pub fn title_among(&self, highest: u32) -> String {
        let width = highest.to_string().len();
        let mut parts = vec![format!("rank {:width$}", self.rank)];
        if let Some(device) = self.device {
            let device_type = if self.is_gpu() { "gpu" } else { "npu" };
            parts.push(format!("{device_type}:{device}"));
        }
        if !self.host.is_empty() {
            parts.push(self.host.clone());
        }
        if self.pid != 0 {
            parts.push(format!("pid {}", self.pid));
        }
        parts.join(" · ")
    }
}
