//! The answer for a dead job.

use std::fmt;

use serde::Serialize;

use super::memory::OutOfMemory;
use crate::model::language::{phrase, tr};
use crate::model::logs::{Cause, LogLine, LogTime};

/// Who failed first in one run, and why.
#[derive(Clone, Debug, Serialize)]
pub struct Postmortem {
    /// Whether the logs decide it.
    pub verdict: Verdict,
    /// The kind of failure. It is `None` if there was none.
    pub cause: Option<Cause>,
    /// The explanation, in whole sentences.
    pub text: String,
    /// What to do or to collect, in whole sentences.
    pub advice: String,
    /// Who failed first.
    pub culprits: Vec<Party>,
    /// Who may have failed first, the likeliest first.
    pub suspects: Vec<Party>,
    /// One chain of waiting, in which each waited for the next.
    pub chain: Vec<Party>,
    /// How many other processes gave up waiting.
    pub victims: usize,
    /// The decisive lines.
    pub evidence: Vec<LogLine>,
    /// Why the device's memory ran out, if it did and the message has figures.
    pub out_of_memory: Option<OutOfMemory>,
}

/// The answers to the question who failed first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The logs show the cause.
    Found,
    /// The job failed, but the logs do not show where that began.
    Undecided,
    /// The logs show no failure.
    NoFailure,
}

/// A process, as far as the logs identify it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Party {
    /// The name of the host's folder, or else the host's name or address.
    pub host: Option<String>,
    /// The physical id of the device.
    pub device: Option<u32>,
    /// The global rank.
    pub rank: Option<u32>,
    /// The pid as the job saw it.
    pub pid: Option<u32>,
    /// The id by which the process knew its device.
    pub logical_device: Option<u32>,
    /// How a peer's log names it, if nothing else is known.
    pub named_as: Option<String>,
}

/// One run of a job.
#[derive(Clone, Debug)]
pub struct Run {
    /// The time of its first line that was looked at.
    pub start: Option<LogTime>,
    /// The time of its last line.
    pub end: Option<LogTime>,
    /// How many of its processes left a log.
    pub processes: usize,
    /// A console shows some of them.
    pub has_console: bool,
    /// What its logs show.
    pub postmortem: Postmortem,
}

impl Run {
    /// The position of the run that users mean: the last that failed, or else the last.
    pub fn default_among(runs: &[Self]) -> usize {
        let has_failed = |run: &Self| !matches!(run.postmortem.cause, None | Some(Cause::OtherError));
        let may_have_failed = |run: &Self| run.postmortem.cause.is_some();
        let position = runs.iter().rposition(has_failed);
        position
            .or(runs.iter().rposition(may_have_failed))
            .unwrap_or(runs.len().saturating_sub(1))
    }
}

impl Party {
    /// The shortest name that tells it from the others, such as `rank 9`.
    pub fn short_name(&self) -> String {
        let on_host = self
            .host
            .as_ref()
            .map(|host| tr!(" on {host}", host))
            .unwrap_or_default();
        match (self.rank, self.device, self.pid, &self.named_as) {
            (Some(rank), ..) => format!("rank {rank}"),
            (_, Some(device), ..) => tr!("device {device}{on_host}", device, on_host),
            (_, _, Some(pid), _) => format!("pid {pid}{on_host}"),
            (.., Some(name)) => name.clone(),
            _ => tr!("a process{on_host}", on_host),
        }
    }
}

/// All that is known, such as `rank 9 · npu:1 · worker-1 · pid 114652`.
impl fmt::Display for Party {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let logical = || {
            self.logical_device
                .map(|device| tr!("logical device {device}", device))
        };
        let parts = [
            self.rank
                .map(|rank| format!("rank {rank}"))
                .or(self.named_as.clone()),
            self.device.map(|device| format!("npu:{device}")).or_else(logical),
            self.host.clone(),
            self.pid.map(|pid| format!("pid {pid}")),
        ];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        if parts.is_empty() {
            return formatter.write_str(phrase("a process that the log does not name"));
        }
        formatter.write_str(&parts.join(" · "))
    }
}
