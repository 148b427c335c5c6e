//! The rules that diagnose a hang. The first that applies gives the result.
//!
//! If the evidence does not show which rank is to blame, none is blamed.

use std::collections::BTreeSet;

use super::diagnosis::HangVerdict::{Hung, Idle, Progressing, Undecided};
use super::diagnosis::{HangDiagnosis, HangReason};
use super::job_state::JobState;
use super::severity::StallSeverity;
use super::waits::{self, RanksByOperation};
use crate::model::RangeSet;
use crate::model::language::{phrase, tr};
use crate::model::snapshot::JobSnapshot;

const RULES: [fn(&JobState) -> Option<HangDiagnosis>; 6] =
    [dead_rank, progress, mismatch, held_up, deadlock, all_wait];

/// Diagnoses one world of a job.
pub(super) fn diagnose(job: &JobState) -> HangDiagnosis {
    RULES
        .iter()
        .find_map(|rule| rule(job))
        .unwrap_or_else(|| nobody_waits(job))
}

fn dead_rank(job: &JobState) -> Option<HangDiagnosis> {
    let host = &job.snapshot.dead.first()?.host;
    if job.snapshot.ranks.iter().any(|rank| rank.is_advancing) {
        return None;
    }
    if job.snapshot.ranks.is_empty() {
        let text = phrase("Every rank that was found has exited since.");
        return Some(HangDiagnosis::new(Undecided, HangReason::Ended, text));
    }
    let text = tr!(
        "No process of {ranks} is left on {host}: it is dead. Look for the cause in its log, and in dmesg.",
        ranks = RangeSet::of_ranks(job.dead_ranks()).labelled("rank"),
        host
    );
    let diagnosis = if job.waiting.is_empty() {
        HangDiagnosis::new(
            Undecided,
            HangReason::Dead,
            text + phrase(" No other rank waits for it yet."),
        )
    } else {
        HangDiagnosis::new(Hung, HangReason::Dead, text)
    };
    Some(diagnosis.naming(job.dead_ranks()))
}

fn progress(job: &JobState) -> Option<HangDiagnosis> {
    let advancing: Vec<usize> = (0..job.snapshot.ranks.len())
        .filter(|&index| job.rank(index).is_advancing)
        .collect();
    if advancing.is_empty() {
        return None;
    }
    let text = job.sentence_start(&advancing, phrase("is"), phrase("are"))
        + phrase(" issuing collectives or launching work.");
    let stalled = job.stalled(&job.not_waiting, StallSeverity::Permanent);
    let mut suspects = job.rank_numbers(&stalled);
    suspects.extend(job.dead_ranks());
    if suspects.is_empty() {
        return Some(HangDiagnosis::new(Progressing, HangReason::Advancing, text));
    }
    let text = tr!(
        "{text} Not all are. {activities}",
        text,
        activities = job.describe_ranks(&stalled)
    );
    Some(HangDiagnosis::new(Undecided, HangReason::PartlyAdvancing, text).naming(suspects))
}

/// Blames the ranks that are not in the most common operation. In a tie, no rank is blamed.
fn blame_minority(
    job: &JobState,
    operations: &RanksByOperation,
    reason: HangReason,
    opening: &str,
) -> HangDiagnosis {
    let mut text = opening.to_owned();
    for (operation, indices) in operations {
        text += &tr!(
            " {subject} in {operation}.",
            subject = job.sentence_start(indices, phrase("is"), phrase("are")),
            operation
        );
    }
    let max_count = operations.values().map(BTreeSet::len).max().unwrap_or(0);
    let largest: Vec<&BTreeSet<usize>> = operations
        .values()
        .filter(|indices| indices.len() == max_count)
        .collect();
    let [majority] = largest[..] else {
        return HangDiagnosis::new(
            Hung,
            reason,
            text + phrase(" Nothing says which of them is right."),
        );
    };
    let minority: BTreeSet<&usize> = operations
        .values()
        .flatten()
        .filter(|index| !majority.contains(index))
        .collect();
    HangDiagnosis::new(Hung, reason, text).naming(job.rank_numbers(minority))
}

fn mismatch(job: &JobState) -> Option<HangDiagnosis> {
    job.collectives.iter().find_map(|collective| {
        let operations = collective.disagreement()?;
        let opening = tr!(
            "The ranks are in different collectives at #{sequence} of group {name}.",
            sequence = collective.sequence,
            name = collective.group.name.as_deref().unwrap_or_default()
        );
        Some(blame_minority(job, &operations, HangReason::Mismatch, &opening))
    })
}

/// A rank that does not wait is the cause, unless the process groups show that nobody waits for it.
fn held_up(job: &JobState) -> Option<HangDiagnosis> {
    let mut awaited: BTreeSet<usize> = job
        .not_waiting
        .union(&job.idle)
        .copied()
        .filter(|&index| job.missed_collective(index).is_some())
        .collect();
    // What the other ranks wait in, where `describe_ranks` does not say that.
    let mut wait_sentences = Vec::new();
    if awaited.is_empty() {
        let is_wait_explained = |&index: &usize| {
            job.is_in_collective(index)
                && waits::pending_work(job.rank(index)).all(|work| work.sequence.is_some())
        };
        // An idle rank may have finished its part of the work, so it is named only if no other can be the cause.
        awaited = if job.not_waiting.is_empty() {
            &job.idle
        } else {
            &job.not_waiting
        }
        .clone();
        if awaited.is_empty() || job.waiting.iter().all(is_wait_explained) {
            return None;
        }
        wait_sentences = job.describe_transfers();
        if wait_sentences.is_empty() {
            let start = job.sentence_start(&job.waiting, phrase("waits"), phrase("wait"));
            wait_sentences.push(tr!("{start} for the device or for other ranks.", start));
        }
    }

    let stuck = job.stalled(&awaited, StallSeverity::Stuck);
    let verdict = if stuck.is_empty() { Undecided } else { Hung };
    let named = if stuck.is_empty() { awaited } else { stuck };
    let mut sentences = vec![job.describe_ranks(&named)];
    sentences.extend(wait_sentences);
    if verdict == Undecided {
        sentences.push(phrase("It may only be slow.").into());
        sentences.push(job.describe_time_without_progress());
    }
    Some(
        HangDiagnosis::new(verdict, HangReason::HeldUp, sentences.join(" ")).naming(job.rank_numbers(&named)),
    )
}

/// A rank that waits in one collective will never issue another that the other ranks wait in.
fn deadlock(job: &JobState) -> Option<HangDiagnosis> {
    let mut operations = RanksByOperation::new();
    for collective in waits::in_cycles(&job.collectives) {
        if collective.behind.is_disjoint(&job.waiting) {
            return None;
        }
        operations.insert(collective.name(), collective.waiting.keys().copied().collect());
    }
    // If no process group can be read, the stacks show the same, provided that every rank is in a collective's function.
    if job.waiting.len() == job.snapshot.ranks.len()
        && job.snapshot.ranks.iter().all(|rank| rank.groups.is_empty())
    {
        for &index in &job.waiting {
            let function = job.rank(index).main_thread().collective()?;
            if function.ends_with("send") || function.ends_with("recv") {
                return None;
            }
            operations.entry(function.to_string()).or_default().insert(index);
        }
    }
    let opening = phrase("The ranks wait for each other in different collectives.");
    (operations.len() > 1).then(|| blame_minority(job, &operations, HangReason::Deadlock, opening))
}

/// Ranks wait, and no rank that does not wait is the cause.
fn all_wait(job: &JobState) -> Option<HangDiagnosis> {
    if job.waiting.is_empty() {
        return None;
    }
    let verdict = if job.has_timed_out() { Hung } else { Undecided };

    let behind_own_device: BTreeSet<usize> = job
        .collectives
        .iter()
        .flat_map(|collective| collective.behind.iter().copied())
        .filter(|&index| {
            !job.is_in_collective(index) && waits::pending_work(job.rank(index)).next().is_none()
        })
        .collect();
    if !behind_own_device.is_empty() {
        let text = tr!(
            "{activities} Its own device has not finished earlier work. {standstill}",
            activities = job.describe_ranks(&behind_own_device),
            standstill = job.describe_time_without_progress()
        );
        let diagnosis = HangDiagnosis::new(verdict, HangReason::OwnDevice, text);
        return Some(diagnosis.naming(job.rank_numbers(&behind_own_device)));
    }

    let mut sentences = vec![describe_common_wait(job)];
    sentences.extend(job.describe_transfers());
    let unseen = unseen_ranks(job.snapshot);
    let waits_for_device = |&index: &usize| {
        job.is_in_collective(index) || job.rank(index).main_thread().waits_for_device_or_group()
    };
    let reason = if unseen.is_empty() && !job.waiting.iter().any(waits_for_device) {
        sentences = vec![job.describe_ranks(&job.waiting)];
        HangReason::Elsewhere
    } else if unseen.is_empty() {
        let sentence =
            phrase("No rank is missing, so the device is at work, or a device or the network has stopped.");
        sentences.push(sentence.into());
        HangReason::Device
    } else {
        sentences.push(tr!(
            "No rank that was checked blocks them, so the cause may be on another host, in {ranks}. \
             Look at every rank, with --hosts, --slurm-job or --kube.",
            ranks = unseen.labelled("rank")
        ));
        HangReason::Elsewhere
    };
    sentences.push(job.describe_time_without_progress());
    Some(HangDiagnosis::new(verdict, reason, sentences.join(" ")))
}

/// Says what the ranks wait in. A collective with members outside the snapshot is preferred.
fn describe_common_wait(job: &JobState) -> String {
    let with_unseen_members = job
        .collectives
        .iter()
        .find(|collective| collective.has_unseen_members);
    match with_unseen_members.or(job.collectives.first()) {
        Some(collective) => {
            let start = job.sentence_start(collective.waiting.keys(), phrase("waits"), phrase("wait"));
            tr!("{start} in {name}.", start, name = collective.name())
        }
        None => {
            job.sentence_start(&job.waiting, phrase("waits"), phrase("wait"))
                + phrase(" for the device or for other ranks.")
        }
    }
}

/// The ranks of the job that are not in the snapshot.
fn unseen_ranks(snapshot: &JobSnapshot) -> RangeSet {
    let ranks = || snapshot.ranks.iter().map(|seen| &seen.rank);
    let all = RangeSet::of_ranges(ranks().filter_map(|rank| {
        let world = rank.ranks_of_world();
        (!world.is_empty()).then(|| (world.start.into(), (world.end - 1).into()))
    }));
    all.without(&RangeSet::of_ranks(ranks().map(|rank| rank.rank)))
}

fn nobody_waits(job: &JobState) -> HangDiagnosis {
    let ranks = &job.not_waiting;
    let Some(mildest) = ranks.iter().map(|&index| job.severity(index)).min() else {
        return if job.idle.is_empty() {
            HangDiagnosis::new(
                Undecided,
                HangReason::Unseen,
                phrase("No rank could be looked at."),
            )
        } else {
            HangDiagnosis::new(Idle, HangReason::Idle, "")
        };
    };
    let stuck = job.stalled(ranks, StallSeverity::Stuck);
    if mildest == StallSeverity::Working && stuck.is_empty() {
        let text = phrase("The host's work goes on, and no rank waits for another.");
        return HangDiagnosis::new(Progressing, HangReason::Working, text);
    }

    let text = job.describe_ranks(if stuck.is_empty() { ranks } else { &stuck });
    if !stuck.is_empty()
        && job.has_waiting_client()
        && (stuck.len() == 1 || stuck.len() < job.snapshot.ranks.len())
    {
        let others = if job.idle.is_empty() {
            String::new()
        } else {
            tr!(
                " {subject} for work.",
                subject = job.sentence_start(&job.idle, phrase("waits"), phrase("wait"))
            )
        };
        HangDiagnosis::new(Hung, HangReason::Host, text + &others).naming(job.rank_numbers(&stuck))
    } else if mildest < StallSeverity::Stuck {
        let text = text + phrase(" No rank waits for another, so this may be a long step.");
        HangDiagnosis::new(Undecided, HangReason::Host, text).naming(job.rank_numbers(&stuck))
    } else if ranks.len() == 1 {
        HangDiagnosis::new(Hung, HangReason::Host, text).naming(job.rank_numbers(&stuck))
    } else {
        let text = text + phrase(" Every rank is stuck on its host, so look for what they share.");
        HangDiagnosis::new(Hung, HangReason::Host, text)
    }
}
