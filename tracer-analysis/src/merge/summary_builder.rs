//! Sums up the steps of any number of ranks, and matches their collectives.

use anyhow::Result;

use super::target::MergeTarget;
use crate::align::CollectiveMatcher;
use crate::analysis::{RankSummary, Summary};
use crate::model::{CaptureOutcome, CollectiveMatching, Notice, NoticeKind, Rank, StepData};

/// These notices are about the ranks together. They are found again whenever ranks are put together.
pub const CROSS_RANK_NOTICES: [NoticeKind; 3] = [
    NoticeKind::CollectivesUnmatched,
    NoticeKind::RanksInferred,
    NoticeKind::RanksRepeated,
];

/// Builds a summary for each rank, one step at a time.
#[derive(Default)]
pub struct SummaryBuilder {
    ranks: Vec<RankSummary>,
    matcher: CollectiveMatcher,
}

impl SummaryBuilder {
    /// Returns the index by which the rank's steps are given.
    pub fn add_rank(&mut self, rank: Rank) -> usize {
        self.matcher.add_rank();
        self.ranks.push(RankSummary {
            rank,
            summary: Summary::default(),
        });
        self.ranks.len() - 1
    }

    pub fn rank(&self, rank_index: usize) -> &Rank {
        &self.ranks[rank_index].rank
    }

    pub fn add_step(&mut self, rank_index: usize, step: &StepData) {
        let RankSummary { rank, summary } = &mut self.ranks[rank_index];
        summary.add(step);
        self.matcher.add_step_data(rank_index, step, !rank.has_own_steps);
    }

    /// Adds to the outcome what is found about the ranks together. Call it once, after the last step.
    pub fn add_cross_rank_results(&mut self, outcome: &mut CaptureOutcome) {
        if self.ranks.len() > 1 {
            let matching = std::mem::take(&mut self.matcher).finish();
            outcome.notices.extend(unmatched_collectives(&matching));
            outcome.notices.extend(self.doubtful_rank_numbers());
            outcome.collectives = Some(matching);
        }
    }

    /// Returns the summaries in order of rank.
    pub fn into_ranks(mut self) -> Vec<RankSummary> {
        self.ranks
            .sort_by_key(|summary| (summary.rank.rank, summary.rank.pid));
        self.ranks
    }

    /// The notices about ranks whose numbers were inferred, or occur twice.
    fn doubtful_rank_numbers(&self) -> impl Iterator<Item = Notice> {
        let ranks = || self.ranks.iter().map(|summary| &summary.rank);
        let inferred = ranks().filter(|rank| rank.is_rank_inferred).map(|rank| rank.rank);
        let mut numbers: Vec<u32> = ranks().map(|rank| rank.rank).collect();
        numbers.sort_unstable();
        let repeated = numbers
            .array_windows()
            .filter_map(|[number, next]| (number == next).then_some(*number));

        let inferred_text = "the job's variables name no rank, so this is the highest in its communicators";
        let notices = [
            Notice::note(NoticeKind::RanksInferred, inferred_text).for_ranks(inferred),
            Notice::note(NoticeKind::RanksRepeated, "several processes have this number")
                .with_advice("They may be of different jobs, or of one that was restarted.")
                .for_ranks(repeated),
        ];
        notices.into_iter().filter(|notice| !notice.ranks.is_empty())
    }
}

impl MergeTarget for SummaryBuilder {
    fn on_rank(&mut self, rank: Rank) -> Result<usize> {
        Ok(self.add_rank(rank))
    }

    fn on_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.add_step(rank_index, step);
        Ok(())
    }
}

fn unmatched_collectives(matching: &CollectiveMatching) -> Option<Notice> {
    let example = matching.example.as_ref()?;
    let text = format!(
        "{} collectives could not be matched across ranks; the first: {example}",
        matching.unmatched
    );
    Some(Notice::note(NoticeKind::CollectivesUnmatched, text))
}
