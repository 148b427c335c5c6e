//! The rules for ranks that all waited. The one that differs from the others is the cause.

use std::collections::BTreeMap;

use super::blame::{Blame, Case, place};
use super::fault::{Fault, catchable_errors};
use super::links::DEFAULT_EXEC_TIMEOUT;
use crate::model::Name;
use crate::model::language::{phrase, tr};
use crate::model::logs::{Cause, Event, LogTime, Stage, Wait};

const DEFAULT_CONNECT_TIMEOUT: LogTime = 120;
/// A process is gone within this time after its own time-out.
const EXIT_TIME: LogTime = 60;

/// Members that wait only for each other, and all that wait in the same communicators.
pub struct Stalemate {
    pub core: Vec<usize>,
    pub all: Vec<usize>,
    /// Their communicators.
    groups: Vec<Option<Name>>,
}

impl Stalemate {
    pub fn of(case: &Case, core: Vec<usize>) -> Self {
        let group_of = |index: &usize| case.job.group_of(*index, case.main_wait(*index)?.1);
        let mut groups: Vec<Option<Name>> = core.iter().map(group_of).collect();
        groups.sort();
        groups.dedup();
        let waiting = groups.iter().filter_map(|group| case.graph.waiting_in.get(group));
        let mut all: Vec<usize> = waiting
            .flatten()
            .copied()
            .filter(|index| groups.contains(&group_of(index)))
            .collect();
        all.extend(&core);
        all.sort_unstable();
        all.dedup();
        Self { core, all, groups }
    }

    /// The first rule that finds a difference.
    pub fn resolve(&self, case: &Case) -> Option<Blame> {
        let rules = [
            cut_off,
            own_error,
            encryption,
            behind,
            other_operation,
            late,
            other_group,
        ];
        rules.iter().find_map(|rule| rule(self, case))
    }

    fn is_set_up(&self, case: &Case) -> bool {
        self.core.iter().all(|index| {
            case.main_wait(*index)
                .is_some_and(|(_, wait)| wait.stage <= Stage::Linking)
        })
    }

    /// Those with each value. Members without a value are left out.
    fn sorted_by<K: Ord>(
        &self,
        case: &Case,
        value: impl Fn(usize, &Wait) -> Option<K>,
    ) -> BTreeMap<K, Vec<usize>> {
        let mut sets: BTreeMap<K, Vec<usize>> = BTreeMap::new();
        for index in &self.all {
            if let Some(key) = case.main_wait(*index).and_then(|(_, wait)| value(*index, wait)) {
                sets.entry(key).or_default().push(*index);
            }
        }
        sets
    }
}

/// The members outside the one set that has more than half of them, and that set.
fn minority<K>(sets: &BTreeMap<K, Vec<usize>>) -> Option<(Vec<usize>, &[usize])> {
    let total: usize = sets.values().map(Vec::len).sum();
    let majority = sets.values().find(|set| 2 * set.len() > total)?;
    let others: Vec<usize> = sets
        .values()
        .filter(|set| *set != majority)
        .flatten()
        .copied()
        .collect();
    (!others.is_empty()).then_some((others, majority))
}

fn is_transfer(wait: &Wait) -> bool {
    let operation = wait.operation.as_deref().unwrap_or_default().to_lowercase();
    ["send", "recv", "receive"]
        .iter()
        .any(|word| operation.contains(word))
}

/// Such as `Rank 1 waited in AllGather #2, and ranks 0,2 in AllReduce #3.`
fn contrast(case: &Case, cause: Cause, odd: Vec<usize>, others: &[usize]) -> Option<Blame> {
    let (first, second) = (*odd.first()?, *others.first()?);
    let text = tr!(
        "{subject} waited {place}, but {names} waited {other_place}.",
        subject = case.subject(&odd),
        place = place(case.main_wait(first)?.1),
        names = case.names(others),
        other_place = place(case.main_wait(second)?.1)
    );
    Some(
        Blame::found(cause, odd, text)
            .with_evidence([case.wait_lines(first), case.wait_lines(second)].concat()),
    )
}

/// Others lost its heartbeat although it lived on, until its own time-out.
fn cut_off(stalemate: &Stalemate, case: &Case) -> Option<Blame> {
    let early_accusers = |accused: usize| {
        let gave_up = case.main_wait(accused).and_then(|(symptom, _)| symptom.time);
        let accusers = case.graph.accusers.get(&accused).into_iter().flatten();
        accusers.filter_map(move |(accuser, position)| {
            let symptom = &case.job.members[*accuser].log.symptoms[*position];
            let lead = case.job.delay((*accuser, symptom.time?), (accused, gave_up?))?;
            (matches!(symptom.event, Event::Heartbeat { is_lost: true, .. }) && lead > EXIT_TIME)
                .then_some(symptom)
        })
    };
    let counts: Vec<(usize, usize)> = stalemate
        .all
        .iter()
        .map(|index| (early_accusers(*index).count(), *index))
        .collect();
    let (most, culprit) = counts.iter().copied().max()?;
    if most == 0 || counts.iter().filter(|(count, _)| *count == most).count() > 1 {
        return None;
    }
    let text = tr!(
        "Other ranks lost the heartbeat of {names} while it was still running, so its network failed.",
        names = case.names(&[culprit])
    );
    let lines = early_accusers(culprit).next()?.lines();
    Some(
        Blame::found(Cause::LinkError, vec![culprit], text)
            .with_evidence(lines)
            .with_evidence(case.wait_lines(culprit)),
    )
}

/// A rank that could not open its port then waits for links like all others.
fn own_error(stalemate: &Stalemate, case: &Case) -> Option<Blame> {
    let error_of = |index: &usize| {
        let mut errors = catchable_errors(&case.job.members[*index].log);
        Some((
            *index,
            Fault::of_symptom(errors.rfind(|error| error.cause() == Some(Cause::SetUpError))?)?,
        ))
    };
    let (culprits, faults): (Vec<usize>, Vec<Fault>) = stalemate.all.iter().filter_map(error_of).unzip();
    let fault = faults.into_iter().next().filter(|_| stalemate.is_set_up(case))?;
    let text = tr!(
        "{subject} {meaning}. The links could then not be set up.",
        subject = case.subject(&culprits),
        meaning = fault.meaning
    );
    let lines = case.wait_lines(culprits[0]);
    Some(
        Blame::found(fault.cause, culprits, text)
            .with_evidence(fault.evidence)
            .with_evidence(lines),
    )
}

fn encryption(stalemate: &Stalemate, case: &Case) -> Option<Blame> {
    let sets = stalemate.sorted_by(case, |index, _| case.job.members[index].log.uses_tls);
    let (odd, _) = minority(&sets).filter(|_| stalemate.is_set_up(case))?;
    let text = tr!(
        "The TLS switch of {names} differs from that of the other ranks, so they cannot connect.",
        names = case.names(&odd)
    );
    let lines = case.wait_lines(odd[0]);
    let advice = phrase("Give all devices the same switch. `hccn_tool -i DEVICE -tls -g` shows it.");
    Some(
        Blame::found(Cause::SetUpError, odd, text)
            .with_evidence(lines)
            .with_advice(advice.into()),
    )
}

/// A rank that has started fewer collectives than most has left one out, or is stuck in an earlier one.
fn behind(stalemate: &Stalemate, case: &Case) -> Option<Blame> {
    let sets = stalemate.sorted_by(case, |_, wait| wait.index.filter(|_| !is_transfer(wait)));
    let mut in_order = sets.values();
    let (odd, others) = match minority(&sets) {
        Some(split) => split,
        None => (in_order.next()?.clone(), &in_order.next()?[..]),
    };
    contrast(case, Cause::CollectiveMismatch, odd, others).filter(|_| stalemate.groups.len() == 1)
}

fn other_operation(stalemate: &Stalemate, case: &Case) -> Option<Blame> {
    let has_transfers = stalemate
        .core
        .iter()
        .any(|index| case.main_wait(*index).is_some_and(|(_, wait)| is_transfer(wait)));
    if stalemate.groups.len() > 1 || has_transfers {
        return None;
    }
    let call = |wait: &Wait| {
        // The ranks of an all-to-all, and of the forms that end in V, may give different counts.
        let operation = wait.operation.as_ref()?.to_lowercase().replace('_', "");
        let count = wait
            .count
            .filter(|_| !operation.contains("toall") && !operation.ends_with('v'));
        Some((operation, count, wait.location.clone()))
    };
    let sets = stalemate.sorted_by(case, |_, wait| call(wait));
    let mut in_core = sets.values().map(|set| {
        set.iter()
            .copied()
            .filter(|index| stalemate.core.contains(index))
            .collect()
    });
    let (first, second): (Vec<usize>, Vec<usize>) = (in_core.next()?, in_core.next()?);
    let mut blame = match minority(&sets).filter(|_| !stalemate.is_set_up(case)) {
        Some((odd, others)) => contrast(case, Cause::CollectiveMismatch, odd, others)?,
        None => {
            let mut blame = contrast(case, Cause::CollectiveMismatch, first, &second)?;
            blame.text += phrase(" Each waited for the other, and nothing says which of them is right.");
            blame.culprits.clone_from(&stalemate.core);
            blame
        }
    };
    let counts: Vec<String> = sets
        .keys()
        .filter_map(|(_, count, _)| Some((*count)?.to_string()))
        .take(2)
        .collect();
    if let [first, second] = &counts[..]
        && first != second
    {
        blame.text += &tr!(
            " Their counts of elements are {first} and {second}.",
            first,
            second
        );
    }
    Some(blame)
}

/// A rank that timed out a whole time-out after the others began to wait only when they had given up.
fn late(stalemate: &Stalemate, case: &Case) -> Option<Blame> {
    let timed = |index: &usize| Some((*index, case.main_wait(*index)?.0.time?));
    let reference = stalemate.core.iter().find_map(timed)?;
    let log = &case.job.members[reference.0].log;
    let timeout = if stalemate.is_set_up(case) {
        log.connect_timeout.unwrap_or(DEFAULT_CONNECT_TIMEOUT)
    } else {
        log.exec_timeout.unwrap_or(DEFAULT_EXEC_TIMEOUT)
    };
    let delays = stalemate
        .all
        .iter()
        .filter_map(|index| Some((case.job.delay(reference, timed(index)?)?, *index)));
    let mut delays: Vec<(LogTime, usize)> = delays.collect();
    delays.sort_unstable();
    let (start, first) = *delays.first()?;
    let (end, last) = *delays.last()?;
    let latecomers: Vec<usize> = delays
        .iter()
        .filter(|(delay, _)| delay - start >= timeout)
        .map(|(_, index)| *index)
        .collect();
    if latecomers.is_empty() || 2 * latecomers.len() > delays.len() {
        return None;
    }
    let text = tr!(
        "{subject} arrived {number} s after {names}, which had given up by then. The time-out is {timeout} s.",
        subject = case.subject(&latecomers),
        number = end - start,
        names = case.names(&[first]),
        timeout
    );
    let lines = [case.wait_lines(first), case.wait_lines(last)].concat();
    Some(Blame::found(Cause::NeverArrived, latecomers, text).with_evidence(lines))
}

/// Ranks wait for each other in different communicators. One that is alone in its wait took the wrong order.
fn other_group(stalemate: &Stalemate, case: &Case) -> Option<Blame> {
    let sets = stalemate.sorted_by(case, |index, wait| case.job.group_of(index, wait));
    let alone: Vec<&Vec<usize>> = sets.values().filter(|set| set.len() == 1).collect();
    let largest = sets
        .values()
        .max_by_key(|set| set.len())
        .filter(|_| sets.len() > 1)?;
    let mut blame = match alone[..] {
        [odd] => contrast(case, Cause::WaitCycle, odd.clone(), largest)?,
        _ => {
            let other = sets.values().find(|set| *set != largest)?;
            let mut blame = contrast(case, Cause::WaitCycle, other.clone(), largest)?;
            blame.culprits.clone_from(&stalemate.core);
            blame.doubted(phrase("Nothing says which of them took the wrong order."))
        }
    };
    blame.text += phrase(" They waited for each other in different communicators.");
    Some(blame)
}

/// HCCL compares the arguments when it sets up a link, and both ends report a difference.
pub fn other_arguments(case: &Case) -> Option<Blame> {
    let mut sets: BTreeMap<&Name, Vec<usize>> = BTreeMap::new();
    let mut lines = BTreeMap::new();
    for (index, member) in case.job.members.iter().enumerate() {
        let reported = member
            .log
            .symptoms
            .iter()
            .find_map(|symptom| match &symptom.event {
                Event::Mismatch(argument) => Some((argument, symptom)),
                _ => None,
            });
        if let Some((argument, symptom)) = reported {
            sets.entry(argument).or_default().push(index);
            lines.insert(index, symptom.line.clone());
        }
    }
    let reporters: Vec<usize> = lines.keys().copied().collect();
    let blame = match minority(&sets) {
        Some((odd, others)) => {
            let text = tr!(
                "{subject} called a collective with other arguments than {names}.",
                subject = case.subject(&odd),
                names = case.names(others)
            );
            let evidence = [lines[&odd[0]].clone(), lines[&others[0]].clone()];
            Blame::found(Cause::CollectiveMismatch, odd, text).with_evidence(evidence)
        }
        None => {
            let text = tr!(
                "{subject} found that a peer calls a collective with other arguments. Nothing says which side is right.{missing_logs}",
                subject = case.subject(&reporters),
                missing_logs = case.describe_missing()
            );
            Blame::undecided(Cause::CollectiveMismatch, reporters, text).with_evidence(lines.into_values())
        }
    };
    (!blame.evidence.is_empty()).then_some(blame)
}
