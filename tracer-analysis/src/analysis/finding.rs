//! Findings: the problems that a report names.

use std::cmp::Reverse;

use serde::Serialize;

use super::microseconds::microseconds;
use super::statistics::share;
use crate::model::{Name, RangeSet, Time};

/// One problem in a capture, with its cost, the evidence for it, and advice.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// The kind, for programs.
    pub kind: FindingKind,
    /// The rank on which it costs most. The cost and the evidence are those of this rank.
    pub rank: Option<u32>,
    /// All ranks that show it.
    pub ranks: Vec<u32>,
    /// Those of them on which it costs less than half as much as on `rank`.
    #[serde(skip)]
    pub mild_ranks: Vec<u32>,
    /// Why its ranks are late. A slow rank, uneven stages and a moving straggler have a cause.
    pub cause: Option<Cause>,
    /// The time that it costs in a typical step, or in the whole capture if that has no steps. It may be unknown.
    #[serde(rename = "cost_us", serialize_with = "microseconds")]
    pub cost: Option<Time>,
    /// The cost as a share of that step's time.
    pub share: Option<f64>,
    /// The problem, as one line with no full stop.
    pub text: String,
    /// What in the capture shows the problem, in whole sentences.
    pub evidence: String,
    /// What the user can do, in whole sentences.
    pub advice: String,
    /// The line of Python that the evidence names.
    #[serde(skip)]
    pub line: Option<Name>,
}

/// Why a slow rank is slow.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The rank's device takes longer for the same kernels.
    Device,
    /// The rank's host launches work late, for a reason that is none of the others.
    Host,
    /// The rank waits for its data loader.
    DataLoading,
    /// Python collects garbage.
    GarbageCollection,
    /// The rank's network link moves data slowly.
    Link,
    /// The rank has more kernels, or larger inputs.
    UnevenWork,
    /// The rank's copies between host and device take longer.
    Copies,
}

/// The kinds of finding. JSON holds their names in snake case, so a variant is never renamed.
///
/// docs/report.md gives the threshold of each. If one rule finds two kinds at the same cost, they are reported in the
/// order of this list.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    // Found by comparing ranks.
    /// The other ranks wait for the same ranks. The finding's [`Cause`] says why.
    SlowRank,
    /// A stage of the pipeline has more work than the others.
    UnevenStages,
    /// The slowest rank changes from step to step. The finding's [`Cause`] says why.
    MovingStraggler,
    /// One data-parallel rank of a server has many more requests than another.
    UnevenReplicas,
    /// The experts on some ranks of a server get many more tokens than those on others.
    UnevenExperts,
    /// In reinforcement learning, devices stand idle while other ranks still generate.
    GenerationTail,
    /// One collective takes far longer than its like, and no rank is late for it.
    SlowCollective,
    /// One link is slower than others with the same transfers, and no single rank explains it.
    SlowLink,

    // Steps that differ from the rest.
    /// The job skipped the update of some steps.
    SkippedSteps,
    /// The device was idle once, while the program or the profiler started, loaded code or exited.
    StartUp,
    /// One step took far longer than the others.
    SlowStep,
    /// The job evaluated its model during the capture.
    Evaluation,
    /// The job saved a checkpoint during the capture.
    Checkpoint,
    /// Some of a server's decode steps replay no graph.
    GraphFallback,
    /// A server's requests get their next token late, because the same step reads the prompts of others.
    PrefillInterference,

    // The device is idle, and what the host does meanwhile.
    /// The device is often idle although its kernels were launched in time.
    DeviceWaits,
    /// The device is often idle, and the capture lacks the launches that would show why.
    DeviceIdle,
    /// The device is often idle because the host launches work too slowly.
    HostBound,
    /// Reinforcement learning spends long in a phase that neither generates nor trains.
    SlowPhase,
    /// The job waits for its data loader.
    DataLoading,
    /// Python's garbage collections stop the job.
    GarbageCollection,
    /// The host makes no calls during a long gap on the device.
    HostPause,
    /// The host often waits for the device to finish all its work.
    Synchronisation,
    /// Operators are compiled at run time.
    Compilation,
    /// Device memory is often taken from the driver and returned.
    AllocationChurn,
    /// Lines of Python hold more device memory after each step.
    MemoryGrowth,
    /// Many `SyncBatchNorm` layers each make the ranks wait for each other.
    SyncBatchNorm,

    // The work on the device.
    /// The device waits for copies between host and device.
    Copies,
    /// Kernels run on the AI CPU, and not on the AI Cores.
    AiCpu,
    /// Much of the computing only converts tensors between formats.
    FormatConversion,
    /// Sequences of operators, such as those of an RMS norm, have a fused form on Ascend.
    FusedForms,
    /// Kernels keep none of their core's units busy.
    UnboundKernels,
    /// Kernels have a number of blocks that leaves some cores without work.
    IdleCores,
    /// Matrix products or attention have sizes that are no multiples of what the cores work on.
    UnalignedShapes,
    /// Most steps bring shapes that no earlier step had.
    ChangingShapes,
    /// A sequence of small kernels repeats, and could be one fused kernel.
    FusibleRun,

    // Communication.
    /// Little of the communication overlaps with computing.
    PoorOverlap,
    /// Many collectives are so small that latency dominates.
    SmallCollectives,
    /// The sizes of some collectives are not multiples of 512 bytes.
    MisalignedTransfers,
    /// A collective moves data for longer than RDMA's time-out, so packets were probably sent again.
    Retransmission,
    /// Collectives move data slowly while matrix products use the same memory.
    BandwidthContention,

    // The counters and the settings of the system.
    /// A thread that launches work waits for a CPU core.
    CpuContention,
    /// The job's cgroup runs out of CPU quota.
    CpuThrottling,
    /// The frequency of the AI Cores drops.
    Frequency,
    /// The device's network port sends packets again.
    NetworkRetries,
    /// An environment variable of the job may slow it down.
    Environment,
}

impl FindingKind {
    /// Whether such a finding comes from comparing ranks. The costliest of these gives the verdict.
    pub fn compares_ranks(self) -> bool {
        self <= Self::SlowLink
    }

    /// Whether such a finding is about particular steps, and not about the typical one.
    pub(super) fn is_about_single_steps(self) -> bool {
        matches!(
            self,
            Self::SkippedSteps | Self::StartUp | Self::SlowStep | Self::Evaluation | Self::Checkpoint
        )
    }
}

impl Finding {
    /// A finding with no rank, cost, evidence or advice yet.
    pub(super) fn new(kind: FindingKind, text: impl Into<String>) -> Self {
        Self {
            kind,
            rank: None,
            ranks: Vec::new(),
            mild_ranks: Vec::new(),
            cause: None,
            cost: None,
            share: None,
            text: text.into(),
            evidence: String::new(),
            advice: String::new(),
            line: None,
        }
    }

    /// A finding that the other ranks wait for `rank`.
    pub(super) fn slow_rank(rank: u32, cause: Cause, text: String) -> Self {
        Self {
            cause: Some(cause),
            ..Self::new(FindingKind::SlowRank, text).on_rank(rank)
        }
    }

    pub(super) fn on_rank(self, rank: u32) -> Self {
        Self {
            rank: Some(rank),
            ranks: vec![rank],
            ..self
        }
    }

    pub(super) fn with_cost(self, cost: impl Into<Option<Time>>) -> Self {
        Self {
            cost: cost.into(),
            ..self
        }
    }

    /// Sets `share` to the cost divided by `step_time`.
    pub(super) fn with_share_of(self, step_time: Time) -> Self {
        Self {
            share: self.cost.map(|cost| share(cost, step_time)),
            ..self
        }
    }

    pub(super) fn with_evidence(self, evidence: impl Into<String>) -> Self {
        Self {
            evidence: evidence.into(),
            ..self
        }
    }

    pub(super) fn with_advice(self, advice: impl Into<String>) -> Self {
        Self {
            advice: advice.into(),
            ..self
        }
    }

    pub(super) fn at_line(self, line: Option<Name>) -> Self {
        Self { line, ..self }
    }

    /// The ranks that show the finding, as a set.
    pub fn rank_set(&self) -> RangeSet {
        RangeSet::of_ranks(self.ranks.iter().copied())
    }

    /// Merges the same finding on several ranks into the costliest of them, which then lists all the ranks.
    pub(super) fn merged(findings: impl IntoIterator<Item = Self>) -> Option<Self> {
        let findings = Vec::from_iter(findings);
        let costliest = findings.iter().min_by_key(|finding| Reverse(finding.cost))?;
        let is_mild = |finding: &&Self| finding.cost.map(|cost| 2 * cost) < costliest.cost;
        let ranks_of = |finding: &Self| finding.ranks.clone();
        Some(Self {
            ranks: findings.iter().flat_map(ranks_of).collect(),
            mild_ranks: findings.iter().filter(is_mild).flat_map(ranks_of).collect(),
            ..costliest.clone()
        })
    }
}

/// The ranks that the others wait for in most steps.
pub(super) fn slow_rank_set(findings: &[Finding]) -> RangeSet {
    let slow = findings
        .iter()
        .filter(|finding| matches!(finding.kind, FindingKind::SlowRank | FindingKind::UnevenStages));
    RangeSet::of_ranks(slow.flat_map(|finding| finding.ranks.iter().copied()))
}
