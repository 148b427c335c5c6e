//! Chooses what is replayed: the ranks, and the steps that all of them have recorded whole.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::kernel_types::KernelTypes;
use crate::analysis::matching::Matching;
use crate::analysis::statistics::median;
use crate::analysis::summary::{Kernel, RankSummary, Summary};
use crate::model::{SECOND, Time};

/// A longer step comes from a damaged file. The limit keeps sums of times from overflowing.
const MAX_STEP_LENGTH: Time = 24 * 3600 * SECOND;
/// A capture without steps is cut down to its shared collectives if each rank has this many.
const MIN_COLLECTIVES_TO_TRIM: usize = 3;

/// The ranks and steps to replay.
#[derive(Default)]
pub(super) struct Rounds {
    /// The index of each lane's rank.
    pub rank_indices: Vec<usize>,
    pub rounds: Vec<Round>,
}

/// One step of all lanes.
pub(super) struct Round {
    pub number: Option<u64>,
    pub windows: Vec<Window>,
}

/// The part of one rank's timeline that is in a round.
pub(super) struct Window {
    /// The steps, as indices into the rank's summary.
    pub steps: Range<usize>,
    /// The times on the rank's own clock.
    pub start: Time,
    pub end: Time,
    /// Work that starts before this is not in the window.
    pub work_start: Time,
}

impl Window {
    /// The window's kernels, with the job's type indices, and times from the window's start.
    pub fn kernels(&self, summary: &Summary, lane: usize, types: &KernelTypes) -> Vec<Kernel> {
        let steps = &summary.timeline.steps[self.steps.clone()];
        let mut kernels: Vec<Kernel> = steps
            .iter()
            .flat_map(|step| step.kernels())
            .filter(|kernel| self.contains(kernel.start, kernel.end))
            .map(|kernel| Kernel {
                type_index: types.job_index(lane, kernel.type_index),
                start: kernel.start - self.start,
                end: kernel.end - self.start,
                launch: kernel.launch,
            })
            .collect();
        if steps.len() > 1 {
            kernels.sort_by_key(|kernel| kernel.start);
        }
        kernels
    }

    pub fn contains(&self, start: Time, end: Time) -> bool {
        self.work_start <= start && end <= self.end
    }

    fn is_plausible(&self) -> bool {
        let earliest = self.start.min(self.work_start);
        self.start <= self.end && self.end.saturating_sub(earliest) < MAX_STEP_LENGTH
    }
}

impl Rounds {
    pub fn of(ranks: &[RankSummary], matching: &Matching) -> Self {
        let by_steps = Self::by_steps(ranks, matching);
        if by_steps.rank_indices.len() > 1 && !by_steps.rounds.is_empty() {
            return by_steps;
        }
        // Steps that are aligned, and still cannot be used, would be no better all together.
        let aligned_count = matching
            .step_numbers
            .iter()
            .filter(|numbers| numbers.iter().any(Option::is_some));
        let has_own_steps = ranks.iter().any(|captured| captured.rank.has_own_steps);
        if aligned_count.count() > 1 && !has_own_steps {
            return Self::default();
        }
        Self::whole_capture(ranks, matching)
    }

    fn by_steps(ranks: &[RankSummary], matching: &Matching) -> Self {
        let mut usable: Vec<BTreeMap<u64, Window>> = ranks
            .iter()
            .zip(&matching.step_numbers)
            .map(|(rank, numbers)| usable_steps(&rank.summary, numbers))
            .collect();
        drop_evaluation_and_checkpoints(ranks, matching, &mut usable);

        // A rank that lacks most steps is left out, so that it does not take them from all others.
        let counts = usable
            .iter()
            .map(|steps| steps.len() as Time)
            .filter(|&count| count > 0);
        let min_count = (median(counts).unwrap_or(1) as usize).div_ceil(2);
        let rank_indices: Vec<usize> = (0..ranks.len())
            .filter(|&index| usable[index].len() >= min_count)
            .collect();
        let Some(&first) = rank_indices.first() else {
            return Self::default();
        };
        let mut numbers: Vec<u64> = usable[first].keys().copied().collect();
        numbers.retain(|number| {
            rank_indices
                .iter()
                .all(|&index| usable[index].contains_key(number))
        });
        let rounds = numbers.into_iter().map(|number| Round {
            number: Some(number),
            windows: rank_indices
                .iter()
                .filter_map(|&index| usable[index].remove(&number))
                .collect(),
        });
        Self {
            rounds: rounds.collect(),
            rank_indices,
        }
    }

    fn whole_capture(ranks: &[RankSummary], matching: &Matching) -> Self {
        let mut rank_indices = Vec::new();
        let mut windows = Vec::new();
        for (index, rank) in ranks.iter().enumerate() {
            if let Some(window) = shared_window(&rank.summary, index, matching) {
                rank_indices.push(index);
                windows.push(window);
            }
        }
        Self {
            rank_indices,
            rounds: vec![Round {
                number: None,
                windows,
            }],
        }
    }
}

/// The steps whose device data can be trusted, by their aligned numbers.
fn usable_steps(summary: &Summary, numbers: &[Option<u64>]) -> BTreeMap<u64, Window> {
    // If up to 1% of a step's kernels are missing, its times change little.
    let max_missing = summary.kernels / 100 / summary.steps.len().max(1) as u64;
    let timeline = &summary.timeline.steps;
    // A step that is known only by its work starts when the work of the step before it ends.
    let lead = |index: usize| {
        let before = index.checked_sub(1)?;
        let is_next = numbers[before]?.checked_add(1) == numbers[index];
        is_next.then(|| timeline[index].work_start.saturating_sub(timeline[before].end))
    };
    let usual_lead = median((0..timeline.len()).filter_map(lead)).unwrap_or(0);

    let mut windows = BTreeMap::new();
    for (index, (step, times)) in summary.steps.iter().zip(timeline).enumerate() {
        let inferred_start = times.work_start.saturating_sub(lead(index).unwrap_or(usual_lead));
        let window = Window {
            steps: index..index + 1,
            start: if step.is_inferred {
                inferred_start
            } else {
                times.start
            },
            end: times.end,
            work_start: times.work_start,
        };
        if let Some(number) = numbers[index]
            && step.computing.is_some()
            && step.missing_device_records <= max_missing
            && window.is_plausible()
        {
            windows.insert(number, window);
        }
    }
    windows
}

/// One rank often saves for all, so a step is left out for every rank if any rank evaluates or saves in it.
fn drop_evaluation_and_checkpoints(
    ranks: &[RankSummary],
    matching: &Matching,
    usable: &mut [BTreeMap<u64, Window>],
) {
    let mut excluded: BTreeSet<u64> = BTreeSet::new();
    for (rank, numbers) in ranks.iter().zip(&matching.step_numbers) {
        for (step, number) in rank.summary.steps.iter().zip(numbers) {
            if step.phases.evaluates_or_saves() {
                excluded.extend(number);
            }
        }
    }
    for steps in usable {
        steps.retain(|number, _| !excluded.contains(number));
    }
}

/// The time from the first collective that a rank shares with another to the last, or else all of its capture.
fn shared_window(summary: &Summary, rank_index: usize, matching: &Matching) -> Option<Window> {
    let timeline = &summary.timeline.steps;
    let missing: u64 = summary
        .steps
        .iter()
        .map(|step| step.missing_device_records)
        .fold(0, u64::saturating_add);
    if summary.kernels + summary.collectives == 0 || missing > summary.kernels / 100 {
        return None;
    }
    let mut window = Window {
        steps: 0..timeline.len(),
        start: timeline.iter().map(|step| step.start).min()?,
        end: timeline.iter().map(|step| step.end).max()?,
        work_start: timeline.iter().map(|step| step.work_start).min()?,
    };
    let records = summary.collective_records.records.iter().enumerate();
    let shared_ends: Vec<Time> = records
        .filter(|&(index, _)| matching.is_shared(rank_index, index))
        .map(|(_, record)| record.end())
        .collect();
    if shared_ends.len() >= MIN_COLLECTIVES_TO_TRIM {
        window.start = *shared_ends.iter().min()?;
        window.end = *shared_ends.iter().max()?;
        window.work_start = window.start;
    }
    window.is_plausible().then_some(window)
}
