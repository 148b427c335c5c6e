//! The rules that look at where the waiting ends.

use std::cmp::Reverse;

use super::absent::{
    MAX_RANKS_OF_A_HOST, keep_first_awaited, never_arrived, recent_fault, silent_host, with_recent_faults,
};
use super::advice::COLLECT;
use super::blame::{Blame, Case, place};
use super::own_faults::narrow;
use super::stalemate::Stalemate;
use crate::model::language::{phrase, tr};
use crate::model::logs::{Cause, Event, Stage};

/// The ends of the waiting, by kind.
#[derive(Default)]
struct Ends {
    /// Members that have a log, but no time-out in it.
    silent: Vec<usize>,
    /// Members that left no log.
    missing: Vec<usize>,
    /// Members that waited, although nobody was absent.
    stuck: Vec<usize>,
    cycles: Vec<Vec<usize>>,
}

pub fn end_of_waiting(case: &Case) -> Option<Blame> {
    let waiting = case.waiting();
    let first_waiter = *waiting.first()?;
    let mut ends = Ends::default();
    for end in case.graph.ends() {
        match end[..] {
            [index] if case.job.members[index].is_missing => ends.missing.push(index),
            [index] if case.job.members[index].is_waiting() => ends.stuck.push(index),
            [index] => ends.silent.push(index),
            _ => ends.cycles.push(end),
        }
    }
    // A rank that its launcher stopped afterwards cannot be the one that closed its connections first.
    let is_disconnected = |index: &usize| {
        case.main_wait(*index)
            .is_some_and(|(_, wait)| wait.stage == Stage::Disconnected)
    };
    if waiting.iter().all(is_disconnected) {
        ends.silent.retain(|index| {
            case.fault(*index).is_some() || !case.job.members[*index].log.has(&Event::StoppedByLauncher)
        });
    }
    ends.missing
        .sort_by_key(|index| Reverse(case.graph.times_named(*index)));

    let stuck_together = (ends.missing.is_empty() && ends.silent.is_empty()).then(|| ends.stuck.clone());
    let cores = ends.cycles.iter().cloned().chain(stuck_together);
    let stalemates: Vec<Stalemate> = cores
        .filter(|core| !core.is_empty())
        .take(8)
        .map(|core| Stalemate::of(case, core))
        .collect();
    let blame = unconnected(case, &ends)
        .or_else(|| silent(case, &ends, true))
        .or_else(|| stalemates.iter().find_map(|stalemate| stalemate.resolve(case)))
        .or_else(|| silent(case, &ends, false))
        .or_else(|| own_device(case, &ends))
        .or_else(|| cycle(case, &ends))
        .or_else(|| missing(case, &ends));
    Some(blame.unwrap_or_else(|| nobody_absent(case, &waiting, first_waiter)))
}

/// The root of a new communicator lists who connected.
fn unconnected(case: &Case, ends: &Ends) -> Option<Blame> {
    let all_ends = ends.silent.iter().chain(&ends.missing).chain(&ends.stuck);
    let mut absent: Vec<usize> = all_ends
        .copied()
        .filter(|index| case.graph.unconnected.contains(index))
        .collect();
    absent.sort_unstable();
    // The others may only have been ended with the one that failed.
    narrow(&mut absent, |index| recent_fault(case, *index).is_some());
    if let Some(blame) = with_recent_faults(case, &absent) {
        return Some(blame);
    }
    let (waiters, lines) = case.describe_waiters(*absent.first()?);
    let text = tr!(
        "{subject} did not connect to the root of a new communicator in time. {waiters}",
        subject = case.subject(&absent),
        waiters
    );
    let is_most = 2 * absent.len() > case.job.world_size as usize;
    let blame = Blame::found(Cause::NeverArrived, absent, text).with_evidence(lines);
    Some(if is_most {
        blame.doubted(phrase(
            "So many are absent that the root's own network may be the cause.",
        ))
    } else {
        blame
    })
}

/// A rank that others waited for, and that never timed out itself. With `is_named`, only if a log names it.
fn silent(case: &Case, ends: &Ends, is_named: bool) -> Option<Blame> {
    let mut candidates = ends.silent.clone();
    candidates.retain(|index| !is_named || case.graph.times_named(*index) > 0);
    let has_fault = |index: &usize| recent_fault(case, *index).is_some();
    let is_accused = |index: &usize| case.graph.accusers.contains_key(index);
    narrow(&mut candidates, has_fault);
    narrow(&mut candidates, is_accused);
    keep_first_awaited(case, &mut candidates);
    let first = *candidates.first()?;

    let blame = with_recent_faults(case, &candidates).unwrap_or_else(|| never_arrived(case, &candidates));
    let is_explained = has_fault(&first) && !matches!(blame.cause, Cause::Exit | Cause::Signal);
    if !has_fault(&first)
        && let Some(blame) = silent_host(case, &candidates)
    {
        return Some(blame);
    }
    if candidates.len() > 1 && !is_explained {
        let doubt = phrase("Some of them may only have been ended before their own time-out.");
        return Some(
            blame
                .doubted(doubt)
                .with_advice(tr!("{logs} from their hosts.", logs = phrase(COLLECT))),
        );
    }
    let is_rival = |index: &usize| !is_named || case.graph.times_named(*index) > 0;
    if !is_explained && !is_accused(&first) && ends.missing.iter().any(is_rival) {
        let doubt = tr!(
            "But it may only have been ended before its own time-out.{missing_logs}",
            missing_logs = case.describe_missing()
        );
        let mut blame = blame.doubted(&doubt);
        blame.suspects.extend(listed_missing(case, ends));
        return Some(blame.with_advice(tr!("{logs} from every host.", logs = phrase(COLLECT))));
    }
    Some(blame)
}

/// All ranks are there, and the named waits end at one that waits for no other rank.
fn own_device(case: &Case, ends: &Ends) -> Option<Blame> {
    let named: Vec<usize> = ends
        .stuck
        .iter()
        .copied()
        .filter(|index| case.graph.times_named(*index) > 0)
        .collect();
    let [culprit] = named[..] else { return None };
    let (_, wait) = case.main_wait(culprit)?;
    let (waiters, lines) = case.describe_waiters(culprit);
    let subject = case.subject(&[culprit]);
    let blame = match wait.stage {
        Stage::Copying => Blame::found(
            Cause::CopyError,
            named,
            tr!(
                "{subject} had a copy between devices fail. {waiters}",
                subject,
                waiters
            ),
        ),
        Stage::Collective if wait.tag.is_some() => {
            let text = tr!(
                "{subject} waited {place} for its own device, and for no other rank. {waiters}",
                subject,
                place = place(wait),
                waiters
            );
            let advice = phrase(
                "Check that device with `npu-smi info -t health`, and read its logs under debug/device-N.",
            );
            Blame::found(Cause::Timeout, named, text).with_advice(advice.into())
        }
        _ => return None,
    };
    ends.missing
        .is_empty()
        .then(|| blame.with_evidence(case.wait_lines(culprit)).with_evidence(lines))
}

fn cycle(case: &Case, ends: &Ends) -> Option<Blame> {
    let members = ends.cycles.first()?.clone();
    let (_, wait) = case.main_wait(members[0])?;
    let text = tr!(
        "{subject} waited for each other {place}.",
        subject = case.subject(&members),
        place = place(wait)
    );
    let lines: Vec<_> = members
        .iter()
        .take(2)
        .flat_map(|index| case.wait_lines(*index))
        .collect();
    let blame = Blame::found(Cause::WaitCycle, members, text).with_evidence(lines);
    let advice = tr!(
        "Check the network between them, with `hccn_tool -i DEVICE -link -g` and `-tls -g`. {advice}",
        advice = blame.advice
    );
    if wait.stage == Stage::Linking && ends.cycles.len() == 1 {
        return Some(blame.with_advice(advice));
    }
    let doubt = phrase("All had arrived, so a link or a device stopped, or their arguments differ.");
    ends.missing
        .is_empty()
        .then(|| blame.doubted(doubt).with_advice(advice))
}

fn listed_missing(case: &Case, ends: &Ends) -> Vec<usize> {
    ends.missing
        .iter()
        .copied()
        .filter(|index| Some(*index) != case.graph.unlisted)
        .collect()
}

/// A rank without a log may be a victim too. It is the cause only if the logs of all others show that they waited.
fn missing(case: &Case, ends: &Ends) -> Option<Blame> {
    let first = *ends.missing.first()?;
    let (waiters, lines) = case.describe_waiters(first);
    let mut suspects = listed_missing(case, ends);
    narrow(&mut suspects, |index| case.graph.accusers.contains_key(index));
    narrow(&mut suspects, |index| case.graph.times_named(*index) > 0);

    let missing_count = case.job.missing_ranks.count();
    let witnesses = case.waiting().len() as u64;
    let is_lost = |index: &usize| case.graph.accusers.contains_key(index);
    // If its host's other logs are there, its own is not missing because somebody forgot to collect it.
    let members = &case.job.members;
    let has_launcher = members.iter().any(|member| member.log.exit().is_some());
    let is_host_collected = has_launcher || members[first].log.server.is_some();
    let is_the_only_one =
        missing_count == 1 && suspects.len() == 1 && witnesses > if is_host_collected { 1 } else { 2 };
    let is_lost_host = (1..=MAX_RANKS_OF_A_HOST.min(witnesses)).contains(&missing_count)
        && witnesses > 1
        && suspects.first().is_some_and(is_lost);
    if is_the_only_one || is_lost_host {
        let (waiters, lines) = case.describe_waiters(suspects[0]);
        let text = tr!(
            "{subject} left no log, and is absent where all others waited. {waiters}",
            subject = case.subject(&suspects),
            waiters
        );
        let advice = tr!(
            "It ended early, or its host is down. {logs} from its host.",
            logs = phrase(COLLECT)
        );
        return Some(
            Blame::found(Cause::NeverArrived, suspects, text)
                .with_evidence(lines)
                .with_advice(advice),
        );
    }
    let text = tr!(
        "{waiters} These are the logs of victims only.{missing_logs}",
        waiters,
        missing_logs = case.describe_missing()
    );
    let whose = match suspects.len() {
        1..=4 => phrase("the suspect's host first, and then from all others"),
        _ => phrase("every host"),
    };
    let blame = Blame::undecided(Cause::Timeout, suspects, text).with_evidence(lines);
    Some(blame.with_advice(tr!("{logs} from {whose}.", logs = phrase(COLLECT), whose)))
}

fn nobody_absent(case: &Case, waiting: &[usize], first: usize) -> Blame {
    let wait = case.main_wait(first).map(|(_, wait)| wait);
    let deed = if wait.is_some_and(|wait| wait.stage == Stage::Disconnected) {
        phrase("lost a peer")
    } else {
        phrase("timed out")
    };
    let place = wait.map(place).unwrap_or_default();
    let has_all_ranks =
        case.job.groups.values().any(|group| group.size.is_some()) && case.job.missing_ranks.is_empty();
    let text = tr!(
        "{subject} {deed} {place}.",
        subject = case.subject(waiting),
        deed,
        place
    );
    let blame = if has_all_ranks {
        Blame::undecided(
            Cause::Timeout,
            Vec::new(),
            text + phrase(" No rank was absent, so a link or a device stopped."),
        )
    } else {
        let text = text
            + phrase(" These are the logs of victims only. The cause is in a rank that they do not show.");
        let advice = tr!(
            "{logs} from every host. A rank that exits with status 0 too early leaves no line in a console.",
            logs = phrase(COLLECT)
        );
        Blame::undecided(Cause::Timeout, Vec::new(), text).with_advice(advice)
    };
    blame.with_evidence(case.wait_lines(first))
}
