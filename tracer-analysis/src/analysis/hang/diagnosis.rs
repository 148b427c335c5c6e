//! The result of checking a job for a hang.

use serde::Serialize;

/// Whether a job hangs, which ranks are to blame, and why.
#[derive(Clone, Debug, Serialize)]
pub struct HangDiagnosis {
    /// Whether the job hangs.
    pub verdict: HangVerdict,
    /// The ranks that are to blame. It is empty if the evidence does not show any.
    pub culprits: Vec<u32>,
    /// The ranks that the others wait for, but that may only be slow.
    pub suspects: Vec<u32>,
    /// The rule that gave the verdict, for programs.
    pub reason: HangReason,
    /// The explanation, in whole sentences.
    pub text: String,
}

/// The answers to the question whether a job hangs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HangVerdict {
    /// The job will not continue by itself.
    Hung,
    /// The job makes progress.
    Progressing,
    /// The job waits for work.
    Idle,
    /// The job may be stuck, or only slow.
    Undecided,
}

/// What was seen in a job. JSON holds these names in snake case, so a variant is never renamed.
/// Each has a row in docs/hangs.md.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HangReason {
    /// A rank has no process any more.
    Dead,
    /// Every rank has exited.
    Ended,
    /// Ranks issue collectives or launch work.
    Advancing,
    /// Some ranks advance, while another is stopped, dead or in an endless loop.
    PartlyAdvancing,
    /// Ranks are in different operations at one sequence number of one group.
    Mismatch,
    /// Ranks wait for a rank that does not wait itself.
    HeldUp,
    /// Ranks wait for each other in different collectives.
    Deadlock,
    /// A rank has not issued a collective, because it waits for its own device.
    OwnDevice,
    /// All ranks in the snapshot wait, and the job has further ranks.
    Elsewhere,
    /// All ranks of the job wait.
    Device,
    /// All ranks wait, and CANN's logs show a fault of a device, a link or a rank elsewhere.
    LoggedFault,
    /// No rank waits, and the work on the hosts goes on.
    Working,
    /// No rank waits, and ranks make no progress on their hosts.
    Host,
    /// Every rank waits for work, and that is as it should be.
    Idle,
    /// Every rank waits for work, and the process that should give it some does not.
    Controller,
    /// No rank could be read.
    Unseen,
}

impl HangDiagnosis {
    pub(super) fn new(verdict: HangVerdict, reason: HangReason, text: impl Into<String>) -> Self {
        Self {
            verdict,
            culprits: Vec::new(),
            suspects: Vec::new(),
            reason,
            text: text.into(),
        }
    }

    /// Names the ranks that cause the wait. They are culprits if the job is hung, and otherwise suspects.
    pub(super) fn naming(self, ranks: Vec<u32>) -> Self {
        match self.verdict {
            HangVerdict::Hung => Self {
                culprits: ranks,
                ..self
            },
            HangVerdict::Progressing | HangVerdict::Idle | HangVerdict::Undecided => Self {
                suspects: ranks,
                ..self
            },
        }
    }
}
