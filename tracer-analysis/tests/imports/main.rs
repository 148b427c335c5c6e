//! Checks what is read from other profilers' captures, from the files to the steps.

mod files;
mod graphs;
mod groups;
mod known_answers;
mod real;
mod repeated;
mod unfinished;

use std::path::Path;

use anyhow::Result;
use tracer_analysis::analysis::RankSummary;
use tracer_analysis::merge::{Inputs, MergeTarget, Selection, merge};
use tracer_analysis::model::{CaptureOutcome, Category, NoticeKind, Rank, Slice, StepData};

/// A rank with all its steps, as they are after being written to a trace and read back.
struct ReadRank {
    rank: Rank,
    steps: Vec<StepData>,
}

#[derive(Default)]
struct ReadRanks(Vec<ReadRank>);

impl MergeTarget for ReadRanks {
    fn on_rank(&mut self, rank: Rank) -> Result<usize> {
        self.0.push(ReadRank {
            rank,
            steps: Vec::new(),
        });
        Ok(self.0.len() - 1)
    }

    fn on_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.0[rank_index].steps.push(step.clone());
        Ok(())
    }
}

impl ReadRank {
    /// The collectives of all steps, in order of start.
    fn collectives(&self) -> Vec<&Slice> {
        let slices = self.steps.iter().flat_map(|step| &step.slices);
        let mut collectives: Vec<&Slice> = slices
            .filter(|slice| slice.category == Category::Collective)
            .collect();
        collectives.sort_by_key(|slice| slice.start);
        collectives
    }

    /// The number of kernels and collectives in each step.
    fn work_counts(&self) -> Vec<usize> {
        let count = |step: &StepData| {
            step.slices
                .iter()
                .filter(|slice| slice.category.is_work())
                .count()
        };
        self.steps.iter().map(count).collect()
    }
}

/// What `report` reads.
struct Summarized {
    ranks: Vec<RankSummary>,
    outcome: CaptureOutcome,
}

impl Summarized {
    fn whole_steps(&self, rank: usize) -> Vec<u64> {
        let steps = self.ranks[rank].summary.whole_steps();
        steps.filter_map(|step| step.step).collect()
    }

    fn notice_kinds(&self) -> Vec<NoticeKind> {
        self.outcome
            .notices
            .iter()
            .map(|notice| notice.kind.clone())
            .collect()
    }
}

fn read(path: &Path) -> Vec<ReadRank> {
    let parts = Inputs::find(&[path.into()], None).unwrap().into_parts().unwrap();
    let mut ranks = ReadRanks::default();
    merge(&parts, &Selection::default())
        .unwrap()
        .write(&mut ranks)
        .unwrap();
    ranks.0
}

fn summarize(path: &Path) -> Result<Summarized> {
    let (ranks, outcome) = Inputs::find(&[path.into()], None)?.summarize(&Selection::default())?;
    Ok(Summarized { ranks, outcome })
}
