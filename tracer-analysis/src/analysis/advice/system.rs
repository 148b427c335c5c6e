//! What the counters of the host and the device show.

use super::{Rule, Subject};
use crate::analysis::{Finding, FindingKind};
use crate::model::quantity::percent;
use crate::model::{Time, counter};

pub(super) const RULES: [Rule; 3] = [short_of_cpu, frequency, retries];

pub const THROTTLING_ADVICE: &str =
    "Raise the container's CPU limit, or start fewer loader workers and OpenMP threads.";
pub const CONTENTION_ADVICE: &str = "See with top -H what else runs on its cores. Give each rank cores of its own, with CPU_AFFINITY_CONF=1 or taskset.";

/// A throttled thread also counts as waiting for a core.
fn short_of_cpu(it: &Subject) -> Option<Finding> {
    let counters = &it.summary.counters;
    let cost = |share: f64| {
        it.step
            .idle
            .map(|idle| idle.min((share * it.step.duration as f64) as Time))
    };
    if let Some(share) = counters.throttled().filter(|share| *share > 0.05) {
        let evidence = format!("It is throttled for {} of the time.", percent(share));
        return Some(Finding::new(
            FindingKind::CpuThrottling,
            cost(share),
            "the job's cgroup runs out of CPU time".into(),
            evidence,
            THROTTLING_ADVICE,
        ));
    }
    let (thread, share) = counters.run_queue().filter(|(_, share)| *share > 0.05)?;
    let evidence = format!(
        "Thread {thread} is in the run queue for {} of the time.",
        percent(share)
    );
    Some(Finding::new(
        FindingKind::CpuContention,
        cost(share),
        "a launching thread waits for a core".into(),
        evidence,
        CONTENTION_ADVICE,
    ))
}

fn frequency(it: &Subject) -> Option<Finding> {
    let imported = it
        .rank
        .imported
        .as_ref()
        .and_then(|it| it.megahertz)
        .map(|(low, high)| (f64::from(low), f64::from(high)));
    let (lowest, highest) = imported.or(it
        .summary
        .counters
        .get(&counter::CLOCK)
        .map(|it| (it.min, it.max)))?;
    (lowest <= 0.95 * highest).then(|| {
        let heat = it
            .summary
            .counters
            .get(&counter::TEMPERATURE)
            .map(|it| format!(", at up to {} C", it.max))
            .unwrap_or_default();
        let evidence = format!("It goes down to {lowest} MHz, from {highest}{heat}.");
        Finding::new(
            FindingKind::Frequency,
            None,
            "the AI Cores' clock drops".into(),
            evidence,
            "Check the card's temperature and power with npu-smi.",
        )
    })
}

fn retries(it: &Subject) -> Option<Finding> {
    let rate = it
        .summary
        .counters
        .get(&counter::RETRIES)
        .filter(|it| it.mean >= 1.0)?;
    let advice = "Check the port with hccn_tool -i DEVICE -stat -g, and the switch's PFC and ECN.";
    let evidence = format!("Its port sends {:.0} packets a second again.", rate.mean);
    Some(Finding::new(
        FindingKind::NetworkRetries,
        None,
        "the device's network loses packets".into(),
        evidence,
        advice,
    ))
}
