//! Rules for what the host does while the device has nothing to run. A cost here is the device's idle time.

use super::rank_view::{RankView, Rule, StepTotal};
use crate::analysis::advice;
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::host_activity::HostActivity;
use crate::analysis::statistics::{CountAndTime, share};
use crate::analysis::summary::{StepIdleness, worst_stretch};
use crate::model::quantity::{percent, time};
use crate::model::{MILLISECOND, Time};

pub(super) const RULES: &[Rule] = &[
    idle_device,
    data_loading,
    garbage_collection,
    host_pause,
    synchronisation,
    compilation,
    allocation_churn,
    sync_batch_norm,
];

/// The mean of a value over the typical steps, or its total if the capture has no whole steps.
fn typical_value(view: &RankView, value_of: impl Fn(&StepIdleness) -> i64) -> f64 {
    let step_count = if view.summary.has_whole_steps() {
        view.idleness.len()
    } else {
        1
    };
    let total: f64 = view.idleness.iter().map(|step| value_of(step) as f64).sum();
    total / step_count as f64
}

/// The idle time that an activity causes in the typical step. It is unknown if the device was not recorded.
fn idle_cost(view: &RankView, activity: HostActivity) -> Option<Time> {
    view.step.idle?;
    Some(typical_value(view, |step| step.activity(activity).idle) as Time)
}

/// Finds a device that is often idle, and decides whether late launches are the reason.
fn idle_device(view: &RankView) -> Option<Finding> {
    const MIN_LATE_SHARE: f64 = 0.5;

    let idle = view.high_idle_time()?;
    let idleness = &view.summary.idleness;
    let late_share = (idleness.before_known_launch > 0)
        .then(|| share(idleness.before_late_launch, idleness.before_known_launch));
    let finding = match late_share {
        Some(late_share) if late_share < MIN_LATE_SHARE => device_waits(),
        _ => host_bound(view, idle, late_share),
    };
    Some(finding.with_cost(idle))
}

fn device_waits() -> Finding {
    let evidence = "Its kernels were launched in time, so they wait on the device: \
        for copies, events or other streams.";
    let advice = "Look at what ends just before the gaps: an event on another stream, or many small copies.";
    Finding::new(
        FindingKind::DeviceWaits,
        "the device is idle although it has work",
    )
    .with_evidence(evidence)
    .with_advice(advice)
}

/// `late_share` is the share of the idle time that ends with a late launch, if the capture has launches.
fn host_bound(view: &RankView, idle: Time, late_share: Option<f64>) -> Finding {
    let mut evidence = match late_share {
        Some(late_share) => format!(
            "{} of the idle time ends with a launch that came late.",
            percent(late_share)
        ),
        None => {
            "The capture has no launches, so copies or waits on the device could be the cause too.".into()
        }
    };
    if let Some(stretch) = worst_stretch(view.idleness.iter().copied()) {
        let step = stretch
            .step
            .map_or("the capture".into(), |step| format!("step {step}"));
        let during = stretch
            .during
            .as_ref()
            .map(|range| format!(", during {range}"))
            .unwrap_or_default();
        evidence += &format!(
            " The worst stretch is {} long and {} idle, from {} into {step}{during}.",
            time(stretch.length),
            percent(share(stretch.idle, stretch.length)),
            time(stretch.offset)
        );
    }
    if let Some((line, total)) = view.summary.idleness.idle_lines.costliest() {
        let line_share = share(view.time_per_step(total.time), idle).min(1.0);
        evidence += &format!(
            " For {} of the idle time the host is at {line}.",
            percent(line_share)
        );
    }

    let mut advice = String::from("Launch less often, with larger batches, fused operators or a graph.");
    if !view.rank.is_gpu() {
        advice += " Set TASK_QUEUE_ENABLE=2 and CPU_AFFINITY_CONF=1.";
    }
    Finding::new(
        FindingKind::HostBound,
        "host-bound: the device waits for launches",
    )
    .with_evidence(evidence)
    .with_advice(advice)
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
    let advice = "Raise num_workers and prefetch_factor, set pin_memory, and keep the data on a local disk.";
    Some(
        Finding::new(FindingKind::DataLoading, "the job waits for its data loader")
            .with_cost(cost)
            .with_evidence(format!("The longest fetch takes {}.", time(longest)))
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
    let evidence = format!("The longest of the capture's {count} takes {}.", time(longest));
    let text = "Python's garbage collections stop the job";
    Some(
        Finding::new(FindingKind::GarbageCollection, text)
            .with_cost(cost)
            .with_evidence(evidence)
            .with_advice(advice::GARBAGE_COLLECTION),
    )
}

fn host_pause(view: &RankView) -> Option<Finding> {
    let idleness = &view.summary.idleness;
    let pauses: CountAndTime = idleness.by_step.iter().map(|step| step.pauses).sum();
    // If there are stacks, the host-bound finding already says where the host is.
    if pauses.count == 0 || !idleness.idle_lines.is_empty() {
        return None;
    }
    let cost = typical_value(view, |step| step.pauses.time) as Time;
    let evidence = format!(
        "In {} of the capture's gaps, {} in all, the host calls nothing.",
        pauses.count,
        time(pauses.time)
    );
    let advice = "It may be a garbage collection, I/O or a lock. \
        Capture with --with-stack --gc-detect-threshold 1 to see which.";
    Some(
        Finding::new(FindingKind::HostPause, "the host makes no calls for over 200 ms")
            .with_cost((cost > 0).then_some(cost))
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn synchronisation(view: &RankView) -> Option<Finding> {
    const MIN_COUNT: u64 = 3;
    const MIN_COST_SHARE: f64 = 0.01;

    let activity = HostActivity::Synchronisation;
    let count = typical_value(view, |step| step.activity(activity).count as i64).round() as u64;
    let idle = typical_value(view, |step| step.activity(activity).idle) as Time;
    let kernels = view.count_per_step(view.summary.kernels);
    let follows_most_kernels = kernels > 0 && 2 * count > kernels;
    let is_costly = view.summary.has_whole_steps() && view.share_of_step(idle) > MIN_COST_SHARE;
    if count < MIN_COUNT || !(follows_most_kernels || is_costly) {
        return None;
    }
    let evidence = format!(
        "{count} waits for the device, for {kernels} kernels. After each it is idle until the next launch."
    );
    let advice = if follows_most_kernels {
        "Unset ASCEND_LAUNCH_BLOCKING, and look for a hook that reads every tensor."
    } else {
        "Keep .item(), .cpu(), print, nonzero and conditions on tensors out of the step, \
         or do them only every N steps."
    };
    let text = "the host keeps waiting for the device to finish its work";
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

    // One kind of compiling call lies inside the other, so only one kind is counted.
    let (name, total) = view
        .summary
        .by_call
        .iter()
        .filter(|(_, total)| total.activity == Some(HostActivity::Compilation))
        .max_by_key(|(name, total)| (total.count, name.ends_with("opCompile")))?;
    let count = view.count_per_step(total.count);
    let call_time = view.time_per_step(total.time);
    if count < MIN_COUNT && view.share_of_step(call_time) <= MIN_TIME_SHARE {
        return None;
    }
    let mut evidence = format!("{count} calls of {name} take {}.", time(call_time));
    let patterns = &view.summary.patterns;
    if patterns.has_dynamic_kernels && !patterns.has_static_kernels {
        evidence += " Every kernel has dynamic shapes.";
    }
    let advice = "Set torch_npu.npu.set_compile_mode(jit_compile=False) \
        and torch_npu.npu.config.allow_internal_format = False.";
    Some(
        Finding::new(FindingKind::Compilation, "operators are compiled at run time")
            .with_cost(idle_cost(view, HostActivity::Compilation))
            .with_evidence(evidence)
            .with_advice(advice),
    )
}

fn allocation_churn(view: &RankView) -> Option<Finding> {
    const MIN_COUNT: u64 = 20;
    const MIN_TIME: Time = 10 * MILLISECOND;

    let StepTotal {
        count,
        time: call_time,
        costliest,
    } = view.total_per_step(&view.summary.by_call, |_, total| {
        total.activity == Some(HostActivity::Allocation)
    })?;
    if count < MIN_COUNT && call_time < MIN_TIME {
        return None;
    }
    let evidence = format!(
        "{count} calls take {}, most of it in {costliest}.",
        time(call_time)
    );
    let text = "device memory is allocated and freed too often";
    let advice =
        "Set PYTORCH_NPU_ALLOC_CONF=expandable_segments:True, and do not call empty_cache() in the step.";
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
    let text = "SyncBatchNorm makes the ranks wait for each other in every layer";
    let evidence = format!(
        "{} calls, each with a collective and a wait on the host.",
        calls.count
    );
    Some(
        Finding::new(FindingKind::SyncBatchNorm, text)
            .with_cost(calls.time)
            .with_evidence(evidence)
            .with_advice("Use plain BatchNorm where each rank's batch is large enough."),
    )
}
