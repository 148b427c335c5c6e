//! Finds what to add to each rank's step numbers, so that the same step has the same number in all parts.

use super::outline::{PartOutline, StepNumbering};
use crate::align::{StepMatcher, SyncBasis, aligned_by_time_notice, not_aligned_notice};
use crate::model::{Notice, NoticeKind};

/// Sets the numbering of every rank, and takes its sync points. Returns the notices about what is not surely aligned.
///
/// `clock_of_part` has, for each part, a number that the parts on the same clock share.
pub fn align_steps(outlines: &mut [PartOutline], clock_of_part: &[usize]) -> Vec<Notice> {
    let mut matcher = StepMatcher::default();
    let series_of_rank = add_series(&mut matcher, outlines, clock_of_part);
    let ranks = outlines.iter().flat_map(|outline| &outline.ranks);
    let series_with_steps: Vec<usize> = ranks
        .zip(&series_of_rank)
        .filter(|(rank, _)| rank.steps.is_some())
        .map(|(_, series)| *series)
        .collect();

    let alignment = matcher.solve(SyncBasis::StepEnd);
    let (aligned_series, _) = alignment.split(&series_with_steps);
    let aligned_group = aligned_series.first().map(|series| alignment.groups[*series]);
    // The capture that began first keeps its numbers.
    let offsets = aligned_series.iter().map(|series| alignment.offsets[*series]);
    let min_offset = offsets.min().unwrap_or(0);

    let mut unaligned_ranks = Vec::new();
    let ranks = outlines.iter_mut().flat_map(|outline| &mut outline.ranks);
    for (rank, series) in ranks.zip(series_of_rank) {
        let is_aligned = Some(alignment.groups[series]) == aligned_group;
        rank.numbering = StepNumbering {
            offset: if is_aligned {
                alignment.offsets[series].abs_diff(min_offset)
            } else {
                0
            },
            has_own_steps: !is_aligned,
        };
        if !is_aligned && rank.steps.is_some() {
            unaligned_ranks.push(rank.rank.rank);
        }
    }
    // What a part says about its own alignment is now out of date.
    for outcome in outlines.iter_mut().filter_map(|outline| outline.outcome.as_mut()) {
        outcome
            .notices
            .retain(|notice| notice.kind != NoticeKind::StepsNotAligned);
    }

    let mut notices = Vec::new();
    if !unaligned_ranks.is_empty() {
        let advice =
            "The traces share no collective. Trace all ranks with one command to get the same steps.";
        notices.push(
            not_aligned_notice()
                .with_advice(advice)
                .for_ranks(unaligned_ranks),
        );
    }
    if alignment.basis == SyncBasis::StepEnd {
        notices.push(aligned_by_time_notice());
    }
    notices
}

/// Gives the matcher each series of step numbers. The ranks of a part share one, except those that have their own steps.
///
/// Returns the series of each rank, part after part.
fn add_series(
    matcher: &mut StepMatcher,
    outlines: &mut [PartOutline],
    clock_of_part: &[usize],
) -> Vec<usize> {
    let mut series_of_rank = Vec::new();
    for (outline, &clock) in outlines.iter_mut().zip(clock_of_part) {
        let mut shared_series = None;
        for rank in &mut outline.ranks {
            let series = if rank.rank.has_own_steps {
                matcher.add_participant(clock)
            } else {
                *shared_series.get_or_insert_with(|| matcher.add_participant(clock))
            };
            matcher.add_sync_points(series, std::mem::take(&mut rank.sync_points), usize::MAX);
            series_of_rank.push(series);
        }
    }
    series_of_rank
}
