//! Decides when ranks that have exited need a dump, and says why they died.

use std::collections::BTreeSet;

use anyhow::Result;
use tracer_analysis::analysis::postmortem::{Run, examine_runs};
use tracer_analysis::model::logs::{Cause, ExitStatus};
use tracer_analysis::model::{SECOND, Time};

use super::rank::{MonitoredRank, MonitoredRanks, ranks_of_job};
use crate::target::Trainer;
use crate::target::jobs::JobKey;
use crate::worker::logs::{self, TrainerLogs};

/// A launcher ends the other ranks within this time, or not at all.
const OTHER_RANKS_TIMEOUT: Time = 10 * SECOND;
/// The launcher writes its summary, and the device its last lines, within this time after the last rank's end.
const LOG_DELAY: Time = 2 * SECOND;

/// The jobs of a host in which a rank has just exited.
#[derive(Default)]
pub(super) struct Deaths {
    open: Vec<Death>,
    /// The pids of the ranks whose exit has been noted.
    seen: BTreeSet<u32>,
}

/// The first exit in a job that was not a clean one.
pub(super) struct Death {
    pub job: JobKey,
    pub description: String,
    /// The exit status shows a failure. Otherwise only the logs can.
    pub is_certain: bool,
    /// When the dump is written.
    due: Time,
}

impl Deaths {
    /// Notes new exits. Returns the deaths whose logs have had time to be written.
    pub fn check(&mut self, ranks: &MonitoredRanks, is_stopping: bool, now: Time) -> Vec<Death> {
        self.seen
            .retain(|pid| ranks.values().any(|rank| rank.label.pid == *pid));
        let mut exited: Vec<&MonitoredRank> = ranks.values().filter(|rank| rank.logs.has_exited()).collect();
        exited.sort_by_key(|rank| rank.logs.exit().map(|exit| exit.order));
        for rank in exited {
            let is_new = self.seen.insert(rank.label.pid) && rank.has_joined();
            if is_new && rank.logs.exit_status() != Some(ExitStatus::Code(0)) {
                self.note(rank, now);
            }
        }
        let have_all_exited = |job: &JobKey| ranks_of_job(ranks, job).all(|rank| rank.logs.has_exited());
        for death in self.open.iter_mut().filter(|death| have_all_exited(&death.job)) {
            death.due = death.due.min(now + LOG_DELAY);
        }
        let mut due: Vec<Death> = self
            .open
            .extract_if(.., |death| is_stopping || now >= death.due)
            .collect();
        for death in &mut due {
            // SIGTERM for all ranks is how a job is stopped. For one rank alone, it is a death.
            let was_signalled = |rank: &MonitoredRank| rank.logs.exit_status().is_some_and(is_polite_signal);
            let is_alone = !is_stopping && !have_all_exited(&death.job);
            death.is_certain |= is_alone && ranks_of_job(ranks, &death.job).any(was_signalled);
        }
        due
    }

    fn note(&mut self, rank: &MonitoredRank, now: Time) {
        let status = rank.logs.exit_status();
        let how = status.map_or("has exited".into(), |status| status.to_string());
        let death = Death {
            job: rank.job().clone(),
            description: format!("rank {} {how}", rank.label.rank),
            is_certain: status.is_some_and(|status| !is_polite_signal(status)),
            due: now + OTHER_RANKS_TIMEOUT,
        };
        match self.open.iter_mut().find(|open| open.job == death.job) {
            Some(open) if death.is_certain && !open.is_certain => {
                *open = Death {
                    due: open.due,
                    ..death
                }
            }
            Some(_) => {}
            None => self.open.push(death),
        }
    }

    /// Whether a dump may still need this rank.
    pub fn needs(&self, rank: &MonitoredRank) -> bool {
        let is_unseen = rank.logs.has_exited() && !self.seen.contains(&rank.label.pid);
        is_unseen || self.open.iter().any(|death| death.job == *rank.job())
    }
}

/// SIGTERM and SIGINT, with which users and launchers end a job.
fn is_polite_signal(status: ExitStatus) -> bool {
    matches!(status, ExitStatus::Signal(signal) if [libc::SIGTERM, libc::SIGINT].contains(&(signal as i32)))
}

/// What `postmortem` says about these ranks. Their consoles may also hold earlier runs.
pub(super) fn examine(ranks: &[(&Trainer, &TrainerLogs)]) -> Result<Run> {
    let mut runs = examine_runs(logs::read_dead(ranks)?);
    let newest = runs
        .iter()
        .enumerate()
        .max_by_key(|(position, run)| (run.end, *position));
    let newest = newest.map_or(0, |(position, _)| position);
    Ok(runs.swap_remove(newest))
}

/// Whether the run failed, and was not only stopped or ended.
pub(super) fn is_failure(run: &Run) -> bool {
    let postmortem = &run.postmortem;
    let is_no_fault = matches!(postmortem.cause, None | Some(Cause::Stopped | Cause::OtherError));
    // A bare signal without a line in any log is the SIGTERM that the monitor has seen.
    !is_no_fault && !postmortem.evidence.is_empty()
}
