//! Writes the finding for ranks that hold the others up.

use std::collections::BTreeMap;

use super::advice;
use super::cause::Explanation;
use super::limits::MAX_PEERS;
use super::sampled_evidence::SampledEvidence;
use crate::analysis::finding::{Cause, Finding};
use crate::analysis::replay::Replay;
use crate::analysis::statistics::share;
use crate::analysis::summary::RankSummary;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::text::{counted, shorten};
use crate::model::{Name, Time};

const MAX_NAME_WIDTH: usize = 48;

/// Ranks that are slow for one reason.
pub(super) struct SlowRanks<'a> {
    pub lanes: &'a [usize],
    /// The slowest of them, which the explanation is about.
    pub worst: usize,
    /// The lanes that it is compared with.
    pub peers: &'a [usize],
    /// The steps in which they are slow.
    pub steps: &'a [usize],
    /// How much longer the slowest takes in one of those steps.
    pub delay: Time,
    pub saving: Time,
    pub explanation: Explanation,
}

/// How the other ranks wait in the meetings that have a slow rank.
#[derive(Default)]
struct Waits<'a> {
    meeting_count: usize,
    last_count: usize,
    /// The others' waiting in all these meetings, and in those that a slow rank was last into.
    total: Time,
    for_slow: Time,
    /// `for_slow`, by lane and by the name of the kernel that it is hidden in.
    by_lane: BTreeMap<usize, Time>,
    in_kernels: BTreeMap<&'a Name, Time>,
}

impl SlowRanks<'_> {
    pub fn into_finding(self, replay: &Replay) -> Finding {
        let cause = self.explanation.cause;
        let peers: Vec<&RankSummary> = self
            .peers
            .iter()
            .take(MAX_PEERS)
            .map(|&lane| replay.ranks[lane])
            .collect();
        let mean_delay = self.delay * self.steps.len() as Time / replay.steps.len() as Time;
        let sampled = SampledEvidence::of(
            cause,
            replay.ranks[self.worst],
            &peers,
            replay.per_step(mean_delay),
        );
        let mut sentences = self.describe_waiting(replay);
        sentences.push(self.explanation.evidence.clone());
        sentences.extend(sampled.sentences);

        let is_slow_host = cause == Cause::Device && replay.whole_hosts(self.lanes).is_some();
        let advice = sampled
            .advice
            .or(self.explanation.advice)
            .or(is_slow_host.then_some(phrase(advice::SLOW_HOST)));
        let advice = advice.unwrap_or_else(|| advice::for_cause(cause, replay.workload()));
        let finding = Finding::slow_rank(replay.rank_number(self.worst), cause, self.text(replay));
        replay
            .priced(finding, self.lanes, self.saving)
            .with_evidence(sentences.join(" "))
            .with_advice(advice)
            .at_line(sampled.line)
    }

    fn text(&self, replay: &Replay) -> String {
        let is_one = self.lanes.len() == 1;
        let mut ranks = replay.rank_list(self.lanes);
        if let Some(hosts) = replay.whole_hosts(self.lanes) {
            ranks += &tr!(
                ", all those of {name},",
                name = shorten(&hosts.join(", "), MAX_NAME_WIDTH)
            );
        }
        let [of_one, of_several] = self.explanation.reason;
        let reason = if is_one { of_one } else { of_several };
        if self.steps.len() < replay.steps.len() {
            let steps = replay.step_list(self.worst, self.steps);
            return tr!(
                "{ranks} held the others up by {time} in {steps}: {reason}",
                ranks,
                time = time(self.delay),
                steps,
                reason
            );
        }
        let verb = if is_one { "holds" } else { "hold" };
        tr!(
            "{ranks} {verb} the others up{by_time}: {reason}",
            ranks,
            verb,
            by_time = replay.by_time(self.saving),
            reason
        )
    }

    /// The evidence that the other ranks wait, and how the delay reaches those that share no group with a slow rank.
    fn describe_waiting(&self, replay: &Replay) -> Vec<String> {
        let waits = self.waits(replay);
        if waits.meeting_count == 0 {
            return vec![
                phrase("It shares no collective with a captured rank, which therefore waits through others.")
                    .into(),
            ];
        }
        // One long wait brings the ranks together for the collectives after it, so the count alone says little.
        let subject = if self.lanes.len() == 1 {
            phrase("It")
        } else {
            phrase("It or another of them")
        };
        let mut sentences = vec![tr!(
            "{subject} is last into {last_count} of {meeting_count} collectives, which hold {percent} of their members' waiting.",
            subject,
            last_count = waits.last_count,
            meeting_count = waits.meeting_count,
            percent = percent(share(waits.for_slow, waits.total))
        )];
        if let Some((kernel, &hidden)) = waits.in_kernels.iter().max_by_key(|&(_, time)| time)
            && 4 * hidden > waits.for_slow
        {
            let kernel = shorten(kernel, MAX_NAME_WIDTH);
            sentences.push(tr!(
                "They wait inside the kernel {kernel}, which starts apart and ends together.",
                kernel
            ));
        }
        let longest = waits.by_lane.values().copied().max().unwrap_or(0);
        let direct: Vec<usize> = waits
            .by_lane
            .iter()
            .filter(|&(_, &time)| 4 * time > longest)
            .map(|(&lane, _)| lane)
            .collect();
        let indirect_count = replay.ranks.len() - self.lanes.len() - direct.len();
        if indirect_count > 0 && !direct.is_empty() {
            sentences.push(tr!(
                "The delay passes through {rank_list} to {ranks}.",
                rank_list = replay.rank_list(&direct),
                ranks = counted(indirect_count, "other rank")
            ));
        }
        sentences
    }

    fn waits<'a>(&self, replay: &'a Replay) -> Waits<'a> {
        let mut is_slow = vec![false; replay.ranks.len()];
        for &lane in self.lanes {
            is_slow[lane] = true;
        }
        let mut waits = Waits::default();
        for graph in &replay.steps {
            for meeting in &graph.meetings {
                let is_of_slow = |&id: &u32| is_slow[graph.call(id).lane()];
                if !meeting.calls.iter().any(is_of_slow) || meeting.calls.iter().all(is_of_slow) {
                    continue;
                }
                let last = graph.last_arrival(meeting);
                waits.meeting_count += 1;
                waits.last_count += usize::from(is_of_slow(&last));
                for &id in meeting.released().iter().filter(|id| !is_of_slow(id)) {
                    let call = graph.call(id);
                    let waited = graph.start_of(last) - graph.start_of(id);
                    waits.total += waited;
                    if is_of_slow(&last) {
                        waits.for_slow += waited;
                        *waits.by_lane.entry(call.lane()).or_default() += waited;
                        if call.what.is_kernel {
                            *waits.in_kernels.entry(&call.what.operation).or_default() += waited;
                        }
                    }
                }
            }
        }
        waits
    }
}
