//! Runs the comparisons between ranks.

use super::lateness::{LatenessByStep, lateness};
use super::matched::{MatchedCollective, match_collectives};
use super::peers::peer_groups;
use super::waiting::{Waiting, waiting_by_rank};
use super::{links, on_host, straggler};
use crate::analysis::finding::Finding;
use crate::analysis::summary::RankSummary;

/// How the ranks of a capture compare. `waiting` and `lateness` have one entry for each rank.
pub(in crate::analysis) struct RankComparison<'a> {
    pub ranks: &'a [RankSummary],
    pub matched: Vec<MatchedCollective<'a>>,
    pub waiting: Vec<Waiting>,
    /// The indices of the ranks of each group that does the same work.
    pub peer_groups: Vec<Vec<usize>>,
    pub lateness: Vec<LatenessByStep>,
}

impl<'a> RankComparison<'a> {
    pub fn of(ranks: &'a [RankSummary]) -> Self {
        let matched = match_collectives(ranks);
        let peer_groups = peer_groups(ranks);
        Self {
            ranks,
            waiting: waiting_by_rank(ranks, &matched),
            lateness: lateness(ranks, &peer_groups),
            matched,
            peer_groups,
        }
    }

    /// The slow ranks and links. A rank that is already slow for another reason is not also blamed for its link.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings =
            straggler::slow_ranks(self.ranks, &self.peer_groups, &self.lateness, &self.waiting);
        findings.extend(on_host::slow_ranks(self.ranks));
        if let Some(link) = links::slow_link(self.ranks, &self.matched, &self.waiting)
            && findings.iter().all(|finding| finding.rank != link.rank)
        {
            findings.push(link);
        }
        findings
    }

    /// How many ranks have a peer, and communicate with other captured ranks.
    pub fn compared_count(&self) -> usize {
        let is_compared = |&index: &usize| {
            let has_fused_kernels = !self.ranks[index].summary.by_fused_kernel.is_empty();
            !self.lateness[index].is_empty() && (self.waiting[index].shared > 0 || has_fused_kernels)
        };
        (0..self.ranks.len()).filter(is_compared).count()
    }
}
