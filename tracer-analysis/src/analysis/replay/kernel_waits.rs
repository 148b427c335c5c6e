//! Finds the kernels in which ranks wait for each other, whatever their names.
//!
//! Such a kernel starts at different times on its ranks, and ends at the same time. Any other kernel ends as far apart
//! as its durations differ.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use super::clocks::LinkedLanes;
use super::loading::{Source, WaitingKernel};
use super::meetings::MatchedStep;
use super::rounds::Round;
use crate::align::CollectiveKind;
use crate::analysis::summary::{CollectiveCall, Kernel};
use crate::model::kernels::Purpose;
use crate::model::language::tr;
use crate::model::{MICROSECOND, Span, Spans, Time};

/// A lane is compared with the lanes that are this many before it. The members of a group are spaced evenly.
const STRIDES: [usize; 4] = [1, 2, 4, 8];
/// Ends that differ by less than this are together.
const END_TOLERANCE: f64 = (20 * MICROSECOND) as f64;
/// Two ranks of one host share a clock. Their collectives show that, unless they differ by more than this.
const MAX_SAME_CLOCK_ERROR: Time = 200 * MICROSECOND;

/// Sums over the kernels of one type on two lanes. The differences are between corresponding kernels.
#[derive(Clone, Copy, Default)]
struct Differences {
    count: f64,
    shorter_duration: f64,
    squared_duration: f64,
    squared_start: f64,
    squared_end: f64,
    /// The lanes' clocks are not linked, so starts and ends were measured from those of the first kernel.
    is_relative: bool,
}

/// The kernels of one lane in one step, by type.
type KernelsByType = HashMap<u32, Vec<Span>>;

impl Differences {
    fn root_mean(&self, squares: f64) -> f64 {
        (squares / self.count).sqrt()
    }

    fn of_ends(&self) -> f64 {
        self.root_mean(self.squared_end)
    }

    /// Whether the kernels clearly start apart and end together. A few kernels may do so by chance.
    fn show_waiting(&self) -> bool {
        let min_ratio = match self.count as u64 {
            0..4 => return false,
            4..16 => 20.0,
            _ => 5.0,
        };
        let apart = self.root_mean(self.squared_duration);
        let is_far_above_ends = |difference: f64| difference > min_ratio * self.of_ends();
        apart > END_TOLERANCE
            && is_far_above_ends(apart)
            && (!self.is_relative || is_far_above_ends(self.root_mean(self.squared_start)))
    }

    /// Adds the kernels of one step. `offset` is how much later than the first lane the second started.
    fn add(&mut self, first: &[Span], second: &[Span], offset: Option<Time>) {
        self.is_relative |= offset.is_none();
        let start_offset = offset.unwrap_or(first[0].0 - second[0].0);
        let end_offset = offset.unwrap_or(first[0].1 - second[0].1);
        let squared = |difference: Time| (difference as f64).powi(2);
        for (&(start, end), &(other_start, other_end)) in
            first.iter().zip(second).skip(usize::from(offset.is_none()))
        {
            self.count += 1.0;
            self.shorter_duration += (end - start).min(other_end - other_start) as f64;
            self.squared_duration += squared((end - start) - (other_end - other_start));
            self.squared_start += squared(start - other_start - start_offset);
            self.squared_end += squared(end - other_end - end_offset);
        }
    }
}

/// For each lane, its types of kernel that wait. `steps` are the `rounds` with the meetings of their collectives.
pub(super) fn waiting_kernels(
    source: &Source,
    rounds: &[Round],
    steps: &[MatchedStep],
) -> Vec<HashMap<u32, WaitingKernel>> {
    let lane_count = source.ranks.len();
    let mut differences: HashMap<(u32, [usize; 2]), Differences> = HashMap::default();
    let mut is_duplicate: BTreeMap<u32, bool> = BTreeMap::new();
    for (round, step) in rounds.iter().zip(steps) {
        let mut recent: VecDeque<KernelsByType> = VecDeque::new();
        for (lane, window) in round.windows.iter().enumerate() {
            let kernels = by_type(&source.all_kernels(lane, window));
            for (&type_index, spans) in &kernels {
                let purpose = source.types.get(type_index).purpose;
                if purpose != Purpose::Computing {
                    is_duplicate
                        .entry(type_index)
                        .or_insert_with(|| are_also_collectives(spans, purpose, step, lane));
                }
            }
            for stride in STRIDES.into_iter().filter(|&stride| stride <= recent.len()) {
                let offset = start_offset(source, round, step, [lane - stride, lane]);
                for (type_index, earlier) in &recent[stride - 1] {
                    if let Some(own) = kernels.get(type_index).filter(|own| own.len() == earlier.len()) {
                        let key = (*type_index, [lane - stride, lane]);
                        differences.entry(key).or_default().add(earlier, own, offset);
                    }
                }
            }
            recent.push_front(kernels);
            recent.truncate(STRIDES[STRIDES.len() - 1]);
        }
    }

    for ((type_index, _), differences) in &differences {
        if differences.show_waiting() {
            is_duplicate.entry(*type_index).or_insert(false);
        }
    }
    let mut by_lane = vec![HashMap::default(); lane_count];
    for (type_index, is_duplicate) in is_duplicate {
        let pairs = differences
            .iter()
            .filter(|((of_type, _), sums)| *of_type == type_index && sums.count > 0.0);
        let pairs: Vec<([usize; 2], &Differences)> = pairs.map(|((_, lanes), sums)| (*lanes, sums)).collect();
        for group in groups_that_end_together(lane_count, &pairs) {
            let operation = source.types.get(type_index).name.clone();
            let waiting = if is_duplicate {
                WaitingKernel::Duplicate
            } else {
                WaitingKernel::Call(Arc::new(CollectiveCall {
                    communicator: tr!(
                        "{operation} of rank {rank}",
                        operation,
                        rank = source.ranks[group[0]].rank.rank
                    )
                    .into(),
                    operation,
                    kind: CollectiveKind::Mutual,
                    bytes: None,
                    peer: None,
                    is_kernel: true,
                    computes: true,
                }))
            };
            for lane in group {
                by_lane[lane].insert(type_index, waiting.clone());
            }
        }
    }
    by_lane
}

fn by_type(kernels: &[Kernel]) -> KernelsByType {
    let mut by_type = KernelsByType::default();
    for kernel in kernels {
        by_type
            .entry(kernel.type_index)
            .or_default()
            .push((kernel.start, kernel.end));
    }
    by_type
}

/// How much later than the first lane the second started, if that is known.
fn start_offset(
    source: &Source,
    round: &Round,
    step: &MatchedStep,
    [first, second]: [usize; 2],
) -> Option<Time> {
    let (one, other) = (&source.ranks[first].rank, &source.ranks[second].rank);
    let on_one_clock = round.windows[second]
        .start
        .checked_sub(round.windows[first].start)
        .filter(|offset| {
            let is_near = offset.unsigned_abs() < step.graph.lanes[first].length.unsigned_abs();
            is_near && one.host == other.host && one.boot_id == other.boot_id
        });
    if !step.linked.are_linked(first, second) {
        return on_one_clock;
    }
    let measured = step.graph.lanes[second].start - step.graph.lanes[first].start;
    Some(
        on_one_clock
            .filter(|offset| (offset - measured).abs() < MAX_SAME_CLOCK_ERROR)
            .unwrap_or(measured),
    )
}

/// Whether most of a lane's kernels of one type are also in the capture as collectives.
fn are_also_collectives(kernels: &[Span], purpose: Purpose, step: &MatchedStep, lane: usize) -> bool {
    let calls = &step.graph.calls[step.graph.lanes[lane].calls.clone()];
    let in_collectives: Spans = calls.iter().map(|call| (call.start, call.end)).collect();
    let is_covered = |&&(start, end): &&Span| {
        if purpose == Purpose::Communication {
            return in_collectives.intersects((start, end));
        }
        // A fused kernel may also run beside a collective that has nothing to do with it.
        let tolerance = (end - start) / 5;
        let first = calls.partition_point(|call| call.start < start - tolerance);
        let mut near = calls[first..]
            .iter()
            .take_while(|call| call.start <= start + tolerance);
        near.any(|call| (call.end - end).abs() <= tolerance)
    };
    2 * kernels.iter().filter(is_covered).count() > kernels.len()
}

/// Divides the lanes into the groups in which kernels of one type end together. A group may have a single lane.
fn groups_that_end_together(lane_count: usize, pairs: &[([usize; 2], &Differences)]) -> Vec<Vec<usize>> {
    let mut closest = vec![f64::INFINITY; lane_count];
    for (lanes, differences) in pairs {
        for &lane in lanes {
            closest[lane] = closest[lane].min(differences.of_ends());
        }
    }
    closest.sort_by(f64::total_cmp);
    let tolerance = END_TOLERANCE.max(3.0 * closest[lane_count / 4]);

    let mut linked = LinkedLanes::new(lane_count);
    for &([one, other], differences) in pairs {
        let max_difference = tolerance
            .min(differences.shorter_duration / differences.count)
            .max(END_TOLERANCE);
        if differences.show_waiting() || differences.of_ends() < max_difference {
            linked.link(one, other);
        }
    }
    linked.into_sets()
}
