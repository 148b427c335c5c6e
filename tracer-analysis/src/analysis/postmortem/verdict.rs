//! Examines each run in some logs. The first rule that applies gives its verdict.

use super::blame::{Blame, Case};
use super::graph::WaitGraph;
use super::job::Job;
use super::result::{Postmortem, Run, Verdict};
use super::{ends, kernel, links, members, own_faults, runs, same_process, stalemate};
use crate::model::language::phrase;
use crate::model::logs::{Cause, LogLine, LogSummary, ProcessLog, Stage};

/// The answer must fit on one screen.
const MAX_EVIDENCE: usize = 4;

const RULES: [fn(&Case) -> Option<Blame>; 8] = [
    own_faults::certain_faults,
    stalemate::other_arguments,
    links::broken_links,
    cancelled,
    ends::end_of_waiting,
    own_faults::likely_faults,
    own_faults::stopped,
    own_faults::last_errors,
];

/// All runs in the logs, the oldest first. There is at least one.
pub fn examine_runs(mut summary: LogSummary) -> Vec<Run> {
    let mut logs = std::mem::take(&mut summary.processes);
    if logs.is_empty() {
        logs.extend(kernel::newest_about_a_trainer(&std::mem::take(
            &mut summary.kernel_reports,
        )));
    }
    let mut runs = runs::split(same_process::join_by_pid(logs));
    if runs.is_empty() {
        runs.push(Vec::new());
    }
    runs.into_iter().map(|logs| examine(logs, &summary)).collect()
}

fn examine(logs: Vec<ProcessLog>, summary: &LogSummary) -> Run {
    let mut logs = members::identify(logs);
    kernel::attach(&mut logs, &summary.kernel_reports);
    for log in &mut logs {
        for position in 0..log.symptoms.len() {
            log.symptoms[position].is_outlived |= links::is_outlived(&log.symptoms[position], log);
        }
    }
    let start = logs.iter().filter_map(|log| log.first_time).min();
    let end = logs.iter().filter_map(|log| log.last_time).max();

    let has_console = logs.iter().any(|log| log.console.is_some());

    let mut job = Job::new(logs, &summary.addresses);
    let processes = job
        .members
        .iter()
        .filter(|member| member.is_rank() || member.log.pid.is_some())
        .count();
    let graph = WaitGraph::of(&mut job);
    let case = Case { job, graph };
    let postmortem = match RULES.iter().find_map(|rule| rule(&case)) {
        Some(blame) => conclude(&case, blame),
        None => no_failure(&case),
    };
    Run {
        start,
        end,
        processes,
        has_console,
        postmortem,
    }
}

/// Slurm ended the job, and the ranks then only lost each other.
fn cancelled(case: &Case) -> Option<Blame> {
    let has_timed_out = |index: &usize| {
        case.main_wait(*index)
            .is_some_and(|(_, wait)| wait.stage < Stage::Disconnected)
    };
    let blame = own_faults::stopped(case).filter(|blame| blame.verdict == Verdict::Found)?;
    (!case.waiting().iter().any(has_timed_out)).then_some(blame)
}

pub(super) fn conclude(case: &Case, blame: Blame) -> Postmortem {
    let parties = |members: &[usize]| {
        members
            .iter()
            .map(|index| case.job.members[*index].party())
            .collect()
    };
    let end = blame.culprits.first().or(blame.suspects.first());
    let mut evidence: Vec<LogLine> = Vec::new();
    for line in blame.evidence {
        // What the monitor has seen for itself has no line.
        if evidence.len() < MAX_EVIDENCE && line.line > 0 && !evidence.contains(&line) {
            evidence.push(line);
        }
    }
    let is_culprit_waiting = |index: &&usize| case.job.members[**index].is_waiting();
    let victims = case.waiting().len() - blame.culprits.iter().filter(is_culprit_waiting).count();
    Postmortem {
        verdict: blame.verdict,
        cause: Some(blame.cause),
        text: blame.text.trim().into(),
        advice: blame.advice,
        culprits: parties(&blame.culprits),
        suspects: parties(&blame.suspects),
        chain: parties(&end.map(|end| case.graph.chain_to(*end)).unwrap_or_default()),
        victims: if blame.cause == Cause::Stopped { 0 } else { victims },
        evidence,
        out_of_memory: blame.out_of_memory,
    }
}

fn no_failure(case: &Case) -> Postmortem {
    let has_errors = case
        .job
        .members
        .iter()
        .any(|member| !member.log.symptoms.is_empty());
    let text = if has_errors {
        phrase("The logs show no failure. They have errors, but the job went on after them.")
    } else {
        phrase("The logs show no failure.")
    };
    let advice = phrase(
        "A job that SIGKILL ends leaves no line in CANN's logs. If the job did die, add its console and the \
                  output of dmesg. If it still runs but makes no steps, use `npu-trace hang`.",
    );
    Postmortem {
        verdict: Verdict::NoFailure,
        cause: None,
        text: text.into(),
        advice: advice.into(),
        culprits: Vec::new(),
        suspects: Vec::new(),
        chain: Vec::new(),
        victims: 0,
        evidence: Vec::new(),
        out_of_memory: None,
    }
}
