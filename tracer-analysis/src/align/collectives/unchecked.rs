//! Matches the collectives in which all members of a communicator take part.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::coverage::{StepCoverage, extend_range};
use super::result::MatchResult;
use super::signature::Signature;
use crate::align::identity::CollectiveId;
use crate::model::{Name, Slice};

/// The collectives of one communicator that have been seen on some ranks, and not yet checked.
#[derive(Default)]
pub(super) struct UncheckedCollectives {
    by_id: BTreeMap<CollectiveId, Occurrences>,
    /// For each rank, the range from the first collective that it showed to the last.
    ids_by_rank: BTreeMap<usize, Option<RangeInclusive<CollectiveId>>>,
}

/// What the ranks have shown of one collective.
struct Occurrences {
    rank_count: usize,
    /// The signature and the step on the first rank that showed it.
    signature: Signature,
    step: Option<u64>,
    /// What the ranks disagree on, in words.
    difference: Option<&'static str>,
}

impl UncheckedCollectives {
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn add(&mut self, rank: usize, id: CollectiveId, slice: &Slice, step: Option<u64>) {
        extend_range(self.ids_by_rank.entry(rank).or_default(), id);
        // An imported name has a number that counts transfers too, so it may differ between ranks.
        let signature = || Signature::of(Name::new(slice.operation()), slice);
        let known = self.by_id.entry(id).or_insert_with(|| Occurrences {
            rank_count: 0,
            signature: signature(),
            step,
            difference: None,
        });
        known.rank_count += 1;
        if known.signature != signature() {
            known.difference = Some("operation, type or size");
        } else if known.step.zip(step).is_some_and(|(first, own)| first != own) {
            known.difference = Some("step");
        }
    }

    /// Removes and checks the collectives that all `members` have passed, or all collectives if `is_final`.
    pub fn check(&mut self, members: &[usize], coverage: &StepCoverage, is_final: bool) -> Vec<MatchResult> {
        let ids_of = |rank: usize| self.ids_by_rank.get(&rank)?.as_ref();
        let last_common_id = members
            .iter()
            .map(|&rank| ids_of(rank).map(|ids| *ids.end()))
            .min()
            .flatten();
        let mut results = Vec::new();
        for (id, occurrences) in self
            .by_id
            .extract_if(.., |id, _| is_final || Some(*id) <= last_common_id)
        {
            let should_show = |rank: usize| {
                ids_of(rank).is_some_and(|ids| ids.contains(&id))
                    || occurrences
                        .step
                        .is_some_and(|step| coverage.has_whole_step(rank, step))
            };
            let expected_count = members.iter().filter(|&&rank| should_show(rank)).count();
            results.push(occurrences.result(id, expected_count));
        }
        results
    }
}

impl Occurrences {
    fn result(&self, id: CollectiveId, expected_count: usize) -> MatchResult {
        let label = || match id {
            CollectiveId::Sequence { number, .. } => format!("{} number {number}", self.signature.operation),
            CollectiveId::Position { step, nth } => format!("collective {} of step {step}", nth + 1),
        };
        let count = self.rank_count;
        if let Some(difference) = self.difference {
            MatchResult::Unmatched(format!("the ranks differ in the {difference} of {}", label()))
        } else if count < expected_count {
            MatchResult::Unmatched(format!("{} is on {count} of {expected_count} ranks", label()))
        } else if count == 1 {
            MatchResult::Alone
        } else {
            MatchResult::Matched
        }
    }
}
