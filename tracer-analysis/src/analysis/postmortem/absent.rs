//! What can be said of the ranks that others waited for, and that logged no time-out themselves.

use super::blame::{Blame, Case};
use super::fault::{Fault, catchable_errors};
use super::links::{DEFAULT_EXEC_TIMEOUT, LONGEST_STEP};
use crate::model::language::{phrase, tr};
use crate::model::logs::{Cause, Event, LogTime, Stage, Symptom};

/// Two hosts' clocks agree this well, once they are aligned on the set-up of a communicator.
const CLOCK_ERROR: LogTime = 10;
/// A host has at most this many ranks.
pub const MAX_RANKS_OF_A_HOST: u64 = 16;

/// Whether an error of this member can be why the others waited.
fn is_recent(case: &Case, index: usize, time: Option<LogTime>) -> bool {
    let waiter = case.graph.waiters(index).first().map(|(waiter, _)| *waiter);
    let timed_wait = waiter.and_then(|waiter| Some((waiter, case.main_wait(waiter)?.0.time?)));
    let Some((time, (waiter, gave_up))) = time.zip(timed_wait) else {
        return true;
    };
    let log = &case.job.members[waiter].log;
    let timeout = match case.main_wait(waiter) {
        Some((_, wait)) if wait.stage <= Stage::Linking => log.connect_timeout,
        _ => log.exec_timeout,
    };
    let lead = case
        .job
        .delay((index, time), (waiter, gave_up))
        .unwrap_or(gave_up - time);
    lead <= timeout.unwrap_or(DEFAULT_EXEC_TIMEOUT) + LONGEST_STEP
}

/// The member's own fault, if it is known to have ended it or fits the time of the waits.
pub fn recent_fault(case: &Case, index: usize) -> Option<Fault> {
    let last_error = || Fault::of_symptom(catchable_errors(&case.job.members[index].log).next_back()?);
    let fault = case.fault(index).cloned().or_else(last_error)?;
    (fault.has_ended || is_recent(case, index, fault.time)).then_some(fault)
}

pub fn with_recent_faults(case: &Case, members: &[usize]) -> Option<Blame> {
    let faults: Option<Vec<(usize, Fault)>> = members
        .iter()
        .map(|index| Some((*index, recent_fault(case, *index)?)))
        .collect();
    case.blame_for(&faults?)
}

/// A launcher ends all ranks of its host when one fails. So if none of them timed out, any may be the cause.
pub fn silent_host(case: &Case, candidates: &[usize]) -> Option<Blame> {
    let members = &case.job.members;
    let host = members[candidates[0]].host.as_ref()?;
    let is_logged_rank = |index: &usize| members[*index].is_rank() && !members[*index].is_missing;
    let mut on_host: Vec<usize> = case
        .job
        .neighbours(candidates[0])
        .iter()
        .copied()
        .filter(is_logged_rank)
        .collect();
    let elsewhere = (0..members.len()).filter(is_logged_rank).count() - on_host.len();
    let is_silent = on_host.len() > 1 && on_host.iter().all(|index| !members[*index].is_waiting());
    if !is_silent
        || 2 * case.waiting().len() <= elsewhere
        || !candidates.iter().all(|index| on_host.contains(index))
    {
        return None;
    }
    on_host.sort_by_key(|index| !candidates.contains(index));
    let (waiters, lines) = case.describe_waiters(candidates[0]);
    let text = tr!(
        "The failure began on {host}: none of its ranks timed out. {waiters} The host went down, or its launcher ended all \
         its ranks when one of them failed.",
        host,
        waiters
    );
    let advice = tr!(
        "Add the console and the output of dmesg from {host}. They show which rank failed.",
        host
    );
    Some(
        Blame::undecided(Cause::NeverArrived, on_host, text)
            .with_evidence(lines)
            .with_advice(advice),
    )
}

/// The wait for the cause begins first, and so it also times out first. Launchers then end ranks that still wait.
pub fn keep_first_awaited(case: &Case, candidates: &mut Vec<usize>) {
    let timeouts = |index: usize| {
        let waiters = case
            .graph
            .waiters(index)
            .into_iter()
            .take(MAX_RANKS_OF_A_HOST as usize);
        waiters.filter_map(|(waiter, edge)| {
            Some((waiter, case.job.members[waiter].log.symptoms[edge.symptom].time?))
        })
    };
    if candidates.iter().any(|index| case.graph.times_named(*index) == 0) {
        return;
    }
    let Some(reference) = candidates.first().and_then(|index| timeouts(*index).next()) else {
        return;
    };
    let first_timeout = |index: &usize| {
        timeouts(*index)
            .filter_map(|timeout| case.job.delay(reference, timeout))
            .min()
    };
    let start = candidates.iter().filter_map(first_timeout).min().unwrap_or(0);
    candidates.retain(|index| first_timeout(index).is_none_or(|time| time <= start + CLOCK_ERROR));
}

pub fn never_arrived(case: &Case, members: &[usize]) -> Blame {
    let first = members[0];
    let (waiters, mut lines) = case.describe_waiters(first);
    let accusers = case.graph.accusers.get(&first).into_iter().flatten();
    let mut accusations =
        accusers.map(|(accuser, position)| &case.job.members[*accuser].log.symptoms[*position]);
    let accusation = accusations.next();
    let state = match accusation.map(|symptom| &symptom.event) {
        Some(Event::Heartbeat { is_lost: true, .. }) => {
            phrase("HCCL lost the heartbeat, so the process died or its network failed.")
        }
        Some(_) => phrase("HCCL's heartbeat reports it too."),
        None if case.job.members[first].log.has(&Event::StoppedByLauncher) => {
            phrase("It was still running when its launcher stopped it.")
        }
        None => phrase("It was stuck, slow or killed before it got there."),
    };
    let is_last_words =
        |symptom: &&Symptom| symptom.event == Event::OtherError && is_recent(case, first, symptom.time);
    let last_words = case.job.members[first].log.symptoms.iter().rfind(is_last_words);
    lines.extend(accusation.into_iter().chain(last_words).flat_map(Symptom::lines));
    let text = tr!(
        "{subject} never arrived, and logged no time-out. {waiters} {state}",
        subject = case.subject(members),
        waiters,
        state
    );
    Blame::found(Cause::NeverArrived, members.to_vec(), text).with_evidence(lines)
}
