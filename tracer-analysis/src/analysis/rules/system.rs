//! Rules for the counters of the host and the device.

use super::rank_view::{RankView, Rule};
use crate::analysis::advice;
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::statistics::scaled;
use crate::model::language::{phrase, tr};
use crate::model::quantity::percent;
use crate::model::{Time, counter};

pub(super) const RULES: &[Rule] = &[cpu_shortage, frequency, network_retries];

/// A job is short of CPU time if it cannot run for more than this share of the time.
const MIN_BLOCKED_SHARE: f64 = 0.05;

/// A throttled thread also counts as waiting for a core, so throttling is checked first.
fn cpu_shortage(view: &RankView) -> Option<Finding> {
    cpu_throttling(view).or_else(|| cpu_contention(view))
}

/// The cost of not running for a share of the time. It cannot exceed the device's idle time.
fn blocked_cost(view: &RankView, share: f64) -> Option<Time> {
    Some(view.step.idle?.min(scaled(view.step.duration, share)))
}

fn cpu_throttling(view: &RankView) -> Option<Finding> {
    let share = view
        .summary
        .counters
        .throttled_share()
        .filter(|&share| share > MIN_BLOCKED_SHARE)?;
    Some(
        Finding::new(
            FindingKind::CpuThrottling,
            phrase("the job's cgroup runs out of CPU time"),
        )
        .with_cost(blocked_cost(view, share))
        .with_evidence(tr!(
            "It is throttled for {percent} of the time.",
            percent = percent(share)
        ))
        .with_advice(phrase(advice::CPU_THROTTLING)),
    )
}

fn cpu_contention(view: &RankView) -> Option<Finding> {
    let wait = view
        .summary
        .counters
        .worst_run_queue_wait()
        .filter(|wait| wait.share > MIN_BLOCKED_SHARE)?;
    let mut evidence = tr!(
        "Thread {thread} is in the run queue for {percent} of the time.",
        thread = wait.thread,
        percent = percent(wait.share)
    );
    if let Some(competitors) = view.summary.counters.describe_competitors() {
        evidence += &format!(" {competitors}");
    }
    Some(
        Finding::new(
            FindingKind::CpuContention,
            phrase("a launching thread waits for a core"),
        )
        .with_cost(blocked_cost(view, wait.share))
        .with_evidence(evidence)
        .with_advice(advice::cpu_contention(view.workload)),
    )
}

fn frequency(view: &RankView) -> Option<Finding> {
    const LOW_CLOCK_SHARE: f64 = 0.95;

    let counters = &view.summary.counters;
    let (lowest, highest) = match view
        .rank
        .imported
        .as_ref()
        .and_then(|imported| imported.megahertz)
    {
        Some((lowest, highest)) => (f64::from(lowest), f64::from(highest)),
        None => counters
            .get(&counter::CLOCK)
            .map(|clock| (clock.min, clock.max))?,
    };
    // A clock that always reads 0 has not dropped.
    if lowest > LOW_CLOCK_SHARE * highest || lowest == highest {
        return None;
    }
    let temperature = counters
        .get(&counter::TEMPERATURE)
        .map(|temperature| tr!(", at up to {temperature} C", temperature = temperature.max))
        .unwrap_or_default();
    Some(
        Finding::new(FindingKind::Frequency, phrase("the AI Cores' clock drops"))
            .with_evidence(tr!(
                "It goes down to {lowest} MHz, from {highest}{temperature}.",
                lowest,
                highest,
                temperature
            ))
            .with_advice(phrase("Check the card's temperature and power with npu-smi.")),
    )
}

fn network_retries(view: &RankView) -> Option<Finding> {
    const MIN_RETRIES_PER_SECOND: f64 = 1.0;

    let rate = view.summary.counters.get(&counter::RETRIES)?.mean;
    if rate < MIN_RETRIES_PER_SECOND {
        return None;
    }
    Some(
        Finding::new(
            FindingKind::NetworkRetries,
            phrase("the device's network loses packets"),
        )
        .with_evidence(tr!(
            "Its port sends {rate} packets a second again.",
            rate = format_args!("{rate:.0}")
        ))
        .with_advice(phrase(
            "Check the port with hccn_tool -i DEVICE -stat -g, and the switch's PFC and ECN.",
        )),
    )
}
