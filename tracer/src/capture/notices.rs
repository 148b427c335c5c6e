//! Puts into words what a capture missed, lost or guessed.
//!
//! A function that takes a count returns no notice when there is nothing to report.

use tracer_analysis::model::event::LossSource;
use tracer_analysis::model::quantity::percent;
use tracer_analysis::model::text::shorten;
use tracer_analysis::model::{Notice, NoticeKind, RangeSet};

use super::assemble::{FallbackMarker, MissingCounts};
use super::calibration::Calibration;

/// A gap in the samples that is a smaller share of the window than this changes no conclusion.
const MAX_UNSAMPLED_SHARE: f64 = 0.1;
/// How many columns a list of steps may take in a notice.
const MAX_STEP_LIST_WIDTH: usize = 60;

/// The advice for a device that reports no kernels.
pub const SILENT_DEVICE_ADVICE: &str =
    "Another profiler may hold this device's channel, or MSPTI may not know this chip.";

pub fn refused_probes(refused: &[String]) -> Option<Notice> {
    let first = refused.first()?;
    let text = format!(
        "the kernel refused {} probes, the first on {first}",
        refused.len()
    );
    Some(Notice::warning(NoticeKind::ProbesRefused, text))
}

pub fn fallback_marker(marker: FallbackMarker) -> Notice {
    let text = format!(
        "no optimizer's step was seen, so a step ends where {}",
        marker.description()
    );
    let advice = "If that happens several times a step, or only once in several, choose with --step-marker.";
    Notice::note(NoticeKind::StepsInferred, text).with_advice(advice)
}

pub fn dropped_python_events(count: u64) -> Option<Notice> {
    if count == 0 {
        return None;
    }
    let text =
        format!("{count} events of the job's Python were dropped, so operators or modules are missing");
    let advice = "Record fewer steps, or give npu-trace a core of its own.";
    Some(Notice::warning(NoticeKind::EventsLost, text).with_advice(advice))
}

pub fn mspti_stuck() -> Notice {
    let text = "MSPTI had not finished stopping, so its last records are missing";
    Notice::warning(NoticeKind::MsptiStuck, text).with_advice("The agent stops it as soon as it answers.")
}

pub fn silent_segments(count: u64) -> Option<Notice> {
    let segments = match count {
        0 => return None,
        1 => "1 step or span".into(),
        _ => format!("{count} steps or spans"),
    };
    let text = format!("no device data for {segments}: MSPTI reported no launch and no kernel");
    let advice = "Either the job ran nothing on its NPU, or another profiler holds CANN's reporting hooks.";
    Some(Notice::warning(NoticeKind::NoDeviceData, text).with_advice(advice))
}

pub fn clock_jumped() -> Notice {
    let text = "the system clock was set during the capture, so MSPTI's times may be off for some seconds";
    Notice::warning(NoticeKind::ClockJumped, text).with_advice("Capture again.")
}

/// `share` is the share of the window in which no stacks were sampled.
pub fn missed_samples(share: f64) -> Option<Notice> {
    let text = format!(
        "no stacks were sampled in {} of the window, so sampled times are too low",
        percent(share)
    );
    let advice = "npu-trace could not keep up. Lower --sample-rate, or give it a core of its own.";
    (share > MAX_UNSAMPLED_SHARE).then(|| Notice::note(NoticeKind::SamplesMissed, text).with_advice(advice))
}

pub fn lost_events(source: LossSource, count: u64) -> Option<Notice> {
    if count == 0 {
        return None;
    }
    let warning = |text: String| Notice::warning(NoticeKind::EventsLost, text);
    Some(match source {
        LossSource::Probes => warning(format!(
            "{count} probe events were dropped, so calls are missing and steps may be miscounted"
        ))
        .with_advice("Use a lower --level, or give npu-trace a core of its own."),
        LossSource::Agent => warning(format!("{count} of MSPTI's records were dropped"))
            .with_advice("Give npu-trace a core of its own."),
    })
}

pub fn unsure_step_ends(steps: &RangeSet, calibration: Calibration) -> Option<Notice> {
    if steps.is_empty() {
        return None;
    }
    let steps = steps.labelled("step");
    let text = format!(
        "in {}, kernels that the framework's queue launched late may be counted in the step after their own",
        shorten(&steps, MAX_STEP_LIST_WIDTH)
    );
    let kind = NoticeKind::StepEndsUnsure;
    Some(match calibration {
        Calibration::OverBudget => Notice::warning(kind, text)
            .with_advice("Raise --overhead-budget, so that every operator is followed through that queue."),
        Calibration::Finished => {
            Notice::warning(kind, text).with_advice("--level 1 follows every operator through that queue.")
        }
        // No option would help, so the result does not count as incomplete.
        Calibration::Off | Calibration::Running { .. } => Notice::note(kind, text),
    })
}

/// One notice for each way in which launches and kernels are incomplete.
pub fn missing_records(counts: MissingCounts) -> Vec<Notice> {
    let MissingCounts {
        empty_replays,
        mislabelled,
        unlinked,
        unnamed,
        early,
        ..
    } = counts;
    let mut notices = Vec::from_iter(launches_without_work(counts));
    if empty_replays > 0 {
        let text = format!("{empty_replays} graph replays show no kernels");
        notices.push(Notice::warning(NoticeKind::GraphKernelsMissing, text));
    }
    if mislabelled > 0 {
        let text = format!("{mislabelled} kernels have their times but not their names");
        let advice = "MSPTI confused them with launches that an earlier capture left behind.";
        notices.push(Notice::warning(NoticeKind::KernelsUnidentified, text).with_advice(advice));
    }
    if unlinked > 0 {
        let text = format!("{unlinked} kernels have no launch, and were put in a step by time");
        notices.push(Notice::note(NoticeKind::KernelsUnlinked, text));
    }
    if unnamed > 0 {
        let text = format!("{unnamed} kernels have no name, and count as computing");
        let advice = "CANN names no AI CPU kernel that is launched without a handle, and tells the other names \
            only to the first profiler that a process runs. With BPF, --level 1 names them by their \
            operators, except in a graph.";
        notices.push(Notice::note(NoticeKind::KernelsUnnamed, text).with_advice(advice));
    }
    if early > 0 {
        let text = format!("{early} kernels seem to start before their launch, and are drawn just after it");
        notices.push(Notice::note(NoticeKind::KernelsEarly, text));
    }
    notices
}

fn launches_without_work(counts: MissingCounts) -> Option<Notice> {
    let MissingCounts {
        launches,
        missing_kernels,
        missing_collectives,
        ..
    } = counts;
    let missing = missing_kernels + missing_collectives;
    if missing == 0 {
        return None;
    }
    if missing == launches {
        let text = format!("{launches} launches were seen, but no kernels: the device's data is missing");
        return Some(Notice::warning(NoticeKind::NoDeviceData, text).with_advice(SILENT_DEVICE_ADVICE));
    }
    let text = format!(
        "of {launches} launches, {missing_kernels} kernels and {missing_collectives} collectives \
         have no device record"
    );
    let advice = "They had not run by the end, or MSPTI lost them.";
    Some(Notice::warning(NoticeKind::DeviceRecordsMissing, text).with_advice(advice))
}
