//! Finds by how many steps the counts of several members differ. A member is a rank, or a file of ranks.
//!
//! Two marks that agree are a vote for one difference between two members. Surer kinds of mark are used first, and
//! within a kind the differences with most votes, until all that can be are joined.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::sync_points::{SyncBasis, SyncPoint};
use crate::model::{Notice, NoticeKind, Time};

#[derive(Default)]
pub struct StepMatcher {
    members: Vec<Member>,
    /// How far two members' times may be apart although they name the same clock.
    pub clock_error: Time,
}

#[derive(Default)]
struct Member {
    clock: usize,
    marks: Vec<SyncPoint>,
}

#[derive(Debug)]
pub struct StepAlignment {
    /// What to add to each member's count for that of its group.
    pub offsets: Vec<i64>,
    /// Members that could be joined have the same number here.
    pub groups: Vec<usize>,
    /// The least sure kind of mark that was needed.
    pub basis: SyncBasis,
}

pub fn unaligned() -> Notice {
    Notice::warning(
        NoticeKind::StepsNotAligned,
        "the steps could not be lined up with the other ranks', and keep their own numbers",
    )
}

pub fn weakly_aligned() -> Notice {
    let text =
        "no shared collective proves that the ranks' steps are the same: they were lined up by their times";
    Notice::note(NoticeKind::StepsAlignedByTime, text)
}

impl StepMatcher {
    /// Only members with the same `clock` are compared by time.
    pub fn add_member(&mut self, clock: usize) -> usize {
        self.members.push(Member {
            clock,
            marks: Vec::new(),
        });
        self.members.len() - 1
    }

    /// Of all that a member has been given, at least the newest `keep` marks stay.
    pub fn add_sync_points(&mut self, member: usize, new: Vec<SyncPoint>, keep: usize) {
        let marks = &mut self.members[member].marks;
        marks.extend(new);
        if marks.len() / 2 > keep {
            marks.drain(..marks.len() - keep);
        }
    }

    pub fn solve(&self, least_sure: SyncBasis) -> StepAlignment {
        let count = self.members.len();
        let mut alignment = StepAlignment {
            offsets: vec![0; count],
            groups: (0..count).collect(),
            basis: SyncBasis::Sequence,
        };
        let is_usable =
            |basis: &SyncBasis| *basis <= least_sure && (!basis.needs_clock() || self.has_fine_clocks());
        for basis in SyncBasis::ALL.into_iter().filter(is_usable) {
            for (first, second, difference) in self.votes(basis) {
                if alignment.join(first, second, difference) {
                    alignment.basis = basis;
                }
            }
        }
        alignment
    }

    /// With clocks that are off by much of a step, time would pair a step with its neighbour.
    fn has_fine_clocks(&self) -> bool {
        let mut marks = self.members.iter().flat_map(|member| &member.marks);
        marks.all(|mark| mark.basis != SyncBasis::StepEnd || self.clock_error <= mark.slack)
    }

    /// Two members, and the first's count less the second's. Those with most votes come first.
    fn votes(&self, basis: SyncBasis) -> Vec<(usize, usize, i64)> {
        let mut marks = Vec::new();
        for (index, member) in self.members.iter().enumerate() {
            let clock = if basis.needs_clock() { member.clock } else { 0 };
            let wanted = member.marks.iter().filter(|mark| mark.basis == basis);
            marks.extend(wanted.map(|mark| ((clock, &mark.label), index, mark)));
        }
        marks.sort_by_key(|(kind, index, mark)| (*kind, mark.value, *index));

        let error = if basis.needs_clock() { self.clock_error } else { 0 };
        let mut votes: BTreeMap<(usize, usize, i64), u64> = BTreeMap::new();
        for [(kind, first, earlier), (other_kind, second, later)] in marks.array_windows() {
            let slack = earlier.slack.min(later.slack).saturating_add(error);
            if kind == other_kind && first != second && later.value.saturating_sub(earlier.value) <= slack {
                let difference = earlier.step.wrapping_sub(later.step) as i64;
                let vote = (*first, *second, difference).min((*second, *first, difference.wrapping_neg()));
                *votes.entry(vote).or_default() += 1;
            }
        }
        let mut votes: Vec<_> = votes.into_iter().collect();
        votes.sort_by_key(|(_, count)| Reverse(*count));
        votes.into_iter().map(|(vote, _)| vote).collect()
    }
}

impl StepAlignment {
    /// Returns whether the two were apart.
    fn join(&mut self, first: usize, second: usize, difference: i64) -> bool {
        let (kept, dissolved) = (self.groups[first], self.groups[second]);
        if kept == dissolved {
            return false;
        }
        let shift = self.offsets[first]
            .wrapping_add(difference)
            .wrapping_sub(self.offsets[second]);
        for (group, offset) in self
            .groups
            .iter_mut()
            .zip(&mut self.offsets)
            .filter(|it| *it.0 == dissolved)
        {
            (*group, *offset) = (kept, offset.wrapping_add(shift));
        }
        true
    }

    /// Splits `members` into those of the largest group, which on a tie is the first, and the rest.
    pub fn split(&self, members: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let mut sizes = vec![0; self.groups.len()];
        members.iter().for_each(|member| sizes[self.groups[*member]] += 1);
        let largest = members
            .iter()
            .map(|member| self.groups[*member])
            .min_by_key(|group| Reverse(sizes[*group]));
        members
            .iter()
            .partition(|member| Some(self.groups[**member]) == largest)
    }
}
