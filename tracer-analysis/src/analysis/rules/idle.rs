//! The rule for a device that is often idle. It decides whether late launches are the reason.

use super::rank_view::{IdleReason, RankView, Rule};
use crate::analysis::advice;
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::statistics::share;
use crate::analysis::summary::worst_stretch;
use crate::analysis::typical_steps::MAX_NORMAL_IDLE_SHARE;
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};

pub(super) const RULES: &[Rule] = &[idle_device];

fn idle_device(view: &RankView) -> Option<Finding> {
    let Some(idle) = view.high_idle_time() else {
        return graph_waits_for_copies(view);
    };
    let finding = match view.idle_reason()? {
        IdleReason::LateLaunches => host_bound(view, idle),
        IdleReason::WaitsOnDevice => device_waits(phrase(
            "Its kernels were launched in time, so they wait on the device: for copies, events or other streams.",
        )),
        IdleReason::Unknown => unexplained(view),
    };
    Some(finding.with_cost(idle))
}

/// A graph is launched once, so the time in which it waits for its own copies is a wait on the device too.
fn graph_waits_for_copies(view: &RankView) -> Option<Finding> {
    let copies = view.typical_value(|step| step.launches.graph_copies) as Time;
    let cost = copies + view.typical_value(|step| step.launches.in_time) as Time;
    if !view.shows_pattern() || view.share_of_step(copies) <= MAX_NORMAL_IDLE_SHARE {
        return None;
    }
    let evidence = tr!(
        "Its graphs were launched in time, and their kernels wait {time} for copies.",
        time = time(copies)
    );
    Some(device_waits(&evidence).with_cost(cost))
}

fn device_waits(evidence: &str) -> Finding {
    let advice = phrase("Look at what ends just before the gaps: an event on another stream, or copies.");
    Finding::new(
        FindingKind::DeviceWaits,
        phrase("the device is idle although it has work"),
    )
    .with_evidence(evidence)
    .with_advice(advice)
}

fn unexplained(view: &RankView) -> Finding {
    let evidence = phrase(
        "The capture does not show when the kernels were launched. \
        So the device may wait for its host, for copies or for events.",
    );
    Finding::new(
        FindingKind::DeviceIdle,
        phrase("the device is often idle, for an unknown reason"),
    )
    .with_evidence(format!("{evidence}{}", describe_worst_stretch(view)))
    .with_advice(advice::capture_launches(view.workload))
}

fn host_bound(view: &RankView, idle: Time) -> Finding {
    const MOSTLY_RECURRING_SHARE: f64 = 0.95;

    let late = view.typical_value(|step| step.launches.late) as Time;
    let mut evidence = tr!(
        "{percent} of the idle time ends with a launch that came late.",
        percent = percent(share(late, idle).min(1.0))
    );
    if !view.summary.has_whole_steps() && view.share_of_step(view.recurring_time()) < MOSTLY_RECURRING_SHARE {
        evidence += &tr!(
            " Without start-up, exit and single long gaps, the device is idle for {percent} of the time.",
            percent = percent(share(idle, view.recurring_time()))
        );
    }
    evidence += &describe_worst_stretch(view);
    if let Some((line, total)) = view.summary.idleness.idle_lines.costliest() {
        let line_share = share(view.time_per_step(total.time), idle).min(1.0);
        evidence += &tr!(
            " For {percent} of the idle time the host is at {line}.",
            percent = percent(line_share),
            line
        );
    }
    Finding::new(
        FindingKind::HostBound,
        phrase("host-bound: the device waits for launches"),
    )
    .with_evidence(evidence)
    .with_advice(advice::host_bound(view.workload))
}

/// A sentence with a space before it, or nothing.
fn describe_worst_stretch(view: &RankView) -> String {
    let Some(stretch) = worst_stretch(view.idleness.iter().copied()) else {
        return String::new();
    };
    let step = stretch
        .step
        .map_or(phrase("the capture").into(), |step| format!("step {step}"));
    let during = stretch
        .during
        .as_ref()
        .map(|range| tr!(", during {range}", range))
        .unwrap_or_default();
    tr!(
        " The worst stretch is {time} long and {percent} idle, from {other_time} into {step}{during}.",
        time = time(stretch.length),
        percent = percent(share(stretch.idle, stretch.length)),
        other_time = time(stretch.offset),
        step,
        during
    )
}
