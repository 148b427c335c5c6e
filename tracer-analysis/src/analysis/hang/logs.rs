//! Decides from CANN's logs the cases in which all ranks wait, and the ranks themselves show no cause.

use super::diagnosis::{HangDiagnosis, HangReason, HangVerdict};
use super::job_state::JobState;
use crate::analysis::postmortem::{Party, Verdict, examine_waiting};
use crate::model::SECOND;
use crate::model::language::{phrase, tr};
use crate::model::logs::{LogSummary, LogTime};
use crate::model::snapshot::JobSnapshot;

/// The ranks can begin to wait this long after the error.
const STEP_SECONDS: LogTime = 60;
/// Any wait that an older error caused would have timed out.
const MAX_AGE_SECONDS: LogTime = 2400;

impl HangDiagnosis {
    /// Whether the ranks' logs could say more.
    pub fn needs_logs(&self) -> bool {
        matches!(self.reason, HangReason::Device | HangReason::Elsewhere)
    }

    /// Adds what the logs say. An error from before the job stopped may have been retried, so it only gives suspects.
    pub fn with_logs(self, snapshot: &JobSnapshot, logs: &LogSummary) -> Self {
        let stopped_for = JobState::of(snapshot).time_without_progress / SECOND + STEP_SECONDS;
        let recent = examine_waiting(logs, stopped_for);
        let is_recent = recent.is_some();
        let Some(finding) = recent.or_else(|| examine_waiting(logs, MAX_AGE_SECONDS)) else {
            return self;
        };
        let ranks =
            |parties: &[Party]| -> Vec<u32> { parties.iter().filter_map(|party| party.rank).collect() };
        let mut text = finding.text;
        if let Some(line) = finding.evidence.first() {
            text += &tr!(" See {file}:{line}.", file = line.file, line = line.line);
        }
        if is_recent && finding.verdict == Verdict::Found {
            return Self {
                culprits: ranks(&finding.culprits),
                suspects: ranks(&finding.suspects),
                ..Self::new(HangVerdict::Hung, HangReason::LoggedFault, text)
            };
        }
        let lead = if is_recent {
            phrase("CANN's logs say more.")
        } else {
            phrase("CANN's logs have an error that may be older than the wait.")
        };
        Self {
            suspects: [ranks(&finding.culprits), ranks(&finding.suspects)].concat(),
            text: format!("{} {lead} {text}", self.text),
            ..self
        }
    }
}
