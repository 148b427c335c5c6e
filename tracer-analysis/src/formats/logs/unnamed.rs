//! Decides whose errors those without a prefix are, and whether they ended a process.

use crate::model::logs::{Event, ExitStatus, ProcessLog, Stage, Symptom};

/// Whether nothing says which process this is.
pub fn is_unnamed(process: &ProcessLog) -> bool {
    process
        .pid
        .or(process.rank)
        .or(process.local_rank)
        .or(process.task)
        .is_none()
}

/// Notes that the process's newest exception ended it.
pub fn mark_uncaught(process: &mut ProcessLog) {
    let mut symptoms = process.symptoms.iter_mut().rev();
    let newest = symptoms.find_map(|symptom| match &mut symptom.event {
        Event::Exception(exception) => Some((symptom.line.line, exception)),
        _ => None,
    });
    let Some((number, exception)) = newest else { return };
    exception.is_uncaught = true;
    for symptom in &mut process.symptoms {
        symptom.is_outlived &= symptom.line.line < number;
    }
}

/// Notes that the job went on. Other ranks flush old output when they exit, so a fatal error still counts.
pub fn mark_outlived(process: &mut ProcessLog) {
    let is_uncaught = |symptom: &&Symptom| symptom.exception().is_some_and(|exception| exception.is_uncaught);
    let end = process
        .symptoms
        .iter()
        .find(is_uncaught)
        .map(|symptom| symptom.line.line);
    for symptom in &mut process.symptoms {
        let can_be_caught = match &symptom.event {
            Event::Fault { is_fatal, .. } => !is_fatal,
            Event::Wait(wait) => wait.peers.is_empty() && wait.tag.is_none() && wait.stage != Stage::Linking,
            Event::Exception(_) | Event::Relay => true,
            _ => false,
        };
        symptom.is_outlived |= can_be_caught && end.is_none_or(|end| symptom.line.line < end);
    }
}

/// Gives the errors without a prefix to the ranks that the launcher saw fail, where that leaves no doubt.
pub fn assign_to_ranks(processes: &mut Vec<ProcessLog>) {
    let positions = |test: &dyn Fn(&ProcessLog) -> bool| -> Vec<usize> {
        (0..processes.len())
            .filter(|index| test(&processes[*index]))
            .collect()
    };
    let has_own_words = |process: &ProcessLog| {
        let is_same = |other: &&ProcessLog| other.rank.is_some() && other.rank == process.rank;
        let mut logs = processes.iter().filter(is_same).chain([process]);
        logs.any(|log| log.symptoms.iter().any(|symptom| symptom.exception().is_some()))
    };
    let failed = positions(&|process| {
        let status = process.exit().map(|(_, status)| status);
        let is_exception = matches!(status, Some(ExitStatus::EXCEPTION | ExitStatus::ABORTED));
        is_exception && !is_unnamed(process) && !has_own_words(process)
    });
    let is_error = |process: &ProcessLog| {
        let has_error = |symptom: &Symptom| symptom.exception().is_some() || symptom.wait().is_some();
        is_unnamed(process) && !process.has(&Event::Relay) && process.symptoms.iter().any(has_error)
    };
    let mut errors =
        positions(&|process| is_error(process) && !process.symptoms.iter().all(|known| known.is_outlived));
    if errors.is_empty() {
        errors.extend(positions(&is_error).last());
    }

    let kind = |index: &usize| {
        let process = &processes[*index];
        let exception = process.symptoms.iter().rev().find_map(Symptom::exception);
        let own_text = exception.map(|exception| exception.text.split(':').next());
        own_text.filter(|_| process.symptoms.iter().all(|symptom| symptom.wait().is_none()))
    };
    let are_alike = errors.iter().all(|index| kind(index) == kind(&errors[0]));
    let is_first_the_only_fault = failed.len() == 1
        && errors.first().is_some_and(|first| kind(first).is_some())
        && errors[1..].iter().all(|index| kind(index).is_none());
    if !(are_alike && errors.len() >= failed.len() || is_first_the_only_fault) {
        return;
    }
    for (rank, error) in failed.iter().zip(&errors) {
        let mut error = std::mem::take(&mut processes[*error]);
        mark_uncaught(&mut error);
        processes[*rank].absorb(error);
    }
    processes.retain(|process| *process != ProcessLog::default());
}
