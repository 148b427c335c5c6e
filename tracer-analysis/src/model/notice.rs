//! Notices: what a command missed, lost or guessed.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Diagnostic, Time};

/// Something missing, lost or guessed.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Notice {
    /// What programs go by.
    pub kind: NoticeKind,
    /// What people read.
    #[serde(flatten)]
    pub diagnostic: Diagnostic,
    /// Something that was asked for is not there. The exit status is then 3.
    pub incomplete: bool,
    /// Where to draw it in the trace, unless the steps show it already.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub span: Option<(Time, Time)>,
    /// The ranks that it concerns. It is empty if it concerns the whole trace.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ranks: BTreeSet<u32>,
}

/// The kinds of notice. JSON and traces hold their names in snake case, so a variant is never renamed.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NoticeKind {
    AgentGone,
    ArmedLate,
    ClockJumped,
    ClocksNotAligned,
    CollectivesUnmatched,
    CommunicatorsGuessed,
    ConfigChanged,
    ConfigIgnored,
    ConfigInvalid,
    CountsFromNow,
    CutOff,
    DeviceRecordsMissing,
    DumpFailed,
    EventsLost,
    ExportFailed,
    FileUnreadable,
    FilesDiffer,
    GaveWay,
    GraphKernelsMissing,
    HostFailed,
    InBackground,
    Interrupted,
    JobEnded,
    JoinedAtImport,
    KernelsEarly,
    KernelsUnidentified,
    KernelsUnlinked,
    KernelsUnnamed,
    Kind,
    LeftBehind,
    MsptiBacklogFull,
    MsptiStuck,
    NoBackward,
    NoCollectives,
    NoDeviceCounters,
    NoDeviceData,
    NoGc,
    NoHostCounters,
    NoProbes,
    NoPythonData,
    NoRangeEnds,
    NoSamples,
    NoSequenceNumbers,
    NoStacks,
    NoSteps,
    NoTensors,
    NoVendorData,
    NotFound,
    NotRoot,
    NotSeen,
    NothingToDump,
    OutputFull,
    PassedOver,
    ProbeDropped,
    ProbesRefused,
    RankFailed,
    RankTableUnusable,
    RankUnreadable,
    RanksAbsent,
    RanksInferred,
    RanksNumbered,
    RanksRepeated,
    SamplesMissed,
    SinkFailed,
    SizeLimit,
    StepEndsUnsure,
    StepsAlignedByTime,
    StepsInferred,
    StepsMisnumbered,
    StepsNotAligned,
    SymbolMissing,
    TimedOut,
    VendorProfile,
    WriteFailed,
    /// A kind in a stored trace that this release does not know.
    #[serde(untagged)]
    #[strum(transparent)]
    Other(String),
}

impl Default for NoticeKind {
    fn default() -> Self {
        Self::Other(String::new())
    }
}

impl Notice {
    /// A notice that leaves the result complete.
    pub fn note(kind: NoticeKind, diagnostic: impl Into<Diagnostic>) -> Self {
        Self {
            kind,
            diagnostic: diagnostic.into(),
            ..Self::default()
        }
    }

    /// A notice that makes the result incomplete.
    pub fn warning(kind: NoticeKind, diagnostic: impl Into<Diagnostic>) -> Self {
        Self {
            incomplete: true,
            ..Self::note(kind, diagnostic)
        }
    }

    /// Adds what the user can do.
    pub fn with_advice(self, advice: impl Into<String>) -> Self {
        Self {
            diagnostic: self.diagnostic.with_advice(advice),
            ..self
        }
    }

    /// Names the ranks that it concerns.
    pub fn for_ranks(self, ranks: impl IntoIterator<Item = u32>) -> Self {
        Self {
            ranks: ranks.into_iter().collect(),
            ..self
        }
    }

    /// Whether the two differ at most in their ranks, so that they can be shown as one.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.diagnostic.text == other.diagnostic.text
            && self.ranks.is_empty() == other.ranks.is_empty()
    }
}
