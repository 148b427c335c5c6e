//! Notices: what a command missed, lost or guessed.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::diagnostic::Diagnostic;
use super::time::Span;

/// A message that something is missing, lost or guessed.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Notice {
    /// The kind, for programs.
    pub kind: NoticeKind,
    /// The text and the advice, for people.
    #[serde(flatten)]
    pub diagnostic: Diagnostic,
    /// Something that was asked for is not there. The exit status is then 3.
    pub incomplete: bool,
    /// Where to draw it in the trace, unless the steps show it already.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub span: Option<Span>,
    /// The ranks that it concerns. It is empty if it concerns the whole trace.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ranks: BTreeSet<u32>,
}

/// The kinds of notice. JSON and traces hold their names in snake case, so a variant is never renamed.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NoticeKind {
    /// The agent in the job closed its connection during the capture.
    AgentGone,
    /// The step or the time to start at had passed before the capture was ready.
    ArmedLate,
    /// The host's clock was set during the capture.
    ClockJumped,
    /// No collective links a host's clock to the reference clock, so its times are not corrected.
    ClocksNotAligned,
    /// Some collectives could not be matched across ranks.
    CollectivesUnmatched,
    /// An imported capture names its communicators by three digits, which two of them may share.
    CommunicatorsGuessed,
    /// An edit of the `tensors` configuration file was applied.
    ConfigChanged,
    /// A part of the `tensors` configuration file is not supported.
    ConfigIgnored,
    /// An edit of the `tensors` configuration file is invalid, so nothing changed.
    ConfigInvalid,
    /// `--start-step` counts steps from the attach, and not from the start of the job.
    CountsFromNow,
    /// A file ends early, so its last steps and its notices are missing.
    CutOff,
    /// Some kernels or collectives were launched, but their records never came.
    DeviceRecordsMissing,
    /// The monitor could not write a dump.
    DumpFailed,
    /// The probes or the agent dropped events.
    EventsLost,
    /// The trace could not be exported to another format.
    ExportFailed,
    /// A file of an imported capture could not be read.
    FileUnreadable,
    /// The kernel table and the timeline of an imported capture disagree.
    FilesDiffer,
    /// The parts in which a large timeline was read have more or fewer events than the file.
    PartsDiffer,
    /// The job started its own profiler, so MSPTI was stopped and the device's data ends there.
    GaveWay,
    /// Some replays of captured graphs show no kernels.
    GraphKernelsMissing,
    /// A host could not be reached, or it stopped answering.
    HostFailed,
    /// The command of `run` has exited, but processes that it left behind may still start training.
    InBackground,
    /// The user stopped the command before it had finished.
    Interrupted,
    /// The job exited, or called `exec`, before the command had finished.
    JobEnded,
    /// A process with no NPU was attached to while it imported torch, so a very early step may be missing.
    JoinedAtImport,
    /// Some kernels seem to start before their launch, and are drawn just after it.
    KernelsEarly,
    /// Some kernels have correct times, but their names are not known.
    KernelsUnidentified,
    /// Some kernels have no launch, and were put in a step by their time.
    KernelsUnlinked,
    /// Some kernels have no name, and count as computing.
    KernelsUnnamed,
    /// A rank made no step while the other ranks finished their capture.
    LeftBehind,
    /// A rank's memory grows steadily.
    MemoryGrows,
    /// No console of the job shows its loss.
    LossNotSeen,
    /// A large job is analysed in only some of the steps that were recorded.
    StepsLeftOut,
    /// MSPTI is not started, because it already holds too many launches that the device never answered.
    MsptiBacklogFull,
    /// MSPTI did not finish stopping in time, so its last records are missing.
    MsptiStuck,
    /// Backward passes cannot be probed in this torch, so each optimizer of a chain counts as a step.
    NoBackward,
    /// This version of MSPTI does not report collectives.
    NoCollectives,
    /// Some of the device's counters could not be read.
    NoDeviceCounters,
    /// The capture has no kernels and no collectives.
    NoDeviceData,
    /// Python's garbage collections could not be recorded.
    NoGc,
    /// Some of the host's counters could not be read.
    NoHostCounters,
    /// eBPF is not available, so only the agent records.
    NoProbes,
    /// The data that comes from the job's Python is missing.
    NoPythonData,
    /// torch's library is stripped, so its ranges have no ends.
    NoRangeEnds,
    /// The sampler could not start, so there are no stacks and no counters.
    NoSamples,
    /// This torch_npu does not show the sequence numbers of its collectives.
    NoSequenceNumbers,
    /// Some stacks could not be read.
    NoStacks,
    /// The capture has no whole step, or nothing was found that ends a step.
    NoSteps,
    /// No tensor of a requested name or kind was seen.
    NoTensors,
    /// The vendor's profiler did not deliver the data that was asked for.
    NoVendorData,
    /// A requested rank or step is not in the input.
    NotFound,
    /// Without root, only the user's own processes can be seen.
    NotRoot,
    /// Some tensors were not read, or only their shapes were saved.
    NotSeen,
    /// A dump was requested while no trainer was running.
    NothingToDump,
    /// The capture stopped because its output could take no more.
    OutputFull,
    /// Some files in an input folder were skipped.
    PassedOver,
    /// A probe was removed because it cost more than the overhead budget.
    ProbeDropped,
    /// The kernel refused to attach some probes.
    ProbesRefused,
    /// One rank could not be captured or monitored.
    RankFailed,
    /// The job's rank table could not be used, so ranks come from its communicators.
    RankTableUnusable,
    /// One rank of an imported capture could not be read.
    RankUnreadable,
    /// Some ranks of the job are not in the capture.
    RanksAbsent,
    /// The job's variables name no rank, so the number comes from its communicators.
    RanksInferred,
    /// An imported capture names no ranks, so they are numbered in the order of hosts, devices and files.
    RanksNumbered,
    /// Several imported captures of one process were read as one rank.
    CapturesJoined,
    /// Several processes have the same rank.
    RanksRepeated,
    /// The sampler could not keep up with its rate.
    SamplesMissed,
    /// An exporter, or the connection to a host, is losing data.
    SinkFailed,
    /// The trace reached `--max-size`.
    SizeLimit,
    /// Kernels that left the task queue late may be counted in the step after their own.
    StepEndsUnsure,
    /// The ranks' steps were aligned by their times, because no shared collective links them.
    StepsAlignedByTime,
    /// The ends of steps were inferred, and may not be those that the job counts.
    StepsInferred,
    /// The job skipped or repeated a step number near the window, so our numbers may differ from its own.
    StepsMisnumbered,
    /// A rank's steps could not be aligned with those of the others, and keep their own numbers.
    StepsNotAligned,
    /// A function of the probe catalogue was not found in the job's libraries.
    SymbolMissing,
    /// The time limit passed, or no step ended for too long.
    TimedOut,
    /// The vendor's profiler wrote further data, and the notice says where.
    VendorProfile,
    /// An output file could not be written completely.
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

    /// Extends the ranks and the span to cover those of a notice that says the same.
    pub(super) fn merge(&mut self, other: Self) {
        self.ranks.extend(other.ranks);
        if let Some((other_start, other_end)) = other.span {
            let (start, end) = self.span.unwrap_or((other_start, other_end));
            self.span = Some((start.min(other_start), end.max(other_end)));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn a_notice_of_an_unknown_kind_survives_a_round_trip_through_json() {
        let stored = json!({
            "kind": "from_a_later_release",
            "text": "something is missing",
            "advice": "Capture again.",
            "incomplete": true,
            "span": [10, 20],
            "ranks": [1, 3],
        });
        let notice: Notice = serde_json::from_value(stored.clone()).unwrap();

        assert_eq!(notice.kind, NoticeKind::Other("from_a_later_release".into()));
        assert_eq!(notice.kind.to_string(), "from_a_later_release");
        assert_eq!(serde_json::to_value(&notice).unwrap(), stored);
    }

    #[test]
    fn every_kind_is_read_back_from_the_name_that_it_displays() {
        for kind in NoticeKind::iter() {
            let name = json!(kind.to_string());
            assert_eq!(json!(kind), name);
            assert_eq!(serde_json::from_value::<NoticeKind>(name).unwrap(), kind);
        }
    }
}
