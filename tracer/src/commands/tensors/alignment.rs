//! Gives each step one number on all ranks, although each rank counts from its own attach.
//!
//! [`StepMatcher`] does the matching. The surest evidence is the job's own count, then the sequence numbers of the
//! process group of all ranks, and then the times at which steps ended. The last two need a step that the ranks have
//! in common, so the answer may have to wait. A rank that nothing ties to the others is reported, and never guessed.

use tracer_analysis::align::{StepMatcher, SyncBasis, SyncPoint, SyncPointFinder};
use tracer_analysis::model::{SECOND, Time};

use super::window::Numbering;
use crate::sources::bridge::{JobCount, TensorStep};

/// A rank's first end may be that of only one optimizer of several. So it takes two ends to know that the job keeps
/// no count, and to see a whole step.
pub const MIN_ENDS: usize = 2;
/// If the ranks' sequence numbers have not agreed within this many common ends, times are used instead.
const COMMON_ENDS_FOR_SEQUENCES: usize = 4;
/// If nothing has agreed within this many common ends, waiting longer is of no use.
const MAX_COMMON_ENDS: usize = 16;
/// A matcher lives for one attempt only, so it need not forget anything.
const KEEP_ALL_POINTS: usize = usize::MAX;
/// A longer step means that the job's clock was set.
const MAX_STEP_TIME: Time = 24 * 3600 * SECOND;
/// The workers have put all times on our clock.
const OUR_CLOCK: usize = 0;

/// The steps that one rank has ended since its attach, in order.
pub struct RankEnds<'a> {
    pub ends: Vec<&'a TensorStep>,
    /// No more ends will come.
    pub is_final: bool,
}

/// How the ranks' own step numbers become the shared ones.
#[derive(Debug, PartialEq)]
pub struct RankOffsets {
    /// What to add to each rank's own numbers. It is `None` for a rank that could not be aligned.
    pub offsets: Vec<Option<i64>>,
    pub numbering: Numbering,
    /// Nothing surer than time aligned some of the ranks.
    pub is_by_time: bool,
}

/// Returns `None` if more ends are needed. With `cannot_wait`, any [`MIN_ENDS`] ends of each rank give an answer.
pub fn align(ranks: &[RankEnds], clock_error: Time, cannot_wait: bool) -> Option<RankOffsets> {
    let first_count = ranks.first()?.first_count();
    let job_count = first_count.filter(|_| ranks.iter().all(|rank| rank.first_count().is_some()));
    if job_count.is_none() && ranks.iter().any(|rank| rank.ends.len() < MIN_ENDS) {
        return None;
    }

    let mut matcher = StepMatcher::default();
    matcher.clock_error = clock_error;
    for rank in ranks {
        let index = matcher.add_participant(OUR_CLOCK);
        // Where every rank has a count, users see those numbers, so nothing else may outvote them.
        if job_count.is_none() {
            matcher.add_sync_points(index, rank.sequence_points(), KEEP_ALL_POINTS);
            matcher.add_sync_points(index, rank.time_points(), KEEP_ALL_POINTS);
        }
        matcher.add_sync_points(index, Vec::from_iter(rank.count_point()), KEEP_ALL_POINTS);
    }

    // Ends that are skewed by most of a step look like those of the next step. So times must not be used too early.
    let common_ends = if cannot_wait {
        usize::MAX
    } else {
        common_ends(ranks)
    };
    let has_sequences = ranks.iter().any(RankEnds::has_collectives);
    let least_sure = if has_sequences && common_ends < COMMON_ENDS_FOR_SEQUENCES {
        SyncBasis::Sequence
    } else {
        SyncBasis::StepEnd
    };
    let solution = matcher.solve(least_sure);
    let all: Vec<usize> = (0..ranks.len()).collect();
    let (aligned, unaligned) = solution.split(&all);
    if !unaligned.is_empty() && common_ends < MAX_COMMON_ENDS {
        return None;
    }

    let (shift, numbering) = match job_count {
        Some(counted) => {
            let owner = counted.count.owner.clone();
            (counted.offset() - solution.offsets[0], Numbering::Job { owner })
        }
        None => {
            // The rank that was attached last has the largest offset, and keeps its own numbers.
            let largest = aligned.iter().map(|index| solution.offsets[*index]).max()?;
            (-largest, Numbering::Attach)
        }
    };
    let mut offsets = vec![None; ranks.len()];
    for index in aligned {
        offsets[index] = Some(solution.offsets[index] + shift);
    }
    Some(RankOffsets {
        offsets,
        numbering,
        is_by_time: solution.basis == SyncBasis::StepEnd,
    })
}

/// How many ends every running rank has reported since the first end of the rank that was attached last.
fn common_ends(ranks: &[RankEnds]) -> usize {
    let first_ends = ranks.iter().filter_map(|rank| rank.ends.first());
    let since = first_ends.map(|end| end.time).max().unwrap_or(0);
    let running = ranks.iter().filter(|rank| !rank.is_final);
    let counts = running.map(|rank| rank.ends.iter().filter(|end| end.time >= since).count());
    counts.min().unwrap_or(usize::MAX)
}

/// The end of a step that has the job's own count.
#[derive(Clone, Copy)]
struct CountedEnd<'a> {
    own_step: u64,
    count: &'a JobCount,
}

impl CountedEnd<'_> {
    /// What to add to the rank's own numbers for the job's. When step N ends, N + 1 steps have finished.
    fn offset(self) -> i64 {
        self.count.finished_steps as i64 - 1 - self.own_step as i64
    }
}

impl RankEnds<'_> {
    /// The duration of the rank's longest step. The first end is left out, as it may not be the end of a step.
    pub fn longest_step(&self) -> Option<Time> {
        let pairs = self.ends.array_windows().skip(1);
        let durations = pairs.map(|[previous, end]| end_time(end) - end_time(previous));
        Some(durations.max()?.clamp(0, MAX_STEP_TIME))
    }

    fn has_collectives(&self) -> bool {
        self.ends
            .array_windows()
            .any(|[previous, end]| end.sequence > previous.sequence)
    }

    fn first_count(&self) -> Option<CountedEnd<'_>> {
        self.ends.iter().take(MIN_ENDS).find_map(|end| {
            Some(CountedEnd {
                own_step: end.step,
                count: end.count.as_ref()?,
            })
        })
    }

    /// A count needs no step in common: every rank names the job's step 0, by its own (usually negative) number.
    fn count_point(&self) -> Option<SyncPoint> {
        Some(SyncPoint {
            basis: SyncBasis::Sequence,
            label: "the job's count".into(),
            value: 0,
            slack: 0,
            step: self.first_count()?.offset().wrapping_neg() as u64,
        })
    }

    /// At the end of a step, the group of all ranks has issued as many collectives on each of them.
    fn sequence_points(&self) -> Vec<SyncPoint> {
        let point = |[previous, end]: &[&TensorStep; 2]| {
            let sequence = end.sequence?;
            let issued = sequence.saturating_sub(previous.sequence?);
            // A step without collectives has the number of the step before it, which would be ambiguous.
            (issued > 0).then(|| SyncPoint {
                basis: SyncBasis::Sequence,
                // If sends and receives are counted too, ranks advance at different rates and meet only by chance.
                label: format!("{issued} collectives"),
                value: sequence as i64,
                slack: 0,
                step: end.step,
            })
        };
        self.ends.array_windows().filter_map(point).collect()
    }

    fn time_points(&self) -> Vec<SyncPoint> {
        let mut finder = SyncPointFinder::default();
        for [previous, end] in self.ends.array_windows() {
            finder.add_step(end.step, end_time(previous), end_time(end));
        }
        finder.take()
    }
}

/// The time of a report. It comes from the job, so it is limited to where no sum of two times overflows.
pub fn end_time(report: &TensorStep) -> Time {
    report.time.min(1 << 62) as Time
}
