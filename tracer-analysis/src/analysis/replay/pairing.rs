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

impl<'a> LanePair<'a> {
    /// Finds the offset with which the most transfers end together.
    ///
    /// The lanes' starts are wrong by at most `max_error`. Without that, they are only a guess.
    pub fn new(
        graph: &'a StepGraph,
        first: &'a [CallId],
        second: &'a [CallId],
        max_error: Option<Time>,
    ) -> Self {
        let lane_start = |calls: &[CallId]| graph.lanes[graph.call(calls[0]).lane()].start;
        let known = lane_start(second) - lane_start(first);
        let with = |offset| Self {
            graph,
            first,
            second,
            offset,
        };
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
        with(best.unwrap_or(0))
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

    /// Pairs the transfers that are not `paired` yet, which may each have a peer on other links too.
    ///
    /// A batch ends one transfer time after the last of its peers has come. The batches that do not show their peer in
    /// this way are given the first free one that ran at the same time.
    pub fn batch_pairs(&self, paired: &HashSet<CallId>) -> Vec<[CallId; 2]> {
        let mut arrivals = self.arrivals();
        arrivals.retain(|(_, calls)| calls.iter().all(|id| !paired.contains(id)));
        let usual = lower_quartile(arrivals.iter().map(|&(before_end, _)| before_end)).unwrap_or(0);
        arrivals.retain(|&(before_end, _)| 5 * before_end >= 3 * usual && before_end <= 3 * usual);
        arrivals.sort_by_key(|&(before_end, _)| before_end.abs_diff(usual));

        let mut taken: HashSet<CallId> = HashSet::default();
        let mut pairs = Vec::new();
        for (_, calls) in arrivals {
            if calls.iter().all(|id| !taken.contains(id)) {
                taken.extend(calls);
                pairs.push(calls);
            }
        }
        pairs.extend(self.overlapping(|id| !paired.contains(&id) && !taken.contains(&id)));
        pairs
    }

    /// The transfers that started while one of the other lane was waiting, with the time until that one ended.
    fn arrivals(&self) -> Vec<(Time, [CallId; 2])> {
        let mut arrivals = Vec::new();
        for (own, others, offset) in [
            (self.first, self.second, self.offset),
            (self.second, self.first, -self.offset),
        ] {
            let start = |id: CallId| self.graph.call(id).start + offset;
            for &waiting in own {
                let call = self.graph.call(waiting);
                let started = &others[..others.partition_point(|&id| start(id) < call.end)];
                for &id in started.iter().rev().take(2) {
                    if start(id) > call.start && can_pair(call, self.graph.call(id)) {
                        arrivals.push((call.end - start(id), [waiting, id]));
                    }
                }
            }
        }
        arrivals
    }

    /// Pairs each transfer with the earliest free one of the other lane that ran at the same time.
    pub fn overlapping(&self, is_free: impl Fn(CallId) -> bool) -> Vec<[CallId; 2]> {
        let mut pairs = Vec::new();
        let mut others = self.second.iter().copied().filter(|&id| is_free(id)).peekable();
        for id in self.first.iter().copied().filter(|&id| is_free(id)) {
            let own = self.graph.call(id);
            while others
                .next_if(|&other| self.graph.call(other).end + self.offset <= own.start)
                .is_some()
            {}
            let overlaps = |&other: &CallId| {
                let other = self.graph.call(other);
                other.start + self.offset < own.end && can_pair(own, other)
            };
            pairs.extend(others.next_if(overlaps).map(|other| [id, other]));
        }
        pairs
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
