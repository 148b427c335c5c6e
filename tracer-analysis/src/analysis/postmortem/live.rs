//! What the logs of a job that still runs say, when all its ranks wait. No time-out has been logged yet.

use super::blame::{Blame, Case};
use super::graph::WaitGraph;
use super::job::Job;
use super::result::Postmortem;
use super::{links, members, own_faults, same_process, verdict};
use crate::model::language::{phrase, tr};
use crate::model::logs::{Cause, Event, LogLine, LogSummary, LogTime, Symptom};

/// Looks at the lines of the last `max_age` seconds.
///
/// The summary must have an entry for each waiting rank, with the rank and with the present as its last time.
pub fn examine_waiting(summary: &LogSummary, max_age: LogTime) -> Option<Postmortem> {
    let mut logs = members::identify(same_process::join_by_pid(summary.processes.clone()));
    for log in &mut logs {
        let oldest = log.last_time.map(|now| now - max_age);
        log.symptoms.retain(|symptom| symptom.time >= oldest);
        log.add(Symptom {
            event: Event::wait(Default::default(), []),
            line: LogLine::default(),
            detail: None,
            time: None,
            is_outlived: false,
        });
    }
    let mut job = Job::new(logs, &summary.addresses);
    let graph = WaitGraph::of(&mut job);
    let case = Case { job, graph };
    let blame = fatal_error(&case)
        .or_else(|| most_accused(&case, true))
        .or_else(|| links::broken_links(&case))
        .or_else(|| most_accused(&case, false))?;
    Some(verdict::conclude(&case, blame))
}

fn fatal_error(case: &Case) -> Option<Blame> {
    let mut blame = own_faults::certain_faults(case)?;
    let culprit = *blame.culprits.first()?;
    let fault = case.fault(culprit)?;
    blame.text = tr!(
        "{subject} {meaning}.",
        subject = case.subject(&[culprit]),
        meaning = fault.meaning
    );
    blame.evidence.clone_from(&fault.evidence);
    Some(blame)
}

/// A rank that is cut off also reports its neighbours as lost, but fewer report them.
fn most_accused(case: &Case, wants_lost: bool) -> Option<Blame> {
    let reports = |accused: usize| -> Vec<&Symptom> {
        let accusers = case.graph.accusers[&accused].iter();
        let symptoms =
            accusers.map(|(accuser, position)| &case.job.members[*accuser].log.symptoms[*position]);
        symptoms
            .filter(
                |symptom| matches!(symptom.event, Event::Heartbeat { is_lost, .. } if is_lost == wants_lost),
            )
            .collect()
    };
    let mut accused: Vec<usize> = case.graph.accusers.keys().copied().collect();
    let most = accused
        .iter()
        .map(|index| reports(*index).len())
        .max()
        .filter(|most| *most > 0)?;
    accused.retain(|index| reports(*index).len() == most);
    accused.sort_unstable();

    let names = case.names(&accused);
    let lines = reports(accused[0])[0].lines();
    let host = |index: &usize| &case.job.members[*index].host;
    let is_one_host = accused.iter().all(|index| host(index) == host(&accused[0]));
    let is_clear = accused.len() == 1 || is_one_host && accused.len() < case.waiting().len();
    let blame = if wants_lost {
        let text = tr!(
            "HCCL has lost the heartbeat of {names}, so a process has died or its network has failed.",
            names
        );
        Blame::found(Cause::LinkError, accused, text)
    } else {
        Blame::found(
            Cause::NeverArrived,
            accused,
            tr!("HCCL's heartbeat reports {names} as stuck or failed.", names),
        )
    };
    let blame = blame.with_evidence(lines);
    Some(if is_clear {
        blame
    } else {
        blame.doubted(phrase("Nothing says which of them is the cause."))
    })
}
