//! Sums up the steps of any number of ranks, and matches their collectives.

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;

use super::kernel_file::KernelFile;
use super::target::MergeTarget;
use crate::align::CollectiveMatcher;
use crate::analysis::{KernelStore, RankSummary, Summary};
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
    kernel_store: Option<Arc<dyn KernelStore>>,
}

impl SummaryBuilder {
    /// Gives the summaries an empty file for what grows with each kernel.
    pub fn keep_kernels_in(&mut self, file: File) {
        self.kernel_store = Some(Arc::new(KernelFile::new(file)));
    }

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

    pub fn replace_rank(&mut self, rank_index: usize, rank: Rank) {
        self.ranks[rank_index].rank = rank;
    }

    pub fn add_step(&mut self, rank_index: usize, step: &StepData) {
        let RankSummary { rank, summary } = &mut self.ranks[rank_index];
        summary.add(step);
        if let Some(store) = &self.kernel_store {
            summary.store_newest_kernels(store);
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Report;
    use crate::model::{Category, DeviceCoverage, MICROSECOND, SECOND, Slice, Time, Track, key};

    const KERNELS_IN_STEP: Time = 10_000;

    /// The ranks meet at the end of each step. Rank 1 computes for longer.
    fn step(rank: u32, number: u64) -> StepData {
        let start = number as Time * SECOND;
        let pace = (60 + 30 * Time::from(rank)) * MICROSECOND;
        let kernel = |index| {
            let track = Track::Stream { device: rank, id: 1 };
            let kernel_start = start + index * pace;
            Slice::new(
                Category::Kernel,
                "MatMul".into(),
                track,
                kernel_start,
                kernel_start + pace,
            )
        };
        let mut slices: Vec<Slice> = (0..KERNELS_IN_STEP).map(kernel).collect();
        let collective = slices.push_mut(Slice::new(
            Category::Collective,
            "hcom_allReduce_".into(),
            Track::Communicator("world".into()),
            start + KERNELS_IN_STEP * pace,
            start + SECOND,
        ));
        collective.set(key::SEQUENCE, number);
        StepData {
            step: Some(number),
            start,
            end: start + SECOND,
            device: Some(DeviceCoverage::default()),
            slices,
            ..StepData::default()
        }
    }

    fn summaries(kernel_file: Option<File>) -> Vec<RankSummary> {
        let mut builder = SummaryBuilder::default();
        if let Some(file) = kernel_file {
            builder.keep_kernels_in(file);
        }
        for rank in 0..2 {
            let index = builder.add_rank(Rank {
                rank,
                ..Rank::default()
            });
            for number in 1..=8 {
                builder.add_step(index, &step(rank, number));
            }
        }
        builder.into_ranks()
    }

    fn findings(summaries: &[RankSummary]) -> Vec<String> {
        let findings = Report::of(summaries).findings;
        findings.into_iter().map(|finding| finding.text).collect()
    }

    #[test]
    fn kernels_in_a_file_give_the_same_report_and_so_do_those_that_the_file_does_not_take() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let in_memory = summaries(None);
        let mut in_file = summaries(Some(file.reopen().unwrap()));
        let read_only = File::open(file.path()).unwrap();

        assert!(read_only.metadata().unwrap().len() > 0);
        assert_eq!(Report::of(&in_memory).slow_ranks().to_string(), "1");
        assert_eq!(findings(&in_file), findings(&in_memory));
        assert_eq!(findings(&summaries(Some(read_only))), findings(&in_memory));
        for RankSummary { summary, .. } in &mut in_file {
            *summary = Summary::unpack(&summary.pack().unwrap()).unwrap();
        }
        assert_eq!(findings(&in_file), findings(&in_memory));
    }

    #[test]
    fn kernels_that_cannot_be_read_back_are_not_replayed_as_idle_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write_only = File::create(file.path()).unwrap();

        assert!(Report::of(&summaries(Some(write_only))).replay.is_none());
    }
}
