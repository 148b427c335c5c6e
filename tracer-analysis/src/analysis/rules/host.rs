//! Rules for what the host does while the device has nothing to run. A cost here is the device's idle time.

use super::rank_view::{RankView, Rule};
use super::start_up::start_up_steps;
use crate::analysis::advice;
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::host_activity::HostActivity;
use crate::analysis::statistics::CountAndTime;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::model::{MILLISECOND, Time};

pub(super) const RULES: &[Rule] = &[
    data_loading,
    garbage_collection,
    host_pause,
    synchronisation,
    compilation,
    allocation_churn,
    sync_batch_norm,
];

/// The idle time that an activity causes in the typical step. It is unknown if the device was not recorded.
fn idle_cost(view: &RankView, activity: HostActivity) -> Option<Time> {
    view.step.idle?;
    Some(view.typical_value(|step| step.activity(activity).idle) as Time)
}

/// The number and the time of an activity's calls in the typical step.
fn typical_calls(view: &RankView, activity: HostActivity) -> CountAndTime {
    let count = view.typical_value(|step| step.activity(activity).innermost.count as i64);
    CountAndTime {
        count: count.round() as u64,
        time: view.typical_value(|step| step.activity(activity).innermost.time) as Time,
    }
}

fn data_loading(view: &RankView) -> Option<Finding> {
    const MIN_COST_SHARE: f64 = 0.05;
    const LONG_FETCH: Time = 10 * MILLISECOND;
    const MIN_COST_SHARE_WITH_LONG_FETCH: f64 = 0.01;

    let idle = idle_cost(view, HostActivity::DataLoading);
    // Without device data, it is not known how much of the loading the device's work hides.
    let cost = idle.or(view.step.phases.data_loading)?;
    let cost_share = view.share_of_step(cost);
    let longest = view
        .idleness
        .iter()
        .map(|step| step.activity(HostActivity::DataLoading).longest)
        .max()
        .unwrap_or(0);
    let has_costly_fetch =
        idle.is_some() && longest >= LONG_FETCH && cost_share >= MIN_COST_SHARE_WITH_LONG_FETCH;
    if !has_costly_fetch && cost_share <= MIN_COST_SHARE {
        return None;
    }
    let advice = advice::data_loading(view.workload);
    Some(
        Finding::new(
            FindingKind::DataLoading,
            phrase("the job waits for its data loader"),
        )
        .with_cost(cost)
        .with_evidence(tr!("The longest fetch takes {time}.", time = time(longest)))
        .with_advice(advice),
    )
}

/// Looks at all steps, because a long collection makes its step an outlier.
fn garbage_collection(view: &RankView) -> Option<Finding> {
    const MIN_DURATION: Time = MILLISECOND;

    let steps = view.summary.idleness.by_step.iter();
    let collections = steps.map(|step| step.activity(HostActivity::GarbageCollection));
    let count: u64 = collections.clone().map(|in_step| in_step.count).sum();
    let longest = collections.map(|in_step| in_step.longest).max()?;
    if longest < MIN_DURATION {
        return None;
    }
    let cost = idle_cost(view, HostActivity::GarbageCollection).filter(|&cost| cost > 0);
    let evidence = tr!(
        "The longest of the capture's {count} takes {time}.",
        count,
        time = time(longest)
    );
    let text = phrase("Python's garbage collections stop the job");
    Some(
        Finding::new(FindingKind::GarbageCollection, text)
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice(phrase(advice::GARBAGE_COLLECTION)),
    )
}

fn host_pause(view: &RankView) -> Option<Finding> {
    let idleness = &view.summary.idleness;
    let after_start_up = start_up_steps(view).last().map_or(0, |index| index + 1);
    let steps = idleness.by_step[after_start_up..].iter();
    let pauses: CountAndTime = steps.map(|step| step.pauses).sum();
    // If there are stacks, the host-bound finding already says where the host is.
    if pauses.count == 0 || !view.shows_pattern() || !idleness.idle_lines.is_empty() {
        return None;
    }
    let cost = view.typical_value(|step| step.pauses.time) as Time;
    let evidence = tr!(
        "In {count} of the capture's gaps, {time} in all, the host calls nothing.",
        count = pauses.count,
        time = time(pauses.time)
    );
    let advice = advice::host_pause(view.workload);
    Some(
        Finding::new(
            FindingKind::HostPause,
            phrase("the host makes no calls for over 200 ms"),
        )
        .with_cost((cost > 0).then_some(cost))
        .with_evidence(evidence)
        .with_advice(advice),
    )
}

fn synchronisation(view: &RankView) -> Option<Finding> {
    const MIN_COUNT: u64 = 3;
    const MIN_COST_SHARE: f64 = 0.01;

    let activity = HostActivity::Synchronisation;
    let count = view
        .typical_value(|step| step.activity(activity).count as i64)
        .round() as u64;
    let idle = view.typical_value(|step| step.activity(activity).idle) as Time;
    let kernels = view.count_per_step(view.summary.kernels);
    let follows_most_kernels = kernels > 0 && 2 * count > kernels;
    let is_costly = view.summary.has_whole_steps() && view.share_of_step(idle) > MIN_COST_SHARE;
    if count < MIN_COUNT || !view.shows_pattern() || !(follows_most_kernels || is_costly) {
        return None;
    }
    let evidence = tr!(
        "{count} waits for the device, for {kernels} kernels. After each it is idle until the next launch.",
        count,
        kernels
    );
    let advice = advice::synchronisation(view.workload, follows_most_kernels);
    let text = phrase("the host keeps waiting for the device to finish its work");
    Some(
        Finding::new(FindingKind::Synchronisation, text)
            .with_cost(idle_cost(view, activity))
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn compilation(view: &RankView) -> Option<Finding> {
    const MIN_COUNT: u64 = 20;
    const MIN_TIME_SHARE: f64 = 0.05;

    // One kind of compiling call lies inside the other, so only one kind is named.
    let (name, _) = view
        .summary
        .by_call
        .iter()
        .filter(|(_, total)| total.activity == Some(HostActivity::Compilation))
        .max_by_key(|(name, total)| (total.count, name.ends_with("opCompile")))?;
    let CountAndTime {
        count,
        time: call_time,
    } = typical_calls(view, HostActivity::Compilation);
    if count < MIN_COUNT && view.share_of_step(call_time) <= MIN_TIME_SHARE {
        return None;
    }
    let mut evidence = tr!(
        "{count} calls of {name} take {time}.",
        count,
        name,
        time = time(call_time)
    );
    let patterns = &view.summary.patterns;
    if patterns.has_dynamic_kernels && !patterns.has_static_kernels {
        evidence += phrase(" Every kernel has dynamic shapes.");
    }
    let advice = advice::compilation(view.workload);
    Some(
        Finding::new(
            FindingKind::Compilation,
            phrase("operators are compiled at run time"),
        )
        .with_cost(idle_cost(view, HostActivity::Compilation))
        .with_evidence(evidence)
        .with_advice(advice),
    )
}

fn allocation_churn(view: &RankView) -> Option<Finding> {
    const MIN_COUNT: u64 = 20;
    const MIN_TIME: Time = 10 * MILLISECOND;

    let CountAndTime {
        count,
        time: call_time,
    } = typical_calls(view, HostActivity::Allocation);
    let calls = view.total_per_step(&view.summary.by_call, |_, total| {
        total.activity == Some(HostActivity::Allocation)
    })?;
    let costliest = calls.costliest;
    // Without steps, a few slow calls cannot be told from the program's start-up.
    let is_slow = call_time >= MIN_TIME && view.summary.has_whole_steps();
    if !view.shows_pattern() || (count < MIN_COUNT && !is_slow) {
        return None;
    }
    let evidence = tr!(
        "{count} calls take {time}, most of it in {costliest}.",
        count,
        time = time(call_time),
        costliest
    );
    let text = phrase("device memory is allocated and freed too often");
    let advice = advice::allocation(view.workload);
    Some(
        Finding::new(FindingKind::AllocationChurn, text)
            .with_cost(idle_cost(view, HostActivity::Allocation))
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn sync_batch_norm(view: &RankView) -> Option<Finding> {
    const MIN_COUNT: u64 = 20;

    let calls = view.total_per_step(&view.summary.by_operator, |name, _| {
        name.as_str() == "SyncBatchNorm"
    })?;
    if calls.count < MIN_COUNT {
        return None;
    }
    let text = phrase("SyncBatchNorm makes the ranks wait for each other in every layer");
    let evidence = tr!(
        "{count} calls, each with a collective and a wait on the host.",
        count = calls.count
    );
    Some(
        Finding::new(FindingKind::SyncBatchNorm, text)
            .with_cost(calls.time)
            .with_evidence(evidence)
            .with_advice(phrase(
                "Use plain BatchNorm where each rank's batch is large enough.",
            )),
    )
}
