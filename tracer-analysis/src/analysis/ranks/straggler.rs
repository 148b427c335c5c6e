//! Finds the ranks that the others wait for.
//!
//! A rank is slow if it is clearly later than its peers, and the collectives confirm that the others wait for it.

use std::collections::BTreeMap;

use super::cause::{Explanation, find_cause};
use super::lateness::{Lateness, LatenessByStep};
use super::peers::{MAX_PEERS, MIN_SLOW_SHARE};
use super::sampled_evidence::SampledEvidence;
use super::waiting::Waiting;
use crate::analysis::advice;
use crate::analysis::finding::{Cause, Finding};
use crate::analysis::statistics::{lower_median, median, share};
use crate::analysis::summary::RankSummary;
use crate::model::Time;
use crate::model::quantity::{percent, time};

/// A rank's delay counts only if it is more than this many times the spread of its peers.
const MIN_SPREADS: Time = 4;
/// A delay that is not in most steps counts if it takes more than this share of one step.
const MIN_STALL_SHARE: f64 = 0.25;
/// If more slow ranks than this have one cause, they become one finding.
const MAX_SEPARATE_FINDINGS: usize = 4;

/// A rank that the others wait for. Its times are for the mean step.
struct Straggler {
    index: usize,
    /// How much later than its peers it is.
    delay: Time,
    /// The part of the delay that the others wait for.
    cost: Time,
    /// How much longer the fused kernels of its peers take than its own.
    wait_in_fused: Time,
    step_time: Time,
    /// The step with the longest delay, if the rank is not late in most steps.
    stall: Option<Stall>,
}

/// A delay in a single step.
struct Stall {
    step: u64,
    delay: Time,
}

/// The findings for the slow ranks of all peer groups.
pub(super) fn slow_ranks(
    ranks: &[RankSummary],
    peer_groups: &[Vec<usize>],
    lateness: &[LatenessByStep],
    waiting: &[Waiting],
) -> Vec<Finding> {
    let has_stages = peer_groups.len() > 1;
    let fused_time = |index: usize| ranks[index].summary.mean_time(|step| step.fused);
    let mut by_cause: BTreeMap<Option<Cause>, Vec<Finding>> = BTreeMap::new();
    for group in peer_groups {
        let usual_fused_time = median(group.iter().copied().map(fused_time)).unwrap_or(0);
        let mut stragglers = Vec::new();
        let mut peers = Vec::new();
        for &index in group {
            let wait_in_fused = (usual_fused_time - fused_time(index)).max(0);
            match Straggler::detect(
                index,
                &ranks[index],
                &lateness[index],
                &waiting[index],
                wait_in_fused,
            ) {
                Some(straggler) => stragglers.push(straggler),
                None => peers.push(&ranks[index]),
            }
        }
        peers.truncate(MAX_PEERS);
        for straggler in stragglers {
            let finding = straggler.to_finding(&ranks[straggler.index], &peers, waiting, has_stages);
            by_cause.entry(finding.cause).or_default().push(finding);
        }
    }

    let mut findings = Vec::new();
    for same_cause in by_cause.into_values() {
        if same_cause.len() > MAX_SEPARATE_FINDINGS {
            findings.extend(Finding::merged(same_cause));
        } else {
            findings.extend(same_cause);
        }
    }
    findings
}

/// The delay in one step, or 0 if it is within the noise of the peers.
fn significant_delay(lateness: &Lateness) -> Time {
    if lateness.delay > MIN_SPREADS * lateness.spread {
        lateness.delay
    } else {
        0
    }
}

impl Straggler {
    fn detect(
        index: usize,
        rank: &RankSummary,
        lateness: &LatenessByStep,
        waiting: &Waiting,
        wait_in_fused: Time,
    ) -> Option<Self> {
        let step_time = rank.summary.mean()?.period();
        let total_delay: Time = lateness.values().map(|lateness| lateness.delay).sum();
        let delay = total_delay.checked_div(lateness.len() as Time)?;
        let cost = delay.min(waiting.waited_for + wait_in_fused);
        if share(cost, step_time) <= MIN_SLOW_SHARE {
            return None;
        }

        let median_delay = lower_median(lateness.values().map(significant_delay))?;
        let is_late_in_most_steps = share(median_delay, step_time) > MIN_SLOW_SHARE;
        let stall = if is_late_in_most_steps {
            None
        } else {
            Some(Stall::find(lateness, step_time)?)
        };
        Some(Self {
            index,
            delay,
            cost,
            wait_in_fused,
            step_time,
            stall,
        })
    }

    fn to_finding(
        &self,
        slow: &RankSummary,
        peers: &[&RankSummary],
        waiting: &[Waiting],
        has_stages: bool,
    ) -> Finding {
        let Explanation { cause, evidence } = find_cause(slow, peers, self.delay);
        let sampled = SampledEvidence::of(cause, slow, peers, self.delay);
        let rank = slow.rank.rank;
        let reason = reason_for(cause);
        let others = if has_stages {
            "the others of its stage"
        } else {
            "the others"
        };
        let text = match self.stall {
            Some(Stall { step, delay }) => format!(
                "rank {rank} held {others} up by {} in step {step}: {reason}",
                time(delay)
            ),
            None => format!("rank {rank} holds {others} up by {}: {reason}", time(self.cost)),
        };
        let mut sentences = vec![self.describe_waiting(waiting), evidence];
        sentences.extend(sampled.sentences);
        Finding::slow_rank(rank, cause, text)
            .with_cost(self.cost)
            .with_share_of(self.step_time)
            .with_evidence(sentences.join(" "))
            .with_advice(sampled.advice.unwrap_or(advice_for(cause)))
    }

    /// The evidence that the other ranks wait for this one.
    fn describe_waiting(&self, waiting: &[Waiting]) -> String {
        if 2 * self.wait_in_fused > self.cost {
            return format!(
                "The others spend {} more in kernels that compute and communicate.",
                time(self.wait_in_fused)
            );
        }
        // One long wait brings the ranks together for the collectives after it, so the count alone says little.
        let mut wait_for_straggler = 0;
        let mut total_wait = 0;
        for member in waiting {
            if let Some(wait) = member.waited_by_rank.get(&self.index) {
                wait_for_straggler += wait;
                total_wait += member.waited;
            }
        }
        let Waiting {
            last_into, shared, ..
        } = waiting[self.index];
        format!(
            "It is last into {last_into} of {shared} collectives, which hold {} of their members' waiting.",
            percent(share(wait_for_straggler, total_wait))
        )
    }
}

impl Stall {
    /// The step with the longest delay, if that delay is long enough to count on its own.
    fn find(lateness: &LatenessByStep, step_time: Time) -> Option<Self> {
        let (&step, worst) = lateness
            .iter()
            .max_by_key(|(_, lateness)| significant_delay(lateness))?;
        let delay = significant_delay(worst);
        (share(delay, step_time) > MIN_STALL_SHARE).then_some(Self { step: step?, delay })
    }
}

fn reason_for(cause: Cause) -> &'static str {
    match cause {
        Cause::Device => "its device is slower",
        Cause::UnevenWork => "it has more work",
        Cause::DataLoading => "it waits for its data",
        Cause::GarbageCollection => "Python collects garbage",
        Cause::Copies => "its copies of memory take longer",
        Cause::Host | Cause::Link => "its host is slow to launch",
    }
}

fn advice_for(cause: Cause) -> &'static str {
    match cause {
        Cause::Device => {
            "Check the card with npu-smi: its clock, temperature, power and ECC errors. \
             Then swap it, or move the rank."
        }
        Cause::UnevenWork => {
            "Balance the work: sequence lengths or batch sizes across ranks, or the experts' load."
        }
        Cause::DataLoading => {
            "Check this rank's shard, its storage and its loader workers. \
             Raise num_workers or prefetch_factor."
        }
        Cause::GarbageCollection => advice::GARBAGE_COLLECTION,
        Cause::Copies => {
            "Look for what only it copies, and check its card's PCIe link and the NUMA node of its memory."
        }
        Cause::Host | Cause::Link => {
            "Look for what competes for its cores, and for logging or saving that only it does. \
             --with-stack --host-sys cpu --gc-detect-threshold 1 shows which."
        }
    }
}
