//! The facts about a job that the rules use, and the sentences that describe them.

use std::collections::{BTreeMap, BTreeSet};

use super::severity::{NO_PROGRESS_TIMEOUT, StallSeverity};
use super::transfers;
use super::waits::{self, PendingCollective};
use crate::model::language::{Language, phrase, tr};
use crate::model::snapshot::{JobSnapshot, RankSnapshot};
use crate::model::{RangeSet, SECOND, Time};

/// A job that was seen to advance is hung only after it has been watched for this long, unless a stall is permanent.
const GRACE_PERIOD: Time = 30 * SECOND;
const MAX_DESCRIBED_ACTIVITIES: usize = 3;
const MAX_DESCRIBED_TRANSFERS: usize = 6;

/// A job's snapshot, with its ranks sorted into those that wait and those that do not.
pub(super) struct JobState<'a> {
    pub snapshot: &'a JobSnapshot,
    pub collectives: Vec<PendingCollective<'a>>,
    /// The indices of the ranks that wait for the device or for other ranks.
    pub waiting: BTreeSet<usize>,
    /// The indices of the ranks that wait for work.
    pub idle: BTreeSet<usize>,
    /// The indices of all other ranks.
    pub not_waiting: BTreeSet<usize>,
    /// For at least this long, nothing has finished.
    pub time_without_progress: Time,
}

/// Whether the job advanced so recently that it may only be in the middle of a step.
pub(super) fn is_in_grace_period(snapshot: &JobSnapshot) -> bool {
    snapshot.has_any_rank_advanced() && snapshot.length < GRACE_PERIOD
}

impl<'a> JobState<'a> {
    pub fn of(snapshot: &'a JobSnapshot) -> Self {
        let collectives = waits::pending_collectives(&snapshot.ranks);
        let mut waiting = BTreeSet::new();
        let mut idle = BTreeSet::new();
        let mut not_waiting = BTreeSet::new();
        for (index, rank) in snapshot.ranks.iter().enumerate() {
            let thread = rank.main_thread();
            // A worker's host runs ahead too, and may ask for more work while its device waits in a collective.
            let set = if rank.is_idle() && waits::pending_work(rank).next().is_none() {
                &mut idle
            } else if rank.is_idle() || (thread.is_waiting() && !thread.is_stopped()) {
                &mut waiting
            } else {
                &mut not_waiting
            };
            set.insert(index);
        }
        let watched_without_progress = if snapshot.has_any_rank_advanced() {
            0
        } else {
            snapshot.length
        };
        Self {
            snapshot,
            collectives,
            waiting,
            idle,
            not_waiting,
            time_without_progress: waits::oldest_age(&snapshot.ranks).max(watched_without_progress),
        }
    }

    pub fn rank(&self, index: usize) -> &RankSnapshot {
        &self.snapshot.ranks[index]
    }

    pub fn rank_numbers<'i>(&self, indices: impl IntoIterator<Item = &'i usize>) -> Vec<u32> {
        indices
            .into_iter()
            .map(|&index| self.rank(index).rank.rank)
            .collect()
    }

    pub fn dead_ranks(&self) -> Vec<u32> {
        self.snapshot.dead.iter().map(|dead| dead.rank).collect()
    }

    pub fn has_timed_out(&self) -> bool {
        self.time_without_progress > NO_PROGRESS_TIMEOUT
    }

    /// A collective that other ranks wait in, and that this rank has not issued.
    pub fn missed_collective(&self, index: usize) -> Option<&PendingCollective<'a>> {
        self.collectives
            .iter()
            .find(|collective| collective.behind.contains(&index) && !collective.waiting.is_empty())
    }

    /// Whether a rank waits in a collective that the process groups show.
    pub fn is_in_collective(&self, index: usize) -> bool {
        self.collectives
            .iter()
            .any(|collective| collective.waiting.contains_key(&index))
    }

    /// Whether a request or a driver waits for the ranks: they are a server's, or others have finished their part.
    pub fn has_waiting_client(&self) -> bool {
        let serves = |&index: &usize| {
            let rank = self.rank(index);
            rank.is_server() && rank.main_thread().engine_state.is_some()
        };
        !self.idle.is_empty() || self.not_waiting.iter().any(serves)
    }

    /// The severity of a rank's stall, given how long the job has been without progress.
    pub fn severity(&self, index: usize) -> StallSeverity {
        let rank = self.rank(index);
        let is_waited_for = !self.waiting.is_empty() || self.has_waiting_client();
        let own = match (rank.is_idle(), self.missed_collective(index)) {
            (false, _) => StallSeverity::of_rank(rank, is_waited_for),
            (true, Some(_)) => StallSeverity::Stuck,
            (true, None) => StallSeverity::MayContinue,
        };
        match own {
            StallSeverity::Permanent => StallSeverity::Permanent,
            _ if rank.is_advancing => StallSeverity::Working,
            StallSeverity::Stuck if is_in_grace_period(self.snapshot) => StallSeverity::MayContinue,
            _ if self.has_timed_out() => StallSeverity::Stuck,
            severity => severity,
        }
    }

    /// The ranks among `indices` whose stall is at least this severe.
    pub fn stalled(&self, indices: &BTreeSet<usize>, at_least: StallSeverity) -> BTreeSet<usize> {
        indices
            .iter()
            .copied()
            .filter(|&index| self.severity(index) >= at_least)
            .collect()
    }

    /// Some ranks with the form of a verb that fits them, such as `rank 3 waits` or `ranks 0-2 wait`.
    fn clause<'i>(
        &self,
        indices: impl IntoIterator<Item = &'i usize>,
        singular: &str,
        plural: &str,
    ) -> String {
        let ranks = RangeSet::of_ranks(self.rank_numbers(indices));
        let verb = if ranks.count() == 1 { singular } else { plural };
        format!("{} {verb}", ranks.labelled("rank"))
    }

    /// The start of a sentence about some ranks, such as `Rank 3 waits` or `Ranks 0-2 wait`.
    pub fn sentence_start<'i>(
        &self,
        indices: impl IntoIterator<Item = &'i usize>,
        singular: &str,
        plural: &str,
    ) -> String {
        let mut text = self.clause(indices, singular, plural);
        if Language::current() == Language::English {
            text[..1].make_ascii_uppercase();
        }
        text
    }

    pub fn describe_time_without_progress(&self) -> String {
        let seconds = self.time_without_progress.max(SECOND) / SECOND;
        tr!("Nothing has finished for at least {seconds} s.", seconds)
    }

    /// What some ranks do, and which collective they have not entered. Ranks that do the same are described together.
    pub fn describe_ranks(&self, indices: &BTreeSet<usize>) -> String {
        let mut by_activity: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for &index in indices {
            by_activity
                .entry(self.rank(index).description())
                .or_default()
                .push(index);
        }
        let mut sentences = Vec::new();
        for (activity, indices) in by_activity.iter().take(MAX_DESCRIBED_ACTIVITIES) {
            let ranks = RangeSet::of_ranks(self.rank_numbers(indices));
            sentences.push(match (indices.len(), ranks.count()) {
                (1, _) => tr!("Rank {ranks} {activity}.", ranks, activity),
                (process_count, 1) => tr!(
                    "Each of {process_count} processes {activity}.",
                    process_count,
                    activity
                ),
                _ => tr!("Each of ranks {ranks} {activity}.", ranks, activity),
            });
            if let Some(missed) = self.missed_collective(indices[0]) {
                let others_wait = self.clause(missed.waiting.keys(), phrase("waits"), phrase("wait"));
                sentences.push(tr!(
                    "It has not entered {name}, in which {others_wait}.",
                    name = missed.name(),
                    others_wait
                ));
            }
        }
        sentences.join(" ")
    }

    /// One sentence for each of the first ranks that wait in a send or a receive.
    pub fn describe_transfers(&self) -> Vec<String> {
        self.waiting
            .iter()
            .filter_map(|&index| transfers::describe(&self.snapshot.ranks, self.rank(index)))
            .take(MAX_DESCRIBED_TRANSFERS)
            .collect()
    }
}
