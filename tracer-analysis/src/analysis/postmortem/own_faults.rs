//! The rules for processes that failed by themselves.

use foldhash::HashSet;

use super::blame::{Blame, Case};
use super::fault::Fault;
use super::memory::OutOfMemory;
use crate::model::language::{phrase, tr};
use crate::model::logs::{Cause, Event, LogTime, ProcessLog};

/// A fault that comes this much later than another is an effect of the job's end.
const SAME_FAILURE: LogTime = 120;

impl Case<'_> {
    pub fn fault(&self, index: usize) -> Option<&Fault> {
        self.job.members[index].fault.as_ref()
    }

    fn with_fault(&self, test: impl Fn(&Fault) -> bool) -> Vec<usize> {
        (0..self.job.members.len())
            .filter(|index| self.fault(*index).is_some_and(&test))
            .collect()
    }

    fn blame_faults(&self, members: Vec<usize>) -> Option<Blame> {
        let faults = members
            .into_iter()
            .filter_map(|index| Some((index, self.fault(index)?.clone())));
        self.blame_for(&faults.collect::<Vec<_>>())
    }

    /// Blames each of these members for its fault.
    pub fn blame_for(&self, faults: &[(usize, Fault)]) -> Option<Blame> {
        let (first, fault) = faults.first()?;
        let first = *first;
        let members_where = |is_alike: bool| -> Vec<usize> {
            let chosen = faults
                .iter()
                .filter(|(_, other)| (other.meaning == fault.meaning) == is_alike);
            chosen.map(|(index, _)| *index).collect()
        };
        let alike = members_where(true);
        let others = members_where(false);
        let meaning = match fault.meaning.strip_prefix("was ") {
            Some(rest) if alike.len() > 1 => format!("were {rest}"),
            _ => fault.meaning.clone(),
        };
        let mut text = tr!(
            "{subject} {meaning}.",
            subject = self.subject(&alike),
            meaning = meaning.trim_end_matches('.')
        );
        let out_of_memory = fault.allocator.map(OutOfMemory::of);
        if let Some(memory) = &out_of_memory {
            text += &format!(" {}", memory.text());
        }
        if !others.is_empty() {
            text += &tr!(
                " {subject} failed in a similar way.",
                subject = self.subject(&others)
            );
        }
        let (waiters, waiters_lines) = self.describe_waiters(first);
        let mut blame = Blame::found(fault.cause, [alike, others].concat(), format!("{text} {waiters}"));
        if let Some(memory) = &out_of_memory {
            blame.advice = memory.advice().into();
        }
        blame.out_of_memory = out_of_memory;
        Some(blame.with_evidence(fault.evidence.iter().cloned().chain(waiters_lines)))
    }

    /// Of several faults, those that came first.
    fn earliest(&self, mut members: Vec<usize>) -> Vec<usize> {
        let is_identified = |index: &usize| {
            let member = &self.job.members[*index];
            member.is_rank() || member.log.pid.is_some()
        };
        narrow(&mut members, is_identified);
        // An error that cannot be given to a host is probably that of a rank with the same pid.
        let of_ranks = members
            .iter()
            .map(|index| &self.job.members[*index])
            .filter(|member| member.is_rank());
        let pids_of_ranks: HashSet<u32> = of_ranks.filter_map(|member| member.log.pid).collect();
        members.retain(|index| {
            let member = &self.job.members[*index];
            member.is_rank()
                || member.host.is_some()
                || member.log.pid.is_none_or(|pid| !pids_of_ranks.contains(&pid))
        });
        narrow(&mut members, |index| self.graph.times_named(*index) > 0);

        let timed = |index: &usize| Some((*index, self.fault(*index)?.time?));
        if let Some(reference) = members.iter().find_map(timed) {
            let delay = |index: &usize| self.job.delay(reference, timed(index)?);
            let start = members.iter().filter_map(delay).min().unwrap_or(0);
            members.retain(|index| delay(index).is_none_or(|delay| delay <= start + SAME_FAILURE));
        }
        let cause_of = |index: &usize| self.fault(*index).map(|fault| fault.cause);
        let cause = members.iter().filter_map(cause_of).min();
        members.retain(|index| cause_of(index) == cause);
        members
    }

    /// If the one process with the fault has no name, the ranks that exited with an error are the candidates.
    fn doubt_unnamed(&self, blame: Blame) -> Blame {
        let is_unnamed = |index: &usize| {
            let party = self.job.members[*index].party();
            party.rank.or(party.pid).or(party.device).is_none() && blame.cause != Cause::DeviceLost
        };
        let has_ranks = self.job.members.iter().any(|member| member.is_rank());
        if !has_ranks || !blame.culprits.iter().all(is_unnamed) {
            return blame;
        }
        let suspects = self.with_fault(|fault| fault.has_ended);
        let suspects = suspects
            .into_iter()
            .filter(|index| self.job.members[*index].is_rank());
        let doubt = phrase("The log does not say which rank that was.");
        Blame {
            suspects: suspects.collect(),
            ..blame.doubted(doubt)
        }
    }
}

/// Keeps those that pass the test, unless none does.
pub fn narrow(members: &mut Vec<usize>, test: impl Fn(&usize) -> bool) {
    if members.iter().any(&test) {
        members.retain(test);
    }
}

/// A fault that no other rank can have caused is the cause, whatever the clocks say.
pub fn certain_faults(case: &Case) -> Option<Blame> {
    let culprits = case.earliest(case.with_fault(|fault| fault.is_certain));
    Some(case.doubt_unnamed(case.blame_faults(culprits)?))
}

/// Nobody waited, so the first process that failed is the cause, unless it may be the victim of a rank without a log.
pub fn likely_faults(case: &Case) -> Option<Blame> {
    let culprits = case.earliest(case.with_fault(|fault| fault.has_ended));
    let blame = case.doubt_unnamed(case.blame_faults(culprits)?);
    let is_bare_exit = matches!(blame.cause, Cause::Exit | Cause::Signal);
    let may_be_victim = is_bare_exit || matches!(blame.cause, Cause::AiCoreError | Cause::AiCpuError);
    let is_one_of_many = is_bare_exit && blame.culprits.len() > 1;
    if !is_one_of_many && (!may_be_victim || case.job.missing_ranks.is_empty()) {
        return Some(blame);
    }
    Some(blame.doubted(&tr!(
        "A victim ends in the same way.{missing_logs}",
        missing_logs = case.describe_missing()
    )))
}

/// The scheduler or a user ended the job. Ranks that lose their peers then are no failure of their own.
pub fn stopped(case: &Case) -> Option<Blame> {
    let symptoms = case.job.members.iter().flat_map(|member| &member.log.symptoms);
    let stops = symptoms.filter(|symptom| symptom.cause() == Some(Cause::Stopped) && !symptom.is_outlived);
    let stop = stops
        .filter_map(Fault::of_symptom)
        .min_by_key(|stop| !stop.is_certain)?;
    let text = tr!(
        "The job {meaning}. No rank failed before that.",
        meaning = stop.meaning
    );
    let blame = if stop.is_certain {
        Blame::found(Cause::Stopped, Vec::new(), text)
    } else {
        let text = text + phrase(" A scheduler also does this when a rank on another host has failed.");
        Blame::undecided(Cause::Stopped, Vec::new(), text)
    };
    Some(blame.with_evidence(stop.evidence))
}

/// The logs end with an error, but nothing shows that it ended the job.
pub fn last_errors(case: &Case) -> Option<Blame> {
    let doubt = phrase("Jobs can go on after such an error, and no log shows that this one ended.");
    if let Some(blame) = case.blame_faults(case.earliest(case.with_fault(|_| true))) {
        return Some(blame.doubted(doubt));
    }
    let last_error = |log: &ProcessLog| {
        let is_last = |time: Option<LogTime>| {
            time.zip(log.last_time)
                .is_none_or(|(time, last)| last - time <= SAME_FAILURE)
        };
        let mut errors = log
            .symptoms
            .iter()
            .filter(|symptom| !symptom.is_outlived && is_last(symptom.time));
        let error = errors.rfind(|symptom| matches!(symptom.event, Event::OtherError | Event::Relay))?;
        Some(error.line.clone())
    };
    let errors = case.job.members.iter().enumerate();
    let (suspects, lines): (Vec<usize>, Vec<_>) = errors
        .filter_map(|(index, member)| Some((index, last_error(&member.log)?)))
        .unzip();
    let is_relay = |index: &usize| case.job.members[*index].log.has(&Event::Relay);
    if suspects.iter().any(is_relay) {
        let text = phrase(
            "A launcher or a driver reports that a process under it failed, but the logs lack that process's own words.",
        );
        return Some(Blame::undecided(Cause::Exit, Vec::new(), text.into()).with_evidence(lines));
    }
    let text = tr!(
        "{subject} logged an error whose meaning is not known. {doubt}",
        subject = case.subject(&suspects),
        doubt
    );
    (!suspects.is_empty()).then(|| Blame::undecided(Cause::OtherError, suspects, text).with_evidence(lines))
}
