//! Gives the reports of the kernel and of Slurm to the ranks that they are about.
//!
//! The kernel's log holds months of other programs' deaths, and its pids are the host's. So a report counts only for a
//! process that has its pid, or that is known to have been killed on its host.

use foldhash::HashMap;
use jiff::Timestamp;
use jiff::tz::Offset;

use super::same_process::folder_and_parents;
use crate::model::logs::{Cause, Event, ExitStatus, LogTime, ProcessLog, Symptom};

/// A report is about a process whose last line is at most this far from it. `dmesg -T` drifts by hours.
const SAME_DAY: LogTime = 24 * 3600;
/// Parts of the names that trainers and their workers have.
const TRAINERS: [&str; 7] = ["python", "pt_", "ray::", "VLLM", "sglang", "mindie", "torchrun"];

/// Adds the reports to their processes.
pub fn attach(logs: &mut Vec<ProcessLog>, reports: &[ProcessLog]) {
    attach_slurm_reports(logs);
    let mut by_folder: HashMap<&str, Vec<&ProcessLog>> = HashMap::default();
    for report in reports {
        by_folder.entry(&report.folder).or_default().push(report);
    }
    let anybody_failed = logs
        .iter()
        .any(|log| log.waits().next().is_some() || log.exit().is_some());
    let is_silent =
        |log: &ProcessLog| log.rank.is_some() && log.exit().is_none() && log.waits().next().is_none();
    let mut silent_in: HashMap<_, usize> = HashMap::default();
    for log in logs.iter().filter(|log| is_silent(log)) {
        *silent_in.entry(log.folder.clone()).or_default() += 1;
    }

    for log in logs.iter_mut() {
        let is_killed = was_killed(log);
        // A console of all hosts lies above their folders.
        let near: Vec<&ProcessLog> = if is_killed && !log.is_host_folder {
            reports.iter().collect()
        } else {
            let above = folder_and_parents(&log.folder).filter_map(|folder| by_folder.get(folder));
            above.flatten().copied().collect()
        };
        let mut near = near.into_iter().filter(|report| is_from_its_time(report, log));
        let with_its_pid = near.clone().rfind(|report| report.pid == log.pid);
        let is_the_only_silent = anybody_failed && is_silent(log) && silent_in[&log.folder] == 1;
        let is_kill = |report: &&ProcessLog| is_trainer(report) && report.exit().is_none();
        let is_dated = |report: &&ProcessLog| report.symptoms.iter().all(|symptom| symptom.time.is_some());
        let in_container =
            near.rfind(|report| is_kill(report) && (is_killed || is_the_only_silent && is_dated(report)));
        if let Some(report) = with_its_pid.or(in_container) {
            explain(log, &report.symptoms);
        }
    }
}

/// The newest report about a trainer, for logs that hold nothing but the kernel's.
pub fn newest_about_a_trainer(reports: &[ProcessLog]) -> Option<ProcessLog> {
    reports.iter().rfind(|report| is_trainer(report)).cloned()
}

/// Slurm says that memory ran out, but not always in which task.
fn attach_slurm_reports(logs: &mut Vec<ProcessLog>) {
    let is_report = |log: &ProcessLog| {
        let is_kill = |symptom: &Symptom| {
            matches!(
                symptom.event,
                Event::Fault {
                    cause: Cause::HostOutOfMemory,
                    is_fatal: true,
                    ..
                }
            )
        };
        log.rank.or(log.pid).is_none() && log.symptoms.iter().any(is_kill)
    };
    let Some(report) = logs.iter().find(|log| is_report(log)).cloned() else {
        return;
    };
    if logs.iter().any(was_killed) {
        logs.retain(|log| !is_report(log));
        for log in logs.iter_mut().filter(|log| was_killed(log)) {
            explain(log, &report.symptoms);
        }
    }
}

fn explain(log: &mut ProcessLog, symptoms: &[Symptom]) {
    let exit_line = log.exit().map(|(exit, _)| exit.line.clone());
    for symptom in symptoms {
        log.add(Symptom {
            time: None,
            detail: exit_line.clone(),
            ..symptom.clone()
        });
    }
}

fn is_trainer(report: &ProcessLog) -> bool {
    let program = report.program.as_deref().unwrap_or_default();
    TRAINERS.iter().any(|name| program.contains(name))
}

/// Whether SIGKILL ended the process or its data loader, and its launcher did not send it.
fn was_killed(log: &ProcessLog) -> bool {
    let mut exceptions = log.symptoms.iter().filter_map(Symptom::exception);
    let is_killed = log.exit().is_some_and(|(_, status)| status == ExitStatus::KILLED);
    let has_died = log.exit().is_none()
        && log
            .symptoms
            .iter()
            .any(|symptom| symptom.cause() == Some(Cause::Exit));
    is_killed && !log.has(&Event::StoppedByLauncher)
        || has_died
        || exceptions.any(|exception| exception.text.contains("killed by signal: Killed"))
}

/// The kernel's times are all in the year 2000, as syslog gives no year.
fn is_from_its_time(report: &ProcessLog, log: &ProcessLog) -> bool {
    let in_2000 = |time: LogTime| {
        let time = Offset::UTC.to_datetime(Timestamp::from_second(time).ok()?);
        Some(
            Offset::UTC
                .to_timestamp(time.with().year(2000).build().ok()?)
                .ok()?
                .as_second(),
        )
    };
    let reported = report.symptoms.first().and_then(|symptom| symptom.time);
    let Some((reported, last)) = reported.zip(log.last_time.and_then(in_2000)) else {
        return true;
    };
    // A healthy rank logs nothing for weeks, so only its exit sets a latest time.
    let is_too_late = log.exit().is_some_and(|(exit, _)| exit.time.is_some()) && reported > last + SAME_DAY;
    let slack = if log.exit().is_some() { SAME_DAY } else { 0 };
    reported + slack >= last && !is_too_late
}
