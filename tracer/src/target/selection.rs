//! Tells trainers from the launchers and helpers around them.
//!
//! Launchers, data loader workers and compilers have torch and CANN mapped too. A trainer shows itself by the threads
//! that come with an open device, or else by having a rank that is not its parent's.

use std::collections::{BTreeMap, BTreeSet};

use super::candidate::Candidate;
use super::rank_variables::{named_rank, rank_and_device_values};
use crate::os::ProcessTree;

/// Processes are not read at one instant, so a chain of parents could form a loop.
const MAX_ANCESTORS: usize = 256;

/// The facts that decide whether a candidate is a trainer.
#[derive(Clone, Debug)]
pub(super) struct CandidateFacts {
    /// The nearest ancestor that is a candidate too.
    parent: Option<u32>,
    pub has_device: bool,
    pub has_rank: bool,
    rank_variables: Vec<Option<u32>>,
}

/// The facts of each candidate, by pid.
pub(super) fn facts_of(
    tree: &ProcessTree,
    candidates: &BTreeMap<u32, Candidate>,
) -> BTreeMap<u32, CandidateFacts> {
    let mut facts = BTreeMap::new();
    for (&pid, candidate) in candidates {
        let parent = tree
            .ancestors(pid)
            .find(|ancestor| candidates.contains_key(ancestor));
        // A child inherits its parent's descriptors.
        let has_inherited = parent.is_some_and(|parent| candidates[&parent].has_device_open);
        let candidate_facts = CandidateFacts {
            parent,
            has_device: candidate.has_device_threads || (candidate.has_device_open && !has_inherited),
            has_rank: named_rank(&candidate.environment).is_some(),
            rank_variables: rank_and_device_values(&candidate.environment),
        };
        facts.insert(pid, candidate_facts);
    }
    facts
}

/// Leaves out helpers, which are like the process that started them, and launchers, which start trainers.
pub(super) fn choose_among(facts: &BTreeMap<u32, CandidateFacts>, pids: &BTreeSet<u32>) -> Vec<u32> {
    let ancestors = |pid: &u32| {
        std::iter::successors(facts[pid].parent, |pid| facts[pid].parent)
            .take(MAX_ANCESTORS)
            .filter(|ancestor| pids.contains(ancestor))
    };
    let is_helper = |pid: &u32| ancestors(pid).any(|ancestor| facts[pid].is_helper_of(&facts[&ancestor]));
    let others: Vec<u32> = pids.iter().copied().filter(|pid| !is_helper(pid)).collect();
    let is_launcher = |pid: &u32| {
        !facts[pid].has_device
            && others
                .iter()
                .any(|other| ancestors(other).any(|ancestor| ancestor == *pid))
    };
    others.iter().copied().filter(|pid| !is_launcher(pid)).collect()
}

impl CandidateFacts {
    fn is_helper_of(&self, ancestor: &Self) -> bool {
        let has_same_rank = self.rank_variables == ancestor.rank_variables;
        if ancestor.has_device {
            has_same_rank || !self.has_device
        } else {
            has_same_rank && !self.has_device
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process is given as its parent or 0, whether it has a device, and its rank. Pids count from 1.
    fn chosen(processes: &[(u32, bool, Option<u32>)]) -> Vec<u32> {
        let facts_of = |&(parent, has_device, rank): &(u32, bool, Option<u32>)| CandidateFacts {
            parent: Some(parent).filter(|parent| *parent != 0),
            has_device,
            has_rank: rank.is_some(),
            rank_variables: vec![rank],
        };
        let facts: BTreeMap<u32, CandidateFacts> = (1..).zip(processes.iter().map(facts_of)).collect();
        choose_among(&facts, &facts.keys().copied().collect())
    }

    #[test]
    fn a_launcher_stands_for_its_ranks_and_not_for_their_workers() {
        for has_device in [true, false] {
            let ranks = [
                (0, false, None),
                (1, has_device, Some(0)),
                (1, has_device, Some(1)),
            ];
            assert_eq!(
                chosen(&[&ranks[..], &[(2, false, Some(0)), (4, false, Some(0))]].concat()),
                [2, 3]
            );
        }
    }

    #[test]
    fn a_trainer_that_starts_the_other_ranks_is_one_of_them() {
        assert_eq!(
            chosen(&[
                (0, true, None),
                (1, true, Some(1)),
                (1, false, None),
                (1, true, None)
            ]),
            [1, 2]
        );
    }

    #[test]
    fn children_with_devices_need_no_rank_of_their_own() {
        assert_eq!(
            chosen(&[
                (0, false, None),
                (1, true, None),
                (1, true, None),
                (1, false, None)
            ]),
            [2, 3]
        );
    }
}
