//! Chooses the ranks that are worth looking at: those that a finding names, and a healthy peer of each.

use super::report::Report;
use super::summary::RankSummary;

impl Report {
    /// The nearest rank that does the same work as this one, and that no comparison of ranks names.
    ///
    /// Where there is none, as when a whole stage is slow, it is the nearest healthy rank of any kind.
    pub fn healthy_peer(&self, summaries: &[RankSummary], rank: u32) -> Option<u32> {
        let own = summaries.iter().position(|summary| summary.rank.rank == rank)?;
        let slow = self.slow_ranks();
        let others = summaries.iter().enumerate().filter(|(_, summary)| {
            let number = summary.rank.rank;
            number != rank && !slow.contains(number.into()) && !summary.summary.steps.is_empty()
        });
        let distance = |(index, summary): &(usize, &RankSummary)| {
            let is_unlike = self.groups.get(*index) != self.groups.get(own);
            (is_unlike, summary.rank.rank.abs_diff(rank))
        };
        others.min_by_key(distance).map(|(_, summary)| summary.rank.rank)
    }
}
