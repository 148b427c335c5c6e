//! Shows the progress of a capture, by the rank that is furthest behind, and tells it when the user asks to stop.

mod messages;

use std::time::{Duration, Instant};

use anyhow::Result;
use tracer_analysis::model::{MILLISECOND, Notice, Rank, SECOND, Time};

use self::messages::StepSettings;
use super::terminal;
use super::warnings::Warnings;
use crate::capture::assemble::WindowLength;
use crate::capture::group::{CaptureGroup, CaptureObserver};
use crate::capture::{CaptureOptions, CapturePhase, CaptureStatus};
use crate::commands::attach::AttachObserver;
use crate::os::signals::Interruptions;

/// The user gets advice when no step has ended for this long, unless steps are known to be longer.
const MIN_NO_STEP_TIME: Time = 3 * SECOND;
/// The same once a step has ended, while the length of a step is still unknown.
const NO_SECOND_STEP_TIME: Time = 30 * SECOND;
/// The same once the length of a step is known, as a number of steps.
const MAX_MISSED_STEPS: Time = 5;
/// The same for an actor of reinforcement learning, as a time in which it does nothing.
const NO_RL_PROGRESS_TIME: Time = 60 * SECOND;
/// The ranks' notices are collected for this long, so that equal ones are shown as one.
const NOTICE_DELAY: Duration = Duration::from_millis(500);
const REDRAW_INTERVAL: Time = 50 * MILLISECOND;

/// The observer that shows a capture on standard error.
pub struct Progress {
    pub warnings: Warnings,
    interruptions: Interruptions,
    steps: StepSettings,
    /// The terminal belongs to the job, and gets nothing but notices.
    is_quiet: bool,
    has_announced: bool,
    has_advised: bool,
    has_said_idle: bool,
    first_status_at: Option<Time>,
    last_line: Option<ProgressLine>,
    /// When the oldest notice came that has not been shown.
    notices_pending_since: Option<Instant>,
}

struct ProgressLine {
    phase: CapturePhase,
    text: String,
    shown_at: Time,
}

/// A rank whose capture has sent a status.
struct AttachedRank<'a> {
    rank: &'a Rank,
    status: &'a CaptureStatus,
    has_ended: bool,
    follows: bool,
}

impl Progress {
    pub fn new(options: &CaptureOptions) -> Self {
        Self {
            warnings: Warnings::default(),
            interruptions: Interruptions::default(),
            steps: StepSettings::of(options),
            is_quiet: false,
            has_announced: false,
            has_advised: false,
            has_said_idle: false,
            first_status_at: None,
            last_line: None,
            notices_pending_since: None,
        }
    }

    /// An observer that shows only notices, because the job writes to the same terminal.
    pub fn beside_job(options: &CaptureOptions) -> Self {
        Self {
            is_quiet: true,
            ..Self::new(options)
        }
    }

    /// From here on, Ctrl-C, SIGTERM and a SIGHUP that is not ignored finish the trace instead of ending the process.
    pub fn catch_interruptions(&self) -> Result<()> {
        Ok(self.interruptions.catch()?)
    }

    fn announce(&mut self, attached: &[AttachedRank]) {
        let ranks: Vec<&Rank> = attached.iter().map(|attached| attached.rank).collect();
        terminal::line(&messages::attached(&ranks));
        let first = &attached[0];
        if !first.status.window.is_by_time() {
            terminal::line(&self.steps.step_rule(first.rank, first.status));
        }
        self.has_announced = true;
    }

    fn show_due_notices(&mut self) {
        let Some(since) = self.notices_pending_since else {
            return;
        };
        // With one rank, no equal notice can follow.
        let is_only_rank_attached = !self.warnings.names_ranks && self.has_announced;
        if since.elapsed() <= NOTICE_DELAY && !is_only_rank_attached {
            return;
        }
        self.notices_pending_since = None;
        if self.warnings.flush() && terminal::is_live() {
            // The notices have replaced the line of progress, so it must be drawn again.
            self.last_line = None;
        }
    }

    /// How long the capture has been waiting: since the user's start time, or else since the first status.
    fn time_waited(&mut self, now: Time) -> Time {
        let first_status_at = *self.first_status_at.get_or_insert(now);
        now - self.steps.start_time.unwrap_or(first_status_at)
    }

    fn show_slowest(&mut self, slowest: &AttachedRank, attached: &[AttachedRank], waited: Time) {
        let status = slowest.status;
        let are_others_ahead = attached
            .iter()
            .any(|other| other.status.phase > status.phase && !other.follows);
        let on_rank = if are_others_ahead {
            format!(" on rank {} of {}", slowest.rank.rank, slowest.rank.host)
        } else {
            String::new()
        };

        let has_started = self.steps.start_time.is_none_or(|time| time < status.now);
        if !self.has_advised
            && has_started
            && is_waiting_for_step(status)
            && let Some(silence) = unusual_time_without_step(status, waited)
        {
            terminal::note(&format!(
                "no step has ended in the last {} s{on_rank}; still waiting\n{}",
                silence / SECOND,
                self.steps.no_step_advice(status)
            ));
            self.has_advised = true;
        }

        let mut text = self.steps.activity(status);
        let job_phase = attached.iter().filter_map(|rank| rank.status.actor?.phase).min();
        if let Some(phase) = job_phase.filter(|_| status.phase <= CapturePhase::Recording) {
            text += &format!(", now in: {}", phase.name());
        }
        if terminal::is_live() {
            text += &on_rank;
        }
        self.show_line(status.phase, text, status.now, waited);
    }

    /// A log gets a line for each phase. Within a phase, its lines become rarer the longer the wait is.
    fn show_line(&mut self, phase: CapturePhase, text: String, now: Time, waited: Time) {
        let interval = if terminal::is_live() {
            REDRAW_INTERVAL
        } else {
            SECOND.max(waited / 10)
        };
        let is_due = self
            .last_line
            .as_ref()
            .is_none_or(|last| last.phase != phase || (last.text != text && now - last.shown_at > interval));
        if is_due {
            terminal::progress(&text);
            self.last_line = Some(ProgressLine {
                phase,
                text,
                shown_at: now,
            });
        }
    }
}

impl CaptureObserver for Progress {
    fn progress(&mut self, group: &CaptureGroup) {
        let handles = || group.ranks.iter().filter(|handle| !handle.is_ignored);
        let rank_count = handles().count();
        let is_attaching = handles().any(|handle| handle.status.is_none() && handle.outcome.is_none());
        let attached: Vec<AttachedRank> = handles()
            .filter_map(|handle| {
                Some(AttachedRank {
                    rank: &handle.rank,
                    status: handle.status.as_ref()?,
                    has_ended: handle.outcome.is_some(),
                    follows: handle.follows,
                })
            })
            .collect();

        if !self.is_quiet && !self.has_announced && !is_attaching && !attached.is_empty() {
            self.announce(&attached);
        }
        self.warnings.names_ranks = rank_count > 1;
        self.show_due_notices();
        if self.is_quiet {
            return;
        }

        let Some(slowest) = slowest(&attached) else {
            return;
        };
        let now = slowest.status.now;
        let waited = self.time_waited(now);
        if !self.has_said_idle && group.is_idle_server() {
            self.has_said_idle = true;
            terminal::line("The server is idle: it has no request.");
        }
        if is_attaching {
            let text = format!("attaching: {} of {rank_count} ranks", attached.len());
            self.show_line(CapturePhase::Waiting, text, now, waited);
        } else {
            self.show_slowest(slowest, &attached, waited);
        }
    }

    fn notice(&mut self, notice: &Notice) {
        self.warnings.add(notice);
        self.notices_pending_since.get_or_insert_with(Instant::now);
    }

    fn interruptions(&self) -> usize {
        self.interruptions.count()
    }
}

impl AttachObserver for Progress {
    fn merging(&mut self) {
        terminal::progress("merging");
    }

    fn advice_not_yet_shown(&self, status: &CaptureStatus) -> String {
        if self.has_advised || status.position.step_time.is_some() {
            return String::new();
        }
        self.steps.no_step_advice(status)
    }
}

/// The rank that is furthest behind, among those that are still being captured. Ranks that only follow come last.
fn slowest<'a>(attached: &'a [AttachedRank<'a>]) -> Option<&'a AttachedRank<'a>> {
    attached.iter().filter(|rank| !rank.has_ended).min_by_key(|rank| {
        let status = rank.status;
        (
            rank.follows || status.actor.is_some_and(|actor| !actor.may_update),
            status.phase,
            status.position.steps_ended,
            status.position.last_step_end,
        )
    })
}

fn is_waiting_for_step(status: &CaptureStatus) -> bool {
    match status.phase {
        _ if status.engine.is_some_and(|engine| engine.is_waiting) => false,
        CapturePhase::Waiting => status.window.first_step > 0,
        CapturePhase::Recording => matches!(status.window.length, WindowLength::Steps(_)),
        CapturePhase::Draining | CapturePhase::Writing => false,
    }
}

/// For how long no step has ended, if that is long enough for the user to need advice.
fn unusual_time_without_step(status: &CaptureStatus, waited: Time) -> Option<Time> {
    let position = &status.position;
    if let Some(actor) = status.actor {
        return Some(status.now - actor.progressed_at).filter(|silence| *silence > NO_RL_PROGRESS_TIME);
    }
    // Optimizers that run with no backward pass keep moving the end of one endless step.
    let is_stepping = position.step_time.is_some() || status.hints.backward_passes > 0;
    let Some(last_step_end) = position.last_step_end.filter(|_| is_stepping) else {
        return (waited > MIN_NO_STEP_TIME).then_some(waited);
    };
    let limit = match position.step_time {
        Some(step_time) => MIN_NO_STEP_TIME.max(MAX_MISSED_STEPS * step_time),
        None => NO_SECOND_STEP_TIME,
    };
    let silence = status.now - last_step_end;
    (silence > limit).then_some(silence)
}
