//! Takes the steps of all ranks, and checks the collectives of each communicator.

use std::collections::BTreeMap;

use super::coverage::StepCoverage;
use super::result::MatchResult;
use super::transfers::{Membership, UncheckedTransfers};
use super::unchecked::UncheckedCollectives;
use crate::align::identity::{Collective, CollectiveId, collectives_in};
use crate::model::{CollectiveMatching, Name, StepData, key};

/// Collectives are checked whenever a communicator has more than this, so that a long capture does not keep them all.
const MAX_UNCHECKED: usize = 4096;

/// A checker that counts how many collectives of a trace match across its ranks.
#[derive(Default)]
pub struct CollectiveMatcher {
    coverage: StepCoverage,
    communicators: BTreeMap<Name, CommunicatorState>,
    counts: CollectiveMatching,
}

/// The members of one communicator, and its collectives that have not yet been checked.
#[derive(Default)]
struct CommunicatorState {
    members: BTreeMap<usize, Membership>,
    /// Each collective is in both of these. Positions are used if any member has transfers, which make the sequence
    /// numbers differ, and that may be known only later.
    by_id: UncheckedCollectives,
    by_position: UncheckedCollectives,
    has_transfers: bool,
    transfers: UncheckedTransfers,
}

impl CollectiveMatcher {
    /// Adds a rank. Ranks are numbered from 0, in the order of these calls.
    pub fn add_rank(&mut self) {
        self.coverage.add_rank();
    }

    /// Adds a step of a rank. `is_aligned` says that its number means the same step on the other ranks.
    pub fn add_step_data(&mut self, rank: usize, data: &StepData, is_aligned: bool) {
        let step = data.step.filter(|_| is_aligned);
        let whole_step = data.whole_step().filter(|_| is_aligned);
        self.coverage.add(rank, whole_step);
        for mut collective in collectives_in(data) {
            if !is_aligned {
                collective.position = None;
                collective.id = collective
                    .id
                    .filter(|id| matches!(id, CollectiveId::Sequence { .. }));
            }
            let communicator = self
                .communicators
                .entry(collective.communicator.clone())
                .or_default();
            if let Some(result) = communicator.add(rank, &collective, step, whole_step) {
                result.add_to(&mut self.counts, collective.communicator);
            }
        }

        if self.communicators.values().any(CommunicatorState::is_full)
            && self.coverage.has_data_of_all_ranks()
        {
            self.check(false);
        }
    }

    /// Checks the remaining collectives, and returns the counts.
    pub fn finish(mut self) -> CollectiveMatching {
        self.check(true);
        self.counts
    }

    /// Checks the collectives that all members have passed, or all collectives if `is_final`.
    fn check(&mut self, is_final: bool) {
        for (name, communicator) in &mut self.communicators {
            for result in communicator.check(&self.coverage, is_final) {
                result.add_to(&mut self.counts, name);
            }
        }
    }
}

impl CommunicatorState {
    fn is_full(&self) -> bool {
        self.by_id.count() + self.transfers.count() > MAX_UNCHECKED
    }

    /// Adds a collective. Returns its result if that does not depend on the other ranks.
    fn add(
        &mut self,
        rank: usize,
        collective: &Collective,
        step: Option<u64>,
        whole_step: Option<u64>,
    ) -> Option<MatchResult> {
        let slice = collective.slice;
        let membership = self.members.entry(rank).or_default();
        membership.rank_in_group = slice.number(key::RANK_IN_GROUP).or(membership.rank_in_group);
        self.has_transfers |= !collective.kind.involves_all();

        if let Some(id) = collective.id {
            self.by_id.add(rank, id, slice, step);
            if let Some(position) = collective.position {
                self.by_position.add(rank, position, slice, step);
            }
            return None;
        }
        match whole_step {
            Some(step) => self.transfers.add(rank, step, collective, membership),
            None => Some(MatchResult::Alone),
        }
    }

    fn check(&mut self, coverage: &StepCoverage, is_final: bool) -> Vec<MatchResult> {
        let ranks: Vec<usize> = self.members.keys().copied().collect();
        let by_id = self.by_id.check(&ranks, coverage, is_final);
        let by_position = self.by_position.check(&ranks, coverage, is_final);
        let mut results = if self.has_transfers { by_position } else { by_id };
        results.extend(self.transfers.check(&self.members, coverage, is_final));
        results
    }
}
