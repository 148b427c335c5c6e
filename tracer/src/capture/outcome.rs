//! Sums up a finished capture: its notices, its losses and its overhead.
//!
//! The notices that were found during the capture come first, in their order, because the group has already
//! had them.

use tracer_analysis::align::not_aligned_notice;
use tracer_analysis::model::event::LossSource;
use tracer_analysis::model::text::counted;
use tracer_analysis::model::{CaptureOutcome, Notice, NoticeKind, Time};

use super::assemble::{WindowLength, WindowSpec};
use super::channel::StopReason;
use super::context::CaptureContext;
use super::notices;
use super::options::StartMode;
use super::source_set::SourceSet;

/// A view of a capture whose sources have stopped and whose steps are all sealed.
pub struct FinishedCapture<'a> {
    pub context: &'a CaptureContext,
    pub sources: &'a SourceSet,
    pub stop_reason: Option<StopReason>,
    /// Steps were recorded whose numbers may not be those of the other ranks.
    pub has_unaligned_steps: bool,
}

/// A time in seconds, rounded to one decimal.
fn seconds(time: Time) -> f64 {
    (time as f64 / 1e8).round() / 10.0
}

impl FinishedCapture<'_> {
    pub fn outcome(&self) -> CaptureOutcome {
        let CaptureContext {
            assembler,
            schedule,
            clock,
            samples,
            job,
            ..
        } = self.context;
        let position = assembler.position();
        let window = position.window_start.zip(position.window_end);
        let (start, end) = window.unwrap_or((schedule.attached_at, clock.now()));

        let mut notices = self.context.notices.clone();
        notices.extend(self.window_notices());
        notices.extend(self.source_notices());
        // The steps do not show these problems. So each is drawn from its own time, or the window's start, to
        // the end.
        for notice in notices.iter_mut().filter(|notice| notice.incomplete) {
            let from = notice.span.map_or(start, |(from, _)| from.clamp(start, end));
            notice.span = Some((from, end));
        }

        let lost =
            [LossSource::Probes, LossSource::Agent].map(|source| (source, assembler.lost_events(source)));
        for (source, count) in lost {
            notices.extend(notices::lost_events(source, count));
        }
        notices.extend(notices::missing_records(assembler.missing_counts()));
        notices.extend(notices::unsure_step_ends(
            &assembler.unsure_steps(),
            self.sources.probes.calibration,
        ));
        if position.window_start.is_some() {
            notices.extend(notices::missed_samples(samples.missed_share((start, end))));
        }
        for notice in &mut notices {
            notice.ranks = [job.rank.rank].into();
        }
        CaptureOutcome {
            lost: lost
                .into_iter()
                .map(|(source, count)| (source.as_str().into(), count))
                .collect(),
            notices,
            overhead: self.sources.overhead,
            ..CaptureOutcome::default()
        }
    }

    /// How the window and its steps differ from what was asked for.
    fn window_notices(&self) -> Vec<Notice> {
        let assembler = &self.context.assembler;
        let mut notices = Vec::new();
        if let Some(reason) = self.stop_reason {
            notices.push(self.stopped_early(reason));
        }
        if let Some(window_start) = assembler.position().window_start {
            notices.extend(self.armed_late(window_start));
        }
        if self.context.schedule.start == StartMode::Agreed && self.has_unaligned_steps {
            let advice = "It shared no collective with them in time, and its steps did not end with theirs.";
            notices.push(not_aligned_notice().with_advice(advice));
        }
        notices.extend(assembler.hints().fallback_marker.map(notices::fallback_marker));
        notices
    }

    /// What the sources failed to deliver.
    fn source_notices(&self) -> Vec<Notice> {
        let assembler = &self.context.assembler;
        let python = &self.sources.python;
        let mut notices = Vec::new();
        if let Some(profiler) = &python.vendor_profiler {
            notices.extend(profiler.final_notice(assembler.position().window_start));
        }
        notices.extend(notices::dropped_python_events(python.dropped_events));
        if self.sources.device.is_stuck() {
            notices.push(notices::mspti_stuck());
        }
        notices.extend(notices::silent_segments(assembler.silent_segments()));
        if self.context.clock.has_jumped {
            notices.push(notices::clock_jumped());
        }
        notices
    }

    fn stopped_early(&self, reason: StopReason) -> Notice {
        let kind = match reason {
            StopReason::Interrupted => NoticeKind::Interrupted,
            StopReason::JobEnded => NoticeKind::JobEnded,
            StopReason::TimedOut => NoticeKind::TimedOut,
            StopReason::LeftBehind => NoticeKind::LeftBehind,
            StopReason::AgentGone => NoticeKind::AgentGone,
            StopReason::PythonFailed => NoticeKind::NoPythonData,
            StopReason::OutputFull => NoticeKind::OutputFull,
        };
        let notice = Notice::warning(
            kind,
            format!("{}, {}", self.describe_cause(reason), self.describe_progress()),
        );
        let saw_no_step = self.context.assembler.position().last_step_end.is_none();
        match self.sources.python.marking_function() {
            Some(function) if reason == StopReason::TimedOut && saw_no_step => notice.with_advice(format!(
                "No call of {function} was seen. Name a function that it calls."
            )),
            _ => notice,
        }
    }

    fn describe_cause(&self, reason: StopReason) -> String {
        match reason {
            StopReason::Interrupted => "interrupted".into(),
            StopReason::JobEnded if self.has_job_called_exec() => {
                "the job replaced itself with another program (exec)".into()
            }
            StopReason::JobEnded => "the job ended".into(),
            StopReason::LeftBehind => "it made no step while the other ranks finished".into(),
            StopReason::AgentGone => "the agent hung up".into(),
            StopReason::PythonFailed => self.sources.python.failure.clone().unwrap_or_default().text,
            StopReason::OutputFull => "the output could take no more".into(),
            StopReason::TimedOut => match self.context.schedule.timeout {
                Some(timeout) => format!("timed out after {} s", seconds(timeout)),
                None => format!(
                    "no step ended for {} s",
                    seconds(self.context.schedule.no_step_timeout)
                ),
            },
        }
    }

    /// Whether the process lives on, although the program that we attached to has ended.
    fn has_job_called_exec(&self) -> bool {
        let process = &self.context.job.process;
        process.path("exe").exists() && process.is_alive() && !self.sources.device.saw_job_exit()
    }

    fn describe_progress(&self) -> String {
        let position = self.context.assembler.position();
        let steps_ended = position.steps_ended;
        let WindowSpec { first_step, length } = self.context.schedule.window;
        let (Some(start), Some(end)) = (position.window_start, position.window_end) else {
            return match steps_ended {
                0 => "before any step had ended".into(),
                _ => format!("in step {steps_ended}, before step {first_step}"),
            };
        };
        match length {
            WindowLength::Steps(count) => {
                let whole_steps = steps_ended - first_step;
                format!(
                    "with {whole_steps} of {} recorded whole",
                    counted(count as usize, "step")
                )
            }
            WindowLength::WHOLE_JOB => format!("with {} s recorded", seconds(end - start)),
            WindowLength::Time(length) => {
                format!("with {} of {} s recorded", seconds(end - start), seconds(length))
            }
        }
    }

    /// Says why the start of the window is missing, if it is.
    fn armed_late(&self, window_start: Time) -> Option<Notice> {
        let schedule = &self.context.schedule;
        let WindowSpec { first_step, length } = schedule.window;
        let warning =
            |text: &str, advice: &str| Some(Notice::warning(NoticeKind::ArmedLate, text).with_advice(advice));
        if schedule.armed_at.is_none_or(|armed_at| armed_at > window_start) {
            warning(
                &format!(
                    "step {first_step} began before everything was armed, so the window's start is missing"
                ),
                "Choose a later --start-step, or none for the next whole step.",
            )
        } else if schedule.start == StartMode::AfterJobStart {
            warning(
                "the process was found only after it had opened its device, so its first steps may be missing",
                "It does not call aclrtSetDevice by name, or LD_PRELOAD was dropped on the way to it.",
            )
        } else if schedule
            .start_time
            .is_some_and(|time| schedule.origin > Some(time))
        {
            warning(
                "the time to start at had come before everything was armed",
                "Choose a time that is a few seconds further ahead.",
            )
        } else if schedule.start != StartMode::AtJobStart
            && first_step == 0
            && matches!(length, WindowLength::Steps(_))
        {
            warning(
                "step 0 was under way at the attach, so its start is missing",
                "Leave out --start-step for the next whole step.",
            )
        } else {
            None
        }
    }
}
