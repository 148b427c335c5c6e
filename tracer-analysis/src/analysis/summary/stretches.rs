//! Finds the part of a step in which the device is most idle, and what the host does in it.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::model::{Category, MILLISECOND, Name, Slice, Span, Spans, StepData, Time};

/// Gaps with no more work than this between them belong to one idle stretch.
pub(super) const MAX_WORK_IN_STRETCH: Time = MILLISECOND;

/// A run of gaps on the device with very little work between them.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub(in crate::analysis) struct IdleStretch {
    pub step: Option<u64>,
    /// The time from the step's start to the first gap.
    pub offset: Time,
    /// The time from the start of the first gap to the end of the last.
    pub length: Time,
    /// The total length of the gaps.
    pub idle: Time,
    /// The range on the host that covers most of the stretch.
    pub during: Option<Name>,
}

pub(super) fn find_worst_stretch(step: &StepData, gaps: &Spans) -> Option<IdleStretch> {
    let gaps: Vec<Span> = gaps.iter().collect();
    let idle_time = |stretch: &[Span]| stretch.iter().map(|(start, end)| end - start).sum::<Time>();
    let stretch = gaps
        .chunk_by(|(_, end), (next_start, _)| next_start - end <= MAX_WORK_IN_STRETCH)
        .max_by_key(|stretch| idle_time(stretch))?;
    let &(start, _) = stretch.first()?;
    let &(_, end) = stretch.last()?;
    Some(IdleStretch {
        step: step.step,
        offset: start - step.start,
        length: end - start,
        idle: idle_time(stretch),
        during: covering_range(step, (start, end)).map(|range| range.name.clone()),
    })
}

/// The framework's range that best says what the host did in a span. It covers more than half of the span.
fn covering_range(step: &StepData, (start, end): Span) -> Option<&Slice> {
    let overlap = |slice: &Slice| slice.end.min(end) - slice.start.max(start);
    let candidates = step.slices.iter().filter(|slice| {
        slice.category == Category::Framework
            && !slice.inferred.end
            && !slice.name.starts_with("ProfilerStep#")
            && overlap(slice) > (end - start) / 2
    });
    // A module's callers cover a little more than it does, but say less. So take the shortest of the nearly best.
    let max_overlap = candidates.clone().map(overlap).max()?;
    candidates
        .filter(|slice| overlap(slice) >= max_overlap - max_overlap / 4)
        .min_by_key(|slice| slice.duration())
}
