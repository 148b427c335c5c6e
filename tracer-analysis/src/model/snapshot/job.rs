//! The snapshot of a whole job.

use serde::{Deserialize, Serialize};

use super::rank::RankSnapshot;
use crate::model::notice::Notice;
use crate::model::time::Time;

/// The state of all ranks of a job that could be read.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct JobSnapshot {
    /// The ranks that are running.
    pub ranks: Vec<RankSnapshot>,
    /// The ranks that a host should have but that have no process there, as `(rank, host)`.
    pub dead: Vec<DeadRank>,
    /// What could not be read.
    pub notices: Vec<Notice>,
    /// The time since the first snapshot of the series began.
    pub length: Time,
}

/// A rank that its host should have, and of which no process is left there.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct DeadRank {
    /// Its number in the job.
    pub rank: u32,
    /// The host on which it ran.
    pub host: String,
}

impl JobSnapshot {
    /// Adds the snapshot of another host.
    pub fn merge(&mut self, other: Self) {
        self.ranks.extend(other.ranks);
        self.dead.extend(other.dead);
        self.notices.extend(other.notices);
        self.ranks
            .sort_by_key(|snapshot| (snapshot.rank.rank, snapshot.rank.pid));
    }

    /// This snapshot, with what a comparison with the previous one shows.
    pub fn after(mut self, earlier: &Self) -> Self {
        for snapshot in &mut self.ranks {
            if let Some(before) = earlier.ranks.iter().find(|before| before.rank == snapshot.rank) {
                snapshot.compare_with(before);
            }
        }
        self
    }

    /// Whether any rank made progress in any snapshot of the series.
    pub(crate) fn has_any_rank_advanced(&self) -> bool {
        self.ranks.iter().any(|rank| rank.has_advanced)
    }
}
