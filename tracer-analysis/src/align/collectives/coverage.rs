//! Which steps each rank has recorded.

use std::ops::RangeInclusive;

/// For each rank, the range of the steps that it has recorded from start to end.
#[derive(Default)]
pub(super) struct StepCoverage {
    ranks: Vec<RankCoverage>,
}

#[derive(Default)]
struct RankCoverage {
    has_data: bool,
    whole_steps: Option<RangeInclusive<u64>>,
}

impl StepCoverage {
    pub fn add_rank(&mut self) {
        self.ranks.push(RankCoverage::default());
    }

    /// Notes that a rank has delivered data, which may be a whole step.
    pub fn add(&mut self, rank: usize, whole_step: Option<u64>) {
        let coverage = &mut self.ranks[rank];
        coverage.has_data = true;
        if let Some(step) = whole_step {
            extend_range(&mut coverage.whole_steps, step);
        }
    }

    pub fn has_data_of_all_ranks(&self) -> bool {
        self.ranks.iter().all(|coverage| coverage.has_data)
    }

    pub fn has_whole_step(&self, rank: usize, step: u64) -> bool {
        self.ranks[rank]
            .whole_steps
            .as_ref()
            .is_some_and(|steps| steps.contains(&step))
    }

    /// The last whole step that all these ranks have reached.
    pub fn last_common_step(&self, ranks: impl Iterator<Item = usize>) -> Option<u64> {
        let last_step = |rank: usize| self.ranks[rank].whole_steps.as_ref().map(|steps| *steps.end());
        ranks.map(last_step).min().flatten()
    }
}

/// Extends a range so that it contains `value`. `None` is the empty range.
pub(super) fn extend_range<T: Copy + Ord>(range: &mut Option<RangeInclusive<T>>, value: T) {
    *range = Some(match range {
        Some(range) => value.min(*range.start())..=value.max(*range.end()),
        None => value..=value,
    });
}
