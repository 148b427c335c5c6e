//! Finds the rank that the others wait for, in a capture with no device data.
//!
//! All ranks take the same time for a step. So the rank whose host waits least for its device and in collectives has
//! the most work of its own. A slow device does not show in this way, because every host waits equally long for it.

use super::limits::{MAX_PEERS, MIN_SLOW_SHARE};
use super::sampled_evidence::SampledEvidence;
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::statistics::{lower_median, median, scaled, share};
use crate::analysis::summary::{RankSummary, Summary};
use crate::analysis::typical_steps::typical_indices;
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;

/// This is higher than with device data, because stacks are sampled and hosts are noisy.
const MIN_HOST_DELAY_SHARE: f64 = 3.0 * MIN_SLOW_SHARE;

/// How long a rank's host waited in each of its typical steps.
struct HostWaitTimes<'a> {
    rank: &'a RankSummary,
    times: Vec<Time>,
}

/// A rank whose host waits `delay` less in a step than the usual host.
struct SlowHost<'a> {
    rank: &'a RankSummary,
    delay: Time,
    step_time: Time,
}

/// The ranks whose waiting is known. It is empty if the ranks cannot delay each other.
fn host_wait_times(ranks: &[RankSummary]) -> Vec<HostWaitTimes<'_>> {
    // One rank is enough, because the slowest may never be seen in a collective.
    if !ranks.iter().any(|rank| rank.summary.host_waits.uses_collectives) {
        return Vec::new();
    }
    let mut hosts = Vec::new();
    for rank in ranks {
        let times: Vec<Time> = typical_indices(&rank.summary.steps)
            .into_iter()
            .filter_map(|index| rank.summary.idleness.by_step[index].host_waiting)
            .collect();
        if !times.is_empty() {
            hosts.push(HostWaitTimes { rank, times });
        }
    }
    hosts
}

/// Whether the waiting of at least two hosts is known.
pub(in crate::analysis) fn can_compare_hosts(ranks: &[RankSummary]) -> bool {
    host_wait_times(ranks).len() > 1
}

/// The findings for the ranks whose hosts wait clearly less than the others.
pub(super) fn slow_ranks(ranks: &[RankSummary]) -> Vec<Finding> {
    let hosts = host_wait_times(ranks);
    let usual_wait = median(
        hosts
            .iter()
            .filter_map(|host| lower_median(host.times.iter().copied())),
    )
    .unwrap_or(0);
    let mut slow_hosts = Vec::new();
    let mut peers = Vec::new();
    for host in &hosts {
        match SlowHost::detect(host, usual_wait) {
            Some(slow) => slow_hosts.push(slow),
            None => peers.push(host.rank),
        }
    }
    peers.truncate(MAX_PEERS);
    if !slow_hosts.is_empty() && slow_hosts.iter().all(|slow| slow.is_heavy_stage(&peers)) {
        return Vec::from_iter(Finding::merged(
            slow_hosts.iter().map(|slow| slow.to_stage_finding(usual_wait)),
        ));
    }
    slow_hosts
        .iter()
        .map(|slow| slow.to_finding(&peers, usual_wait))
        .collect()
}

impl<'a> SlowHost<'a> {
    fn detect(host: &HostWaitTimes<'a>, usual_wait: Time) -> Option<Self> {
        let delay = usual_wait - median(host.times.iter().copied())?;
        let step_time = host.rank.summary.typical()?.duration;
        (share(delay, step_time) > MIN_HOST_DELAY_SHARE).then_some(Self {
            rank: host.rank,
            delay,
            step_time,
        })
    }

    fn waits_for_data(&self, peers: &[&RankSummary]) -> bool {
        let loading_time = |rank: &RankSummary| {
            rank.summary
                .typical()
                .and_then(|step| step.phases.data_loading)
                .unwrap_or(0)
        };
        let usual = median(peers.iter().copied().map(loading_time)).unwrap_or(0);
        loading_time(self.rank) - usual > self.delay / 2
    }

    /// Whether the rank is a stage of a pipeline that does the same things as the others, but more of them.
    fn is_heavy_stage(&self, peers: &[&RankSummary]) -> bool {
        let summary = &self.rank.summary;
        let time_at = |summary: &Summary, line| {
            Some(scaled(
                summary.idleness.busy_lines.time_at(line)?,
                summary.per_step_factor(),
            ))
        };
        let excess_at = |line| {
            Some(
                time_at(summary, line)?
                    - median(peers.iter().filter_map(|peer| time_at(&peer.summary, line)))?,
            )
        };
        let at_shared_lines: Time = summary
            .idleness
            .busy_lines
            .iter()
            .filter_map(|(line, _)| excess_at(line))
            .sum();
        // The backward pass is at the line that calls the schedule, which often differs between the stages.
        summary.host_waits.is_pipeline_stage
            && at_shared_lines > self.delay / 5
            && !self.waits_for_data(peers)
            && SampledEvidence::of(Cause::Host, self.rank, peers, self.delay)
                .advice
                .is_none()
    }

    /// The finding has no cost, because only a replay could say what even stages would save.
    fn to_stage_finding(&self, usual_wait: Time) -> Finding {
        let rank = self.rank.rank.rank;
        let text = tr!(
            "the stage of rank {rank} has more work than the pipeline's other stages",
            rank
        );
        let finding = Finding {
            cause: Some(Cause::UnevenWork),
            ..Finding::new(FindingKind::UnevenStages, text).on_rank(rank)
        };
        finding
            .with_evidence(
                self.describe_waiting(usual_wait)
                    + phrase(" It spends longer at the lines that all stages run."),
            )
            .with_advice(phrase("Move layers from that stage to the lighter stages."))
    }

    fn describe_waiting(&self, usual_wait: Time) -> String {
        tr!(
            "There is no device data, but the others' hosts wait for {time} a step, and its own for {other_time} less.",
            time = time(usual_wait),
            other_time = time(self.delay)
        )
    }

    fn to_finding(&self, peers: &[&RankSummary], usual_wait: Time) -> Finding {
        let cause;
        let reason;
        let advice;
        if self.waits_for_data(peers) {
            cause = Cause::DataLoading;
            reason = phrase("it waits for its data");
            advice = phrase("Check this rank's shard, its storage and its loader workers.");
        } else {
            cause = Cause::Host;
            reason = phrase("its host is slow");
            advice = phrase("Look for work that only it does. --with-stack --host-sys cpu shows which.");
        }
        let sampled = SampledEvidence::of(cause, self.rank, peers, self.delay);
        let mut sentences = vec![self.describe_waiting(usual_wait)];
        sentences.extend(sampled.sentences);

        let rank = self.rank.rank.rank;
        let text = tr!(
            "rank {rank} holds the others up by {time}: {reason}",
            rank,
            time = time(self.delay),
            reason
        );
        Finding::slow_rank(rank, cause, text)
            .with_cost(self.delay)
            .with_share_of(self.step_time)
            .with_evidence(sentences.join(" "))
            .with_advice(sampled.advice.unwrap_or(advice))
            .at_line(sampled.line)
    }
}
