//! Sums up the units of any number of ranks, and matches their collectives.

use anyhow::Result;

use super::MergeTarget;
use crate::align::CollectiveMatcher;
use crate::analysis::{RankSummary, Summary};
use crate::model::{CaptureOutcome, CollectiveMatching, Notice, NoticeKind, Rank, StepData};

/// The kinds of notice that are about the ranks together, and so are found anew whenever ranks are put together.
pub const JOINT_NOTICES: [NoticeKind; 3] = [
    NoticeKind::CollectivesUnmatched,
    NoticeKind::RanksInferred,
    NoticeKind::RanksRepeated,
];

#[derive(Default)]
pub struct SummaryBuilder {
    ranks: Vec<RankSummary>,
    matcher: CollectiveMatcher,
}

impl SummaryBuilder {
    /// Returns the number by which its units are given.
    pub fn add_rank(&mut self, rank: Rank) -> usize {
        self.matcher.add_rank();
        self.ranks.push(RankSummary {
            rank,
            summary: Summary::default(),
        });
        self.ranks.len() - 1
    }

    pub fn rank(&self, index: usize) -> &Rank {
        &self.ranks[index].rank
    }

    pub fn add(&mut self, index: usize, unit: &StepData) {
        let RankSummary { rank, summary } = &mut self.ranks[index];
        summary.add(unit);
        self.matcher.add_unit(index, unit, !rank.has_own_steps);
    }

    /// Adds to the ending what is found of the ranks together.
    pub fn conclude(&mut self, ending: &mut CaptureOutcome) {
        if self.ranks.len() > 1 {
            let matching = std::mem::take(&mut self.matcher).finish();
            ending
                .notices
                .extend(joint_notices(self.ranks.iter().map(|it| &it.rank), &matching));
            ending.collectives = Some(matching);
        }
    }

    /// In order of rank.
    pub fn into_ranks(mut self) -> Vec<RankSummary> {
        self.ranks.sort_by_key(|it| (it.rank.rank, it.rank.pid));
        self.ranks
    }
}

impl MergeTarget for SummaryBuilder {
    fn admit(&mut self, rank: Rank) -> Result<usize> {
        Ok(self.add_rank(rank))
    }

    fn take(&mut self, index: usize, unit: &StepData) -> Result<()> {
        self.add(index, unit);
        Ok(())
    }
}

fn joint_notices<'a>(ranks: impl Iterator<Item = &'a Rank>, matching: &CollectiveMatching) -> Vec<Notice> {
    let [unmatched, inferred, repeated] = JOINT_NOTICES;
    let mut notices = Vec::new();
    if let Some(example) = &matching.example {
        let text = format!(
            "{} collectives could not be matched across ranks; the first: {example}",
            matching.unmatched
        );
        notices.push(Notice::note(unmatched, text));
    }
    let mut numbers: Vec<(u32, bool)> = ranks.map(|rank| (rank.rank, rank.is_rank_inferred)).collect();
    numbers.sort_unstable();
    let guessed = numbers
        .iter()
        .filter(|(_, is_inferred)| *is_inferred)
        .map(|(number, _)| *number);
    let twice = numbers
        .array_windows()
        .filter(|[a, b]| a.0 == b.0)
        .map(|[a, _]| a.0);
    let found = [
        Notice::note(
            inferred,
            "the job's variables name no rank, so this is the highest in its communicators",
        )
        .for_ranks(guessed),
        Notice::note(repeated, "several processes have this number")
            .with_advice("They may be of different jobs, or of one that was restarted.")
            .for_ranks(twice),
    ];
    notices.extend(found.into_iter().filter(|notice| !notice.ranks.is_empty()));
    notices
}
