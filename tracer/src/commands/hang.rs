//! `hang`: takes snapshots of a job on all its hosts, and judges them.

use std::time::Duration;

use anyhow::{Result, bail};
use tracer_analysis::analysis::hang::HangDiagnosis;
use tracer_analysis::model::language::Bilingual;
use tracer_analysis::model::logs::LogSummary;
use tracer_analysis::model::snapshot::JobSnapshot;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};

use super::job::FoundJobs;
use crate::hosts::{HostEvent, Hosts};
use crate::target::Trainer;
use crate::worker::hang::{self, TakeSnapshot, Threads};
use crate::worker::logs::ReadTrainerLogs;

/// Takes snapshots until the job advances, `wait` is over, or `should_continue` says no. Returns the last, and the diagnosis.
pub fn run(
    hosts: &Hosts,
    trainers: &[Trainer],
    threads: Threads,
    wait: Option<Duration>,
    should_continue: impl FnMut(&HangDiagnosis, Duration) -> bool,
) -> (JobSnapshot, Bilingual<HangDiagnosis>) {
    let (snapshot, seen) = hang::examine(|| snapshot(hosts, trainers, threads), wait, should_continue);
    let logs = seen.needs_logs().then(|| read_logs(hosts, trainers));
    let diagnosis = Bilingual::of(|| {
        let seen = HangDiagnosis::of(&snapshot).finalized(&snapshot);
        match &logs {
            Some(logs) => seen.with_logs(&snapshot, logs),
            None => seen,
        }
    });
    (snapshot, diagnosis)
}

/// What the trainers' CANN logs say. A host that fails here has failed in the snapshots too.
fn read_logs(hosts: &Hosts, trainers: &[Trainer]) -> LogSummary {
    let mut logs = LogSummary::default();
    if let Ok(mut session) = hosts.start(trainers, |_, trainers| ReadTrainerLogs { trainers }) {
        while let Some((_, event)) = session.receive() {
            if let HostEvent::Reply(part) = event {
                logs.merge(part);
            }
        }
    }
    logs
}

/// One snapshot of these trainers, taken on all their hosts at the same time. A host that fails becomes a notice.
pub fn snapshot(hosts: &Hosts, trainers: &[Trainer], threads: Threads) -> JobSnapshot {
    let mut parts = Vec::new();
    let mut failures = JobSnapshot::default();
    let mut session = match hosts.start(trainers, |_, trainers| TakeSnapshot { trainers, threads }) {
        Ok(session) => session,
        Err(error) => {
            failures
                .notices
                .push(Notice::warning(NoticeKind::HostFailed, Diagnostic::of(&error)));
            return failures;
        }
    };
    while let Some((host, event)) = session.receive() {
        let error = match event {
            HostEvent::Reply(part)
                if part
                    .ranks
                    .iter()
                    .chain(&part.controllers)
                    .all(|rank| !rank.threads.is_empty()) =>
            {
                parts.push(part);
                continue;
            }
            HostEvent::Reply(_) => "its answer is damaged".into(),
            HostEvent::Failed(error) => error,
            HostEvent::Done => continue,
        };
        let host = &session.hosts[host];
        let ranks = host.trainers.iter().map(|index| trainers[*index].rank.rank);
        failures
            .notices
            .push(Notice::warning(NoticeKind::HostFailed, error.prefixed(&host.name)).for_ranks(ranks));
    }
    parts.push(failures);
    JobSnapshot::of_hosts(parts)
}

/// Reads from their process groups the ranks that no variable names, for a command that runs no capture.
pub fn number_ranks(found: &mut FoundJobs) -> Result<()> {
    let [job] = &mut found.jobs[..] else { return Ok(()) };
    let unnamed: Vec<Trainer> = job
        .trainers
        .iter()
        .filter(|trainer| trainer.rank.is_rank_inferred)
        .cloned()
        .collect();
    let is_alone = job.trainers.len() == 1 && job.trainers[0].world_size.unwrap_or(1) == 1;
    if unnamed.is_empty() || is_alone {
        return Ok(());
    }
    let snapshot = snapshot(&found.hosts, &unnamed, Threads::Main);
    for Trainer { rank, .. } in &mut job.trainers {
        let mut seen = snapshot.ranks.iter().map(|seen| &seen.rank);
        if let Some(seen) = seen.find(|seen| seen.host == rank.host && seen.pid == rank.pid) {
            rank.rank = seen.rank;
        }
    }
    job.trainers.sort_by_key(|trainer| trainer.rank.rank);
    if let Some([first, second]) = job
        .trainers
        .array_windows()
        .find(|[a, b]| a.rank.rank == b.rank.rank)
    {
        let text = format!(
            "neither variables nor process groups give pids {} and {} ranks of their own",
            first.rank.pid, second.rank.pid
        );
        bail!(Diagnostic::new(text).with_advice("Choose one with --pid."));
    }
    Ok(())
}
