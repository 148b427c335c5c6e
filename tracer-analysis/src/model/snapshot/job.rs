//! The snapshot of a whole job.

use std::collections::BTreeSet;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::rank::RankSnapshot;
use crate::model::notice::Notice;
use crate::model::time::Time;

/// The state of all ranks of a job that could be read.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct JobSnapshot {
    /// The ranks that are running.
    pub ranks: Vec<RankSnapshot>,
    /// The processes of an engine that are no ranks, and give the ranks their work. Their rank numbers mean nothing.
    pub controllers: Vec<RankSnapshot>,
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
    /// Puts the snapshots of a job's hosts together. They may come in any order.
    pub fn of_hosts(hosts: Vec<Self>) -> Self {
        let mut job = Self::default();
        for host in hosts {
            job.ranks.extend(host.ranks);
            job.controllers.extend(host.controllers);
            job.dead.extend(host.dead);
            job.notices.extend(host.notices);
        }
        job.ranks
            .sort_by_cached_key(|snapshot| (snapshot.rank.rank, snapshot.rank.pid));
        job.dead.sort();
        job
    }

    /// This snapshot, with what a comparison with the previous one shows.
    pub fn after(mut self, earlier: &Self) -> Self {
        let earlier_ones = earlier.ranks.iter().chain(&earlier.controllers);
        let by_process: HashMap<_, _> = earlier_ones.map(|before| (before.process(), before)).collect();
        for snapshot in self.ranks.iter_mut().chain(&mut self.controllers) {
            if let Some(before) = by_process.get(&snapshot.process()) {
                snapshot.compare_with(before);
            }
        }
        self
    }

    /// Numbers an engine's workers in their order, if nothing has given them ranks that differ.
    pub fn number_unranked_workers(&mut self) {
        let is_unranked =
            |snapshot: &RankSnapshot| snapshot.rank.is_rank_inferred && snapshot.rank.role.is_some();
        let numbers: BTreeSet<u32> = self.ranks.iter().map(|snapshot| snapshot.rank.rank).collect();
        if numbers.len() < self.ranks.len() && self.ranks.iter().all(is_unranked) {
            self.ranks
                .sort_by_key(|snapshot| (snapshot.rank.host.clone(), snapshot.rank.pid));
            for (snapshot, number) in self.ranks.iter_mut().zip(0..) {
                snapshot.rank.rank = number;
            }
        }
    }

    /// Whether any rank made progress in any snapshot of the series.
    pub(crate) fn has_any_rank_advanced(&self) -> bool {
        self.ranks.iter().any(|rank| rank.has_advanced)
    }
}
