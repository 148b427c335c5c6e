//! Puts what a capture missed, lost or guessed into words.

use tracer_analysis::align::unaligned;
use tracer_analysis::model::event::Source;
use tracer_analysis::model::quantity::percent;
use tracer_analysis::model::text::{counted, shorten};
use tracer_analysis::model::{CaptureOutcome, Notice, NoticeKind, Time};

use super::assemble::{MissingCounts, WindowLength};
use super::following::Following;
use super::schedule::DEFAULT_PATIENCE;
use super::{Capture, Start, StopReason};

/// Of the window. A smaller hole among the samples changes no conclusion.
const MAX_UNSAMPLED: f64 = 0.1;

pub fn refused_probes(refused: &[String]) -> Option<Notice> {
    let text = format!(
        "the kernel refused {} probes, the first on {}",
        refused.len(),
        refused.first()?
    );
    Some(Notice::warning(NoticeKind::ProbesRefused, text))
}

/// The notices found on the way come first, in their order.
pub fn ending(capture: &Capture, cutoff: Option<StopReason>) -> CaptureOutcome {
    let (position, assembler) = (capture.assembler.position(), &capture.assembler);
    let mut notices = capture.notices.clone();
    notices.extend(cutoff.map(|cutoff| cut_short(capture, cutoff)));
    notices.extend(position.window_start.and_then(|start| late_start(capture, start)));
    if capture.schedule.start == Start::Agreed && capture.reporting.has_steps && !capture.reporting.is_aligned
    {
        notices.push(unaligned().with_advice(
            "It shared no collective with them in time, and its steps did not end with theirs.",
        ));
    }
    if let Some(substitute) = assembler.signs().substitute {
        let text = format!(
            "no optimizer's step was seen, so a step ends where {}",
            substitute.moment()
        );
        let advice =
            "If that happens several times a step, or only once in several, choose with --step-marker.";
        notices.push(Notice::note(NoticeKind::StepsInferred, text).with_advice(advice));
    }
    notices.extend(
        capture
            .python
            .vendor
            .as_ref()
            .and_then(|it| it.lack(position.window_start)),
    );
    if capture.python.dropped > 0 {
        let text = format!(
            "{} events of the job's Python were dropped, so operators or modules are missing",
            capture.python.dropped
        );
        notices.push(
            Notice::warning(NoticeKind::EventsLost, text)
                .with_advice("Record fewer steps, or give npu-trace a core of its own."),
        );
    }
    if capture.device.is_stuck() {
        let text = "MSPTI had not finished stopping, so its last records are missing";
        notices.push(
            Notice::warning(NoticeKind::MsptiStuck, text)
                .with_advice("The agent stops it as soon as it answers."),
        );
    }
    if assembler.silent_units() > 0 {
        let text = format!(
            "no device data for {}: MSPTI reported no launch and no kernel",
            if assembler.silent_units() == 1 {
                "1 step or span".into()
            } else {
                format!("{} steps or spans", assembler.silent_units())
            }
        );
        let advice =
            "Either the job ran nothing on its NPU, or another profiler holds CANN's reporting hooks.";
        notices.push(Notice::warning(NoticeKind::NoDeviceData, text).with_advice(advice));
    }
    if capture.clock.has_jumped {
        let text =
            "the system clock was set during the capture, so MSPTI's times may be off for some seconds";
        notices.push(Notice::warning(NoticeKind::ClockJumped, text).with_advice("Capture again."));
    }
    // The units do not show these, so they are drawn from their time, or the window's start, to its end.
    let now = capture.clock.now();
    let window = position
        .window_start
        .zip(position.window_end)
        .unwrap_or((capture.schedule.attached_at, now));
    for notice in notices.iter_mut().filter(|notice| notice.incomplete) {
        notice.span = Some((
            notice
                .span
                .map_or(window.0, |(from, _)| from.clamp(window.0, window.1)),
            window.1,
        ));
    }

    let lost = [Source::Probes, Source::Agent].map(|source| (source, assembler.lost(source)));
    notices.extend(
        lost.iter()
            .filter(|(_, count)| *count > 0)
            .map(|&(source, count)| loss(source, count)),
    );
    notices.extend(doubts(assembler.doubts()));
    notices.extend(unsure_ends(capture));
    notices.extend(
        position
            .window_start
            .and_then(|_| missed_samples(capture.samples.missed_share(window))),
    );
    notices
        .iter_mut()
        .for_each(|notice| notice.ranks = [capture.job.rank.rank].into());
    CaptureOutcome {
        lost: lost
            .into_iter()
            .map(|(source, count)| (source.as_str().into(), count))
            .collect(),
        notices,
        overhead: capture.overhead,
        ..CaptureOutcome::default()
    }
}

fn missed_samples(share: f64) -> Option<Notice> {
    let text = format!(
        "no stacks were sampled in {} of the window, so sampled times are too low",
        percent(share)
    );
    let advice = "npu-trace could not keep up. Lower --sample-rate, or give it a core of its own.";
    (share > MAX_UNSAMPLED).then(|| Notice::note(NoticeKind::SamplesMissed, text).with_advice(advice))
}

fn has_replaced_itself(Capture { job, device, .. }: &Capture) -> bool {
    job.process.path("exe").exists() && job.process.is_alive() && !device.saw_job_exit()
}

fn cut_short(capture: &Capture, cutoff: StopReason) -> Notice {
    let (position, extent) = (capture.assembler.position(), capture.schedule.extent);
    let seconds = |time: Time| (time as f64 / 1e8).round() / 10.0;
    let (kind, cause) = match (cutoff, capture.schedule.timeout) {
        (StopReason::Interrupted, _) => (NoticeKind::Interrupted, "interrupted".into()),
        (StopReason::JobEnded, _) if has_replaced_itself(capture) => (
            NoticeKind::JobEnded,
            "the job replaced itself with another program (exec)".into(),
        ),
        (StopReason::JobEnded, _) => (NoticeKind::JobEnded, "the job ended".into()),
        (StopReason::LeftBehind, _) => (
            NoticeKind::LeftBehind,
            "it made no step while the other ranks finished".into(),
        ),
        (StopReason::AgentGone, _) => (NoticeKind::AgentGone, "the agent hung up".into()),
        (StopReason::PythonFailed, _) => (
            NoticeKind::NoPythonData,
            capture
                .python
                .failure
                .iter()
                .map(|failure| failure.text.as_str())
                .collect(),
        ),
        (StopReason::OutputFull, _) => (NoticeKind::OutputFull, "the output could take no more".into()),
        (StopReason::TimedOut, Some(timeout)) => (
            NoticeKind::TimedOut,
            format!("timed out after {} s", seconds(timeout)),
        ),
        (StopReason::TimedOut, None) => (
            NoticeKind::TimedOut,
            format!("no step ended for {} s", seconds(DEFAULT_PATIENCE)),
        ),
    };
    let progress = match (position.window_start.zip(position.window_end), extent.length) {
        (None, _) if position.steps_ended == 0 => "before any step had ended".into(),
        (None, _) => format!(
            "in step {}, before step {}",
            position.steps_ended, extent.first_step
        ),
        (Some(_), WindowLength::Steps(count)) => {
            format!(
                "with {} of {} recorded whole",
                position.steps_ended - extent.first_step,
                counted(count as usize, "step")
            )
        }
        (Some((start, end)), WindowLength::WHOLE_JOB) => format!("with {} s recorded", seconds(end - start)),
        (Some((start, end)), WindowLength::Time(length)) => {
            format!("with {} of {} s recorded", seconds(end - start), seconds(length))
        }
    };
    let notice = Notice::warning(kind, format!("{cause}, {progress}"));
    match capture
        .python
        .marker
        .strip_prefix("py:")
        .filter(|_| cutoff == StopReason::TimedOut && position.last_step_end.is_none())
    {
        Some(function) => notice.with_advice(format!(
            "No call of {function} was seen. Name a function that it calls."
        )),
        None => notice,
    }
}

fn late_start(capture: &Capture, start: Time) -> Option<Notice> {
    let extent = capture.schedule.extent;
    if capture.schedule.armed_at.is_none_or(|armed_at| armed_at > start) {
        let text = format!(
            "step {} began before everything was armed, so the window's start is missing",
            extent.first_step
        );
        Some(
            Notice::warning(NoticeKind::ArmedLate, text)
                .with_advice("Choose a later --start-step, or none for the next whole step."),
        )
    } else if capture.schedule.start == Start::AfterBirth {
        let text =
            "the process was found only after it had opened its device, so its first steps may be missing";
        let advice = "It does not call aclrtSetDevice by name, or LD_PRELOAD was dropped on the way to it.";
        Some(Notice::warning(NoticeKind::ArmedLate, text).with_advice(advice))
    } else if capture
        .schedule
        .start_time
        .is_some_and(|time| capture.schedule.origin > Some(time))
    {
        let text = "the time to start at had come before everything was armed";
        Some(
            Notice::warning(NoticeKind::ArmedLate, text)
                .with_advice("Choose a time that is a few seconds further ahead."),
        )
    } else if capture.schedule.start == Start::AtBirth {
        None
    } else if extent.first_step == 0 && matches!(extent.length, WindowLength::Steps(_)) {
        let text = "step 0 was under way at the attach, so its start is missing";
        Some(
            Notice::warning(NoticeKind::ArmedLate, text)
                .with_advice("Leave out --start-step for the next whole step."),
        )
    } else {
        None
    }
}

fn loss(source: Source, count: u64) -> Notice {
    let (text, advice) = match source {
        Source::Probes => (
            format!("{count} probe events were dropped, so calls are missing and steps may be miscounted"),
            "Use a lower --level, or give npu-trace a core of its own.",
        ),
        Source::Agent => (
            format!("{count} of MSPTI's records were dropped"),
            "Give npu-trace a core of its own.",
        ),
    };
    Notice::warning(NoticeKind::EventsLost, text).with_advice(advice)
}

fn unsure_ends(capture: &Capture) -> Option<Notice> {
    let steps = Some(capture.assembler.unsure_steps()).filter(|steps| !steps.is_empty())?;
    let text = format!(
        "in {}, kernels that the framework's queue launched late may be counted in the step after their own",
        shorten(&steps.labelled("step"), 60)
    );
    let notice = Notice::warning(NoticeKind::StepEndsUnsure, text);
    Some(match capture.following {
        Following::OverBudget => notice
            .with_advice("Raise --overhead-budget, so that every operator is followed through that queue."),
        Following::Over => notice.with_advice("--level 1 follows every operator through that queue."),
        // No option would settle it.
        Following::Off | Following::On(_) => Notice {
            incomplete: false,
            ..notice
        },
    })
}

fn doubts(doubts: MissingCounts) -> Vec<Notice> {
    let MissingCounts {
        launches,
        missing_kernels,
        missing_collectives,
        empty_replays,
        mislabelled,
        unlinked,
        unnamed,
        early,
    } = doubts;
    let missing = missing_kernels + missing_collectives;
    let unanswered = if missing == launches {
        Notice::warning(
            NoticeKind::NoDeviceData,
            format!("{launches} launches were seen, but no kernels: the device's data is missing"),
        )
        .with_advice("Another profiler may hold this device's channel, or MSPTI may not know this chip.")
    } else {
        let text = format!(
            "of {launches} launches, {missing_kernels} kernels and {missing_collectives} collectives have no device record"
        );
        Notice::warning(NoticeKind::DeviceRecordsMissing, text)
            .with_advice("They had not run by the end, or MSPTI lost them.")
    };
    let all = [
        (missing, unanswered),
        (
            empty_replays,
            Notice::warning(
                NoticeKind::GraphKernelsMissing,
                format!("{empty_replays} graph replays show no kernels"),
            ),
        ),
        (
            mislabelled,
            Notice::warning(
                NoticeKind::KernelsUnidentified,
                format!("{mislabelled} kernels have their times but not their names"),
            )
            .with_advice("MSPTI confused them with launches that an earlier capture left behind."),
        ),
        (
            unlinked,
            Notice::note(
                NoticeKind::KernelsUnlinked,
                format!("{unlinked} kernels have no launch, and were put in a step by time"),
            ),
        ),
        (
            unnamed,
            Notice::note(NoticeKind::KernelsUnnamed, format!("{unnamed} kernels have no name, and count as computing")).with_advice(
                "CANN names no AI CPU kernel that is launched without a handle, and tells the other names only to the first \
                 profiler that a process runs. With BPF, --level 1 names them by their operators, except in a graph.",
            ),
        ),
        (
            early,
            Notice::note(
                NoticeKind::KernelsEarly,
                format!("{early} kernels seem to start before their launch, and are drawn just after it"),
            ),
        ),
    ];
    all.into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(_, notice)| notice)
        .collect()
}
