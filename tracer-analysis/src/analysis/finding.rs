//! What a report says: the findings, and its answer to which rank is slow.

use serde::Serialize;

use super::microseconds;
use crate::model::{RangeSet, Time};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// What programs go by.
    pub kind: FindingKind,
    /// The one that it costs most, whose figures these are.
    pub rank: Option<u32>,
    /// All that show it.
    pub ranks: Vec<u32>,
    /// Only a slow rank has one.
    pub cause: Option<Cause>,
    /// In a typical step, or with no steps, in the whole capture. `None` if it cannot be told.
    #[serde(rename = "cost_us", serialize_with = "microseconds")]
    pub cost: Option<Time>,
    /// The cost over that step's time.
    pub share: Option<f64>,
    pub text: String,
    pub evidence: String,
    pub advice: String,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Device,
    Host,
    DataLoading,
    GarbageCollection,
    Link,
    UnevenWork,
    Copies,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub kind: VerdictKind,
    pub text: String,
}

/// The kinds of finding. JSON holds their names in snake case, so a variant is never renamed.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    AiCpu,
    AllocationChurn,
    BandwidthContention,
    Checkpoint,
    Compilation,
    Copies,
    CpuContention,
    CpuThrottling,
    DataLoading,
    DeviceWaits,
    Environment,
    Evaluation,
    FormatConversion,
    Frequency,
    FusibleRun,
    GarbageCollection,
    HostBound,
    HostPause,
    MisalignedTransfers,
    NetworkRetries,
    PoorOverlap,
    Retransmission,
    SkippedSteps,
    SlowLink,
    SlowRank,
    SlowStep,
    SmallCollectives,
    SyncBatchNorm,
    Synchronisation,
    UnboundKernels,
}

/// The answers to the question which rank is slow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum VerdictKind {
    SlowRank,
    Nobody,
    HostBound,
    NotEnoughData,
}

impl Finding {
    pub(super) fn new(
        kind: FindingKind,
        cost: impl Into<Option<Time>>,
        text: String,
        evidence: String,
        advice: &str,
    ) -> Self {
        Self {
            kind,
            cost: cost.into(),
            text,
            evidence,
            advice: advice.into(),
            rank: None,
            ranks: Vec::new(),
            cause: None,
            share: None,
        }
    }

    pub fn numbers(&self) -> RangeSet {
        self.ranks.iter().map(|rank| u64::from(*rank)).collect()
    }

    /// Takes in the same finding on other ranks, and keeps the figures of the costliest.
    pub(super) fn merged(findings: impl IntoIterator<Item = Self>) -> Option<Self> {
        findings.into_iter().reduce(|mut all, mut next| {
            all.ranks.append(&mut next.ranks);
            if next.cost > all.cost {
                Self {
                    ranks: all.ranks,
                    ..next
                }
            } else {
                all
            }
        })
    }
}
