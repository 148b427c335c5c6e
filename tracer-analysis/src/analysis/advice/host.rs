//! What the host does while the device has nothing to run. A cost is the device's idle time, not the host's.

use super::{Rule, Subject};
use crate::analysis::summary::{Activity, Idleness, StepIdleness};
use crate::analysis::{Finding, FindingKind, share};
use crate::model::quantity::{percent, time};
use crate::model::{MILLISECOND, Time};

pub const RULES: [Rule; 8] = [
    host_bound,
    data_loading,
    garbage_collection,
    silence,
    synchronisation,
    compilation,
    allocation_churn,
    sync_batch_norm,
];

const GC_ADVICE: &str =
    "Call gc.freeze() after start-up, or turn the collector off and run it on all ranks in the same step.";

impl Subject<'_> {
    /// In the typical step: the idle time that is put down to it, and how often it occurs. Then its longest slice.
    fn activity(&self, activity: Activity) -> (Time, u64, Time) {
        let slices = || self.idleness.iter().map(|it| it.slices[activity as usize]);
        let count = self
            .in_typical_step(|it| it.slices[activity as usize].0 as Time)
            .round() as u64;
        let idle = self.in_typical_step(|it| it.idle[activity as usize]) as Time;
        (idle, count, slices().map(|it| it.1).max().unwrap_or(0))
    }

    /// With no steps, in the whole capture.
    fn in_typical_step(&self, figure: impl Fn(&StepIdleness) -> Time) -> f64 {
        let steps = if self.summary.whole_steps().next().is_some() {
            self.idleness.len()
        } else {
            1
        };
        self.idleness.iter().map(|it| figure(it) as f64).sum::<f64>() / steps as f64
    }

    /// Unknown where the device was not recorded.
    fn cost(&self, idle: Time) -> Option<Time> {
        self.step.idle.map(|_| idle)
    }
}

fn host_bound(it: &Subject) -> Option<Finding> {
    let (idle, idleness) = (
        it.step.idle.filter(|idle| it.share(*idle) > 0.1)?,
        &it.summary.idleness,
    );
    let late = (idleness.before_known_launch > 0)
        .then(|| share(idleness.before_late_launch, idleness.before_known_launch));
    if late.is_some_and(|late| late < 0.5) {
        let evidence = "Its kernels were launched in time, so they wait on the device: for copies, events or other streams.";
        let advice =
            "Look at what ends just before the gaps: an event on another stream, or many small copies.";
        return Some(Finding::new(
            FindingKind::DeviceWaits,
            idle,
            "the device is idle although it has work".into(),
            evidence.into(),
            advice,
        ));
    }
    let mut evidence = match late {
        Some(late) => format!(
            "{} of the idle time ends with a launch that came late.",
            percent(late)
        ),
        None => {
            "The capture has no launches, so copies or waits on the device could be the cause too.".into()
        }
    };
    if let Some(worst) = Idleness::worst_of(it.idleness.iter().copied()) {
        let step = worst
            .step
            .map_or("the capture".into(), |step| format!("step {step}"));
        let during = worst
            .during
            .as_ref()
            .map(|name| format!(", during {name}"))
            .unwrap_or_default();
        let (length, offset, idle) = (
            time(worst.length),
            time(worst.offset),
            percent(share(worst.idle, worst.length)),
        );
        evidence += &format!(
            " The worst stretch is {length} long and {idle} idle, from {offset} into {step}{during}."
        );
    }
    if let Some((line, total)) = idleness.lines.worst() {
        evidence += &format!(
            " For {} of the idle time the host is at {line}.",
            percent(share(it.per_step(total), idle).min(1.0))
        );
    }
    let advice = "Launch less often, with larger batches, fused operators or a graph. Set TASK_QUEUE_ENABLE=2 and CPU_AFFINITY_CONF=1.";
    let advice = if it.rank.is_gpu() {
        "Launch less often, with larger batches, fused operators or a graph."
    } else {
        advice
    };
    Some(Finding::new(
        FindingKind::HostBound,
        idle,
        "host-bound: the device waits for launches".into(),
        evidence,
        advice,
    ))
}

fn data_loading(it: &Subject) -> Option<Finding> {
    let (idle, _, longest) = it.activity(Activity::Loading);
    // With no device data, nothing says how much of it the device's work hides.
    let cost = it.cost(idle).or(it.step.phases.data_loading)?;
    let is_felt = it.step.idle.is_some() && longest >= 10 * MILLISECOND && it.share(cost) >= 0.01;
    (is_felt || it.share(cost) > 0.05).then(|| {
        let advice =
            "Raise num_workers and prefetch_factor, set pin_memory, and keep the data on a local disk.";
        Finding::new(
            FindingKind::DataLoading,
            cost,
            "the job waits for its data loader".into(),
            format!("The longest fetch takes {}.", time(longest)),
            advice,
        )
    })
}

fn garbage_collection(it: &Subject) -> Option<Finding> {
    let all = it
        .summary
        .idleness
        .by_unit
        .iter()
        .map(|unit| unit.slices[Activity::Collecting as usize]);
    let (count, longest) = all.fold((0, 0), |all, own| (all.0 + own.0, all.1.max(own.1)));
    let (idle, ..) = it.activity(Activity::Collecting);
    (longest >= MILLISECOND).then(|| {
        let evidence = format!("The longest of the capture's {count} takes {}.", time(longest));
        Finding::new(
            FindingKind::GarbageCollection,
            it.cost(idle).filter(|cost| *cost > 0),
            "Python's garbage collections stop the job".into(),
            evidence,
            GC_ADVICE,
        )
    })
}

fn silence(it: &Subject) -> Option<Finding> {
    let all = it.summary.idleness.by_unit.iter().map(|unit| unit.silent);
    let (count @ 1.., total) = all.fold((0, 0), |all, own| (all.0 + own.0, all.1 + own.1)) else {
        return None;
    };
    // With stacks, the host-bound finding says where it is.
    it.summary.idleness.lines.worst().is_none().then_some(())?;
    let evidence = format!(
        "In {count} of the capture's gaps, {} in all, the host calls nothing.",
        time(total)
    );
    let advice = "It may be a garbage collection, I/O or a lock. Capture with --with-stack --gc-detect-threshold 1 to see which.";
    Some(Finding::new(
        FindingKind::HostPause,
        Some(it.in_typical_step(|unit| unit.silent.1) as Time).filter(|cost| *cost > 0),
        "the host falls silent for over 200 ms".into(),
        evidence,
        advice,
    ))
}

fn synchronisation(it: &Subject) -> Option<Finding> {
    let ((idle, count, _), kernels) = (
        it.activity(Activity::Synchronising),
        it.count_per_step(it.summary.kernels),
    );
    let has_steps = it.summary.whole_steps().next().is_some();
    let is_after_most = kernels > 0 && count > 2 && 2 * count > kernels;
    (is_after_most || (has_steps && count > 2 && it.share(idle) > 0.01)).then(|| {
        let evidence = format!("{count} waits for the device, beside {kernels} kernels. After each it is idle until the next launch.");
        let advice = match is_after_most {
            true => "Unset ASCEND_LAUNCH_BLOCKING, and look for a hook that reads every tensor.",
            false => "Keep .item(), .cpu(), print, nonzero and conditions on tensors out of the step, or do them every so many steps.",
        };
        Finding::new(FindingKind::Synchronisation, it.cost(idle), "the host keeps waiting for the device to run dry".into(), evidence, advice)
    })
}

fn compilation(it: &Subject) -> Option<Finding> {
    // One of these calls lies inside the other.
    let calls = it
        .summary
        .by_call
        .iter()
        .filter(|(_, total)| total.activity == Some(Activity::Compiling));
    let (name, total) = calls.max_by_key(|(name, total)| (total.count, name.ends_with("opCompile")))?;
    let (count, (idle, ..)) = (it.count_per_step(total.count), it.activity(Activity::Compiling));
    (count >= 20 || it.share(it.per_step(total.time)) > 0.05).then(|| {
        let mut evidence = format!("{count} calls of {name} take {}.", time(it.per_step(total.time)));
        if it.summary.patterns.has_dynamic_kernels && !it.summary.patterns.has_static_kernels {
            evidence += " Every kernel has dynamic shapes.";
        }
        let advice = "Set torch_npu.npu.set_compile_mode(jit_compile=False) and torch_npu.npu.config.allow_internal_format = False.";
        Finding::new(FindingKind::Compilation, it.cost(idle), "operators are compiled at run time".into(), evidence, advice)
    })
}

fn allocation_churn(it: &Subject) -> Option<Finding> {
    let (count, total, costliest) = it.sum(&it.summary.by_call, |_, total| {
        total.activity == Some(Activity::Allocating)
    })?;
    (total >= 10 * MILLISECOND || count >= 20).then(|| {
        let evidence = format!("{count} calls take {}, most of it in {costliest}.", time(total));
        let advice =
            "Set PYTORCH_NPU_ALLOC_CONF=expandable_segments:True, and do not call empty_cache() in the step.";
        let text = "memory keeps going to and from the driver".into();
        Finding::new(
            FindingKind::AllocationChurn,
            it.cost(it.activity(Activity::Allocating).0),
            text,
            evidence,
            advice,
        )
    })
}

fn sync_batch_norm(it: &Subject) -> Option<Finding> {
    let (count, total, _) = it.sum(&it.summary.by_operator, |name, _| &**name == "SyncBatchNorm")?;
    (count >= 20).then(|| {
        let advice = "Use plain BatchNorm where each rank's batch is large enough.";
        let evidence = format!("{count} calls, each with a collective and a wait on the host.");
        Finding::new(
            FindingKind::SyncBatchNorm,
            total,
            "SyncBatchNorm ties the ranks together in every layer".into(),
            evidence,
            advice,
        )
    })
}
