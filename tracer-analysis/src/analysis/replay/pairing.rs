//! Pairs the transfers of two ranks by their times. A batch does not name its peers, but both ends finish together.

use std::cmp::Reverse;

use foldhash::HashSet;

use super::graph::{Call, CallId, StepGraph};
use crate::align::CollectiveKind;
use crate::analysis::statistics::lower_quartile;
use crate::model::{MICROSECOND, MILLISECOND, Time};

/// Two ends that are closer than this are together, however short the transfers are.
const END_TOLERANCE: Time = 100 * MICROSECOND;
/// A clock that comes from collectives is wrong by at most this.
const MAX_CLOCK_ERROR: Time = 5 * MILLISECOND;
/// A pair that explains the end of a transfer counts as much as this many that merely ran at the same time.
const EXPLAINED_SCORE: u32 = 3;
/// Candidates for the offset between two lanes come from this many transfers of each.
const SAMPLE_COUNT: usize = 6;

/// The transfers of two lanes in one communicator.
pub(super) struct LanePair<'a> {
    graph: &'a StepGraph,
    /// Both lists are in order of end.
    pub first: &'a [CallId],
    pub second: &'a [CallId],
    /// How much later than the first lane the second started.
    offset: Time,
}

/// Two transfers that ended together.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Pairing {
    /// The lower this is, the likelier they belong together. Of a true pair, one did not wait and so is short.
    doubt: Time,
    distance: Time,
    pub calls: [CallId; 2],
}

/// Two transfers that ran at the same time.
struct Overlap {
    /// That of the first lane, and that of the second.
    calls: [CallId; 2],
    /// The one that started first, and the other.
    waiting_first: [CallId; 2],
    /// The time from the later start to the end of the one that started first.
    until_end: Time,
}

impl Overlap {
    /// Whether the waiting transfer ended as if it had waited for the other.
    fn explains_end(&self, usual_transfer: Time) -> bool {
        5 * self.until_end >= 3 * usual_transfer && self.until_end <= 3 * usual_transfer
    }
}

impl<'a> LanePair<'a> {
    pub fn new(graph: &'a StepGraph, first: &'a [CallId], second: &'a [CallId], offset: Time) -> Self {
        Self {
            graph,
            first,
            second,
            offset,
        }
    }

    /// Finds the offset with which the most transfers end together.
    ///
    /// The lanes' starts are wrong by at most `max_error`. Without that, they are only a guess.
    pub fn best_offset(
        graph: &'a StepGraph,
        first: &'a [CallId],
        second: &'a [CallId],
        max_error: Option<Time>,
    ) -> Time {
        let lane_start = |calls: &[CallId]| graph.lanes[graph.call(calls[0]).lane()].start;
        let known = lane_start(second) - lane_start(first);
        let with = |offset| Self::new(graph, first, second, offset);
        let end = |id: CallId| graph.call(id).end;
        let mut offsets = vec![known];
        if let Some(max_error) = max_error {
            let pair = with(known);
            for &own in first.iter().step_by(first.len().div_ceil(SAMPLE_COUNT)) {
                let near = pair.ending_near(end(own), max_error.min(MAX_CLOCK_ERROR)).iter();
                let nearest = near
                    .map(|&other| end(own) - end(other))
                    .min_by_key(|offset| offset.abs_diff(known));
                offsets.extend(nearest);
            }
        } else {
            for &own in first.iter().take(SAMPLE_COUNT) {
                offsets.extend(
                    second
                        .iter()
                        .take(SAMPLE_COUNT)
                        .map(|&other| end(own) - end(other)),
                );
            }
        }
        let best = offsets.into_iter().min_by_key(|&offset| {
            let pairings = with(offset).ending_together();
            // A chance agreement is seldom close, so close ones count for more.
            let closeness = |pairing: &Pairing| 1000 * END_TOLERANCE / (END_TOLERANCE + pairing.distance);
            Reverse(pairings.iter().map(closeness).sum::<Time>())
        });
        best.unwrap_or(known)
    }

    /// For each transfer of the first lane, the transfer of the second that ended together with it, if one did.
    pub fn ending_together(&self) -> Vec<Pairing> {
        let mut pairings = Vec::new();
        for &id in self.first {
            let own = self.graph.call(id);
            let near = self.ending_near(own.end, tolerance(own).min(MAX_CLOCK_ERROR));
            let candidates = near.iter().filter_map(|&other_id| {
                let other = self.graph.call(other_id);
                let distance = (own.end - other.end - self.offset).abs();
                (can_pair(own, other) && distance <= tolerance(other)).then_some(Pairing {
                    doubt: distance + own.duration().min(other.duration()) / 8,
                    distance,
                    calls: [id, other_id],
                })
            });
            pairings.extend(candidates.min());
        }
        pairings
    }

    /// Pairs the transfers that are not `paired`, which may each have a peer on other links too.
    ///
    /// The two ends of a transfer run at the same time, and the order of transfers is the same on both lanes. Of all
    /// such pairings, this is the one that best explains when the transfers ended.
    pub fn batch_pairs(&self, paired: &HashSet<CallId>) -> Vec<[CallId; 2]> {
        let mut overlaps = self.overlaps();
        overlaps.retain(|overlap| overlap.calls.iter().all(|id| !paired.contains(id)));
        let usual = self.usual_transfer();

        // For each overlap: the best score of it and those before it, and how many of these can stay if it is chosen.
        let mut best: Vec<(u32, usize)> = Vec::new();
        let score_of_first =
            |best: &[(u32, usize)], count: usize| count.checked_sub(1).map_or(0, |last| best[last].0);
        for (index, overlap) in overlaps.iter().enumerate() {
            let shares_call =
                |other: &&Overlap| other.calls[0] == overlap.calls[0] || other.calls[1] == overlap.calls[1];
            let compatible = index - overlaps[..index].iter().rev().take_while(shares_call).count();
            let own = if overlap.explains_end(usual) {
                EXPLAINED_SCORE
            } else {
                1
            };
            let score = (score_of_first(&best, compatible) + own).max(score_of_first(&best, index));
            best.push((score, compatible));
        }
        let mut pairs = Vec::new();
        let mut count = overlaps.len();
        while count > 0 {
            let (score, compatible) = best[count - 1];
            if score > score_of_first(&best, count - 1) {
                pairs.push(overlaps[count - 1].calls);
                count = compatible;
            } else {
                count -= 1;
            }
        }
        pairs
    }

    /// The transfers that ended one transfer time after a transfer of the other lane started, each with that one.
    pub fn releases(&self) -> Vec<[CallId; 2]> {
        let usual = self.usual_transfer();
        let overlaps = self
            .overlaps()
            .into_iter()
            .filter(|overlap| overlap.explains_end(usual));
        overlaps.map(|overlap| overlap.waiting_first).collect()
    }

    /// How long a transfer between the two lanes takes when nobody has to wait.
    fn usual_transfer(&self) -> Time {
        lower_quartile(self.overlaps().iter().map(|overlap| overlap.until_end)).unwrap_or(0)
    }

    /// All pairs of transfers that ran at the same time, in order.
    fn overlaps(&self) -> Vec<Overlap> {
        let mut overlaps = Vec::new();
        for &id in self.first {
            let own = self.graph.call(id);
            let ended = self
                .second
                .partition_point(|&other| self.graph.call(other).end + self.offset <= own.start);
            for &other_id in &self.second[ended..] {
                let other = self.graph.call(other_id);
                let other_start = other.start + self.offset;
                if other_start >= own.end {
                    break;
                }
                let (waiting_first, until_end) = if other_start > own.start {
                    ([id, other_id], own.end - other_start)
                } else {
                    ([other_id, id], other.end + self.offset - own.start)
                };
                if can_pair(own, other) {
                    overlaps.push(Overlap {
                        calls: [id, other_id],
                        waiting_first,
                        until_end,
                    });
                }
            }
        }
        overlaps
    }

    /// The second lane's transfers that end near a time of the first lane.
    fn ending_near(&self, time: Time, distance: Time) -> &[CallId] {
        let end = |id: CallId| self.graph.call(id).end + self.offset;
        let from = self.second.partition_point(|&id| end(id) < time - distance);
        let to = self.second.partition_point(|&id| end(id) <= time + distance);
        &self.second[from..to]
    }
}

fn tolerance(call: &Call) -> Time {
    END_TOLERANCE.max(call.duration() / 2)
}

fn can_pair(one: &Call, other: &Call) -> bool {
    one.what.kind == CollectiveKind::Batch || one.what.kind != other.what.kind
}
