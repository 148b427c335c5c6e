//! Finds by how many steps the step counts of several participants differ.
//!
//! A participant is a rank, or a file of ranks. Two sync points that agree are a vote for one difference between two
//! participants. The more reliable kinds of sync point are used first, and within a kind the differences with the
//! most votes, until no more participants can be joined.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::sync_points::{SyncBasis, SyncPoint};
use crate::model::{Notice, NoticeKind, Time};

/// A collection of the sync points of several participants, from which their steps are aligned.
#[derive(Default)]
pub struct StepMatcher {
    participants: Vec<Participant>,
    /// How far apart the times of two participants may be, although they name the same clock.
    pub clock_error: Time,
}

struct Participant {
    clock: usize,
    sync_points: Vec<SyncPoint>,
}

/// How the step counts of the participants relate. The vectors have one entry for each participant.
#[derive(Debug)]
pub struct StepAlignment {
    /// What to add to each participant's count to get that of its group.
    pub offsets: Vec<i64>,
    /// The id of each participant's group. Participants that could be aligned are in the same group.
    pub groups: Vec<usize>,
    /// The least reliable kind of sync point that was needed.
    pub basis: SyncBasis,
}

/// The claim that the step count of `first` is `difference` more than that of `second`.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct StepDifference {
    first: usize,
    second: usize,
    difference: i64,
}

/// A sync point, with the participant that has it.
struct Candidate<'a> {
    /// The participant's clock if the value is a time, or else 0.
    clock: usize,
    participant: usize,
    point: &'a SyncPoint,
}

/// The warning for a rank whose steps could not be aligned.
pub fn not_aligned_notice() -> Notice {
    Notice::warning(
        NoticeKind::StepsNotAligned,
        "the steps could not be lined up with the other ranks', and keep their own numbers",
    )
}

/// The note for ranks whose steps were aligned only by [`SyncBasis::StepEnd`].
pub fn aligned_by_time_notice() -> Notice {
    let text =
        "no shared collective proves that the ranks' steps are the same: they were lined up by their times";
    Notice::note(NoticeKind::StepsAlignedByTime, text)
}

impl StepMatcher {
    /// Adds a participant, and returns its index. Only participants with the same `clock` are compared by time.
    pub fn add_participant(&mut self, clock: usize) -> usize {
        self.participants.push(Participant {
            clock,
            sync_points: Vec::new(),
        });
        self.participants.len() - 1
    }

    /// Adds sync points to a participant. At least its newest `keep` points are kept, and older ones may be dropped.
    pub fn add_sync_points(&mut self, participant: usize, new: Vec<SyncPoint>, keep: usize) {
        let points = &mut self.participants[participant].sync_points;
        points.extend(new);
        if points.len() / 2 > keep {
            points.drain(..points.len() - keep);
        }
    }

    /// Aligns the participants, using the kinds of sync point down to `least_reliable`.
    pub fn solve(&self, least_reliable: SyncBasis) -> StepAlignment {
        let count = self.participants.len();
        let mut alignment = StepAlignment {
            offsets: vec![0; count],
            groups: (0..count).collect(),
            basis: SyncBasis::Sequence,
        };
        for basis in SyncBasis::ALL {
            if basis > least_reliable || (basis.needs_clock() && !self.has_precise_clocks()) {
                continue;
            }
            for difference in self.differences_by_votes(basis) {
                if alignment.join(difference) {
                    alignment.basis = basis;
                }
            }
        }
        alignment
    }

    /// If the clocks may be off by a large part of a step, times would pair a step with its neighbour.
    fn has_precise_clocks(&self) -> bool {
        self.participants
            .iter()
            .flat_map(|participant| &participant.sync_points)
            .all(|point| point.basis != SyncBasis::StepEnd || self.clock_error <= point.slack)
    }

    /// The differences that the sync points of one kind vote for, with the most votes first.
    fn differences_by_votes(&self, basis: SyncBasis) -> Vec<StepDifference> {
        let clock_error = if basis.needs_clock() { self.clock_error } else { 0 };
        let mut votes: BTreeMap<StepDifference, u64> = BTreeMap::new();
        for [earlier, later] in self.sorted_candidates(basis).array_windows() {
            if earlier.agrees_with(later, clock_error) {
                *votes.entry(StepDifference::between(earlier, later)).or_default() += 1;
            }
        }
        let mut differences: Vec<StepDifference> = votes.keys().copied().collect();
        differences.sort_by_cached_key(|difference| Reverse(votes[difference]));
        differences
    }

    /// The sync points of one kind, in an order that puts those which agree next to each other.
    fn sorted_candidates(&self, basis: SyncBasis) -> Vec<Candidate<'_>> {
        let mut candidates = Vec::new();
        for (index, participant) in self.participants.iter().enumerate() {
            let clock = if basis.needs_clock() { participant.clock } else { 0 };
            for point in participant
                .sync_points
                .iter()
                .filter(|point| point.basis == basis)
            {
                candidates.push(Candidate {
                    clock,
                    participant: index,
                    point,
                });
            }
        }
        candidates.sort_by_key(|candidate| {
            let point = candidate.point;
            (candidate.clock, &point.label, point.value, candidate.participant)
        });
        candidates
    }
}

impl Candidate<'_> {
    /// Whether `later`, whose value is not smaller, is the same event on another participant.
    fn agrees_with(&self, later: &Self, clock_error: Time) -> bool {
        let slack = self
            .point
            .slack
            .min(later.point.slack)
            .saturating_add(clock_error);
        self.clock == later.clock
            && self.point.label == later.point.label
            && self.participant != later.participant
            && later.point.value.saturating_sub(self.point.value) <= slack
    }
}

impl StepDifference {
    /// The participant with the lower index becomes `first`, so that equal claims are counted together.
    fn between(one: &Candidate, other: &Candidate) -> Self {
        if one.participant > other.participant {
            return Self::between(other, one);
        }
        Self {
            first: one.participant,
            second: other.participant,
            difference: one.point.step.wrapping_sub(other.point.step) as i64,
        }
    }
}

impl StepAlignment {
    /// Moves the group of `second` into the group of `first`. Returns false if they were already one group.
    fn join(&mut self, claim: StepDifference) -> bool {
        let kept_group = self.groups[claim.first];
        let moved_group = self.groups[claim.second];
        if kept_group == moved_group {
            return false;
        }
        let shift = self.offsets[claim.first]
            .wrapping_add(claim.difference)
            .wrapping_sub(self.offsets[claim.second]);
        for (group, offset) in self.groups.iter_mut().zip(&mut self.offsets) {
            if *group == moved_group {
                *group = kept_group;
                *offset = offset.wrapping_add(shift);
            }
        }
        true
    }

    /// Divides `participants` into `(those of the largest group, the rest)`. In a tie, the first group is taken.
    pub fn split(&self, participants: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let mut sizes = vec![0; self.groups.len()];
        for &participant in participants {
            sizes[self.groups[participant]] += 1;
        }
        let largest = participants
            .iter()
            .map(|&participant| self.groups[participant])
            .min_by_key(|&group| Reverse(sizes[group]));
        participants
            .iter()
            .partition(|&&participant| Some(self.groups[participant]) == largest)
    }
}
