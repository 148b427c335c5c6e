//! Groups the ranks that are at the same point of their code, so that each stack is shown once.

use crate::analysis::hang::{HangDiagnosis, HangVerdict};
use crate::model::language::phrase;
use crate::model::snapshot::{JobSnapshot, RankSnapshot};

/// The part that a rank has in a hang.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Culprit,
    Suspect,
    /// The rank only waits for others.
    Victim,
}

/// Ranks that are at the same point of their code and have the same role. There is at least one.
pub(super) struct SimilarRanks<'a> {
    pub ranks: Vec<&'a RankSnapshot>,
    pub role: Option<Role>,
}

impl Role {
    pub fn of(rank: &RankSnapshot, diagnosis: &HangDiagnosis) -> Option<Self> {
        if diagnosis.culprits.contains(&rank.rank.rank) {
            Some(Self::Culprit)
        } else if diagnosis.suspects.contains(&rank.rank.rank) {
            Some(Self::Suspect)
        } else if diagnosis.verdict == HangVerdict::Hung && rank.main_thread().is_waiting() {
            Some(Self::Victim)
        } else {
            None
        }
    }

    /// The word for it in text and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Culprit => phrase("culprit"),
            Self::Suspect => phrase("suspect"),
            Self::Victim => phrase("victim"),
        }
    }
}

/// Sorts all ranks into sets. Culprits and suspects come first, and then the smallest sets.
pub(super) fn similar_ranks<'a>(job: &'a JobSnapshot, diagnosis: &HangDiagnosis) -> Vec<SimilarRanks<'a>> {
    let mut sets: Vec<SimilarRanks> = Vec::new();
    for rank in &job.ranks {
        let role = Role::of(rank, diagnosis);
        let thread = rank.main_thread();
        let is_similar = |set: &&mut SimilarRanks| {
            let other = set.ranks[0].main_thread();
            let is_at_same_point =
                other.is_at_same_location(thread) && other.blocked.is_some() == thread.blocked.is_some();
            let are_idle = set.ranks[0].is_idle() && rank.is_idle();
            (is_at_same_point || are_idle) && set.role == role
        };
        match sets.iter_mut().find(is_similar) {
            Some(set) => set.ranks.push(rank),
            None => sets.push(SimilarRanks {
                ranks: vec![rank],
                role,
            }),
        }
    }
    sets.sort_by_key(|set| {
        let is_blamed = matches!(set.role, Some(Role::Culprit | Role::Suspect));
        (!is_blamed, set.ranks.len())
    });
    sets
}
