//! Compares the layout in the report with that of the generated job.

use std::ops::Range;

use tracer_analysis::analysis::{RankSummary, Report};
use tracer_analysis::model::Layout;

use crate::capture::summarize;
use crate::case::Case;

/// Of the degrees above 1, at least this share must be known in each form of the captures.
const MIN_KNOWN_PERCENT: usize = 60;

/// How one form of the captures did.
#[derive(Default)]
struct LayoutTally {
    /// For each of [`Layout::NAMES`], the jobs in which the degree is above 1.
    present: [usize; 5],
    /// Those of them in which it is known.
    known: [usize; 5],
    mistakes: Vec<String>,
}

/// Checks each job as it was recorded, and as a live capture, which has the world size and no other metadata.
pub fn check_layouts(seeds: Range<u64>) {
    let mut recorded = LayoutTally::default();
    let mut live = LayoutTally::default();
    for seed in seeds {
        let case = Case::of_seed(seed);
        let mut ranks = summarize(&case);
        recorded.add(seed, &case, &ranks);
        for RankSummary { rank, .. } in &mut ranks {
            rank.imported = None;
            rank.world_size = Some(case.job.layout.world() as u32);
        }
        live.add(seed, &case, &ranks);
    }
    let tallies = [("as recorded", recorded), ("live", live)];
    for (form, tally) in &tallies {
        println!(
            "{form}: {:?} known of {:?} {:?}",
            tally.known,
            tally.present,
            Layout::NAMES
        );
    }
    for (form, tally) in &tallies {
        assert!(
            tally.mistakes.is_empty(),
            "{form}:\n{}",
            tally.mistakes.join("\n")
        );
        let known: usize = tally.known.iter().sum();
        let present: usize = tally.present.iter().sum();
        assert!(
            100 * known >= MIN_KNOWN_PERCENT * present,
            "{form}: {known} of {present}"
        );
    }
}

impl LayoutTally {
    fn add(&mut self, seed: u64, case: &Case, ranks: &[RankSummary]) {
        let job = case.job.layout;
        let truth = [job.tensor, job.pipeline, job.data, job.context, job.expert];
        let found = Report::of(ranks).shape.layout.degrees;
        for (index, degree) in found.degrees().into_iter().enumerate() {
            if degree.is_some_and(|degree| degree as usize != truth[index]) {
                let name = Layout::NAMES[index];
                self.mistakes
                    .push(format!("seed {seed}: {name} in {found:?}, for {job:?}"));
            }
            if truth[index] > 1 {
                self.present[index] += 1;
                self.known[index] += usize::from(degree.is_some());
            }
        }
    }
}
