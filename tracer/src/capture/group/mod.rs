//! Opens the same window on all ranks of a job, and stops waiting for a rank that ends no step.
//!
//! The group sees only the events of the ranks' captures, so those may be on any host.

mod roles;
#[cfg(test)]
mod tests;
mod window_coordinator;

use anyhow::{Result, bail};
use tracer_analysis::align::aligned_by_time_notice;
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, Rank, SECOND, Time};

use self::roles::Member;
use self::window_coordinator::WindowCoordinator;
use super::assemble::WindowLength;
use super::channel::{CaptureCommand, CaptureEvent, CapturePhase, CaptureStatus, StopReason};

/// Once most ranks have finished, how long a rank that ends no step is waited for. `tensors` uses it too.
pub fn stalled_rank_timeout(step_time: Time) -> Time {
    10 * SECOND + 5 * step_time
}

/// A server's default window ends after this long if no rank has had a request.
const IDLE_WINDOW: Time = SECOND;

/// The user's side of a capture.
pub trait CaptureObserver {
    /// Called many times a second.
    fn progress(&mut self, group: &CaptureGroup);
    /// Called once for each notice of each rank.
    fn notice(&mut self, notice: &Notice);
    /// How often the user has asked to stop.
    fn interruptions(&self) -> usize;
}

/// How the ranks of a group come to record the same steps.
#[derive(Clone, Copy)]
pub enum WindowRule {
    /// They need not. Each window opens and ends by itself, however long that takes.
    Independent,
    /// Each rank knows the job's own step count, and opens its window by that.
    ByJobStep,
    /// The windows are held until the ranks' steps are aligned. Their times may be off by `clock_error`.
    Agreed { clock_error: Time },
}

/// The captures of a job's ranks.
pub struct CaptureGroup {
    pub ranks: Vec<RankHandle>,
    coordinator: Option<WindowCoordinator>,
    gives_up_on_stalled_ranks: bool,
    /// How many of the user's interruptions have been passed on.
    stops_sent: usize,
    /// When most ranks had recorded their windows.
    most_finished_at: Option<Time>,
    /// What the ranks that follow were last told.
    told_followers: Option<CaptureCommand>,
}

/// What the group knows of one rank's capture, and its way to command it.
pub struct RankHandle {
    pub rank: Rank,
    /// The newest. It is `None` while the capture attaches.
    pub status: Option<CaptureStatus>,
    pub outcome: Option<RankOutcome>,
    /// How it ends makes no difference to the result.
    pub is_ignored: bool,
    /// It records for as long as the other ranks do, and has no window of its own.
    pub follows: bool,
    notices: Vec<Notice>,
    send: Box<dyn Fn(CaptureCommand)>,
}

/// How one rank's capture ended.
pub enum RankOutcome {
    Failed(Diagnostic),
    /// With the reason, if it stopped before the end of its window.
    Ended(CaptureOutcome, Option<StopReason>),
}

impl RankHandle {
    pub fn send(&self, command: CaptureCommand) {
        (self.send)(command);
    }

    /// Whether it recorded its whole window.
    pub fn has_finished(&self) -> bool {
        matches!(self.outcome, Some(RankOutcome::Ended(_, None)))
    }

    fn phase(&self) -> Option<CapturePhase> {
        self.status.as_ref().map(|status| status.phase)
    }

    fn has_failed_before_window(&self) -> bool {
        let has_failed = matches!(self.outcome, Some(RankOutcome::Failed(_)));
        self.status.as_ref().is_none_or(|status| {
            has_failed && status.phase > CapturePhase::Recording && status.position.window_start.is_none()
        })
    }
}

impl CaptureGroup {
    pub fn new(rule: WindowRule) -> Self {
        let coordinator = match rule {
            WindowRule::Agreed { clock_error } => Some(WindowCoordinator::new(clock_error)),
            WindowRule::Independent | WindowRule::ByJobStep => None,
        };
        Self {
            ranks: Vec::new(),
            coordinator,
            gives_up_on_stalled_ranks: !matches!(rule, WindowRule::Independent),
            stops_sent: 0,
            most_finished_at: None,
            told_followers: None,
        }
    }

    /// Adds a rank, whose events must come with its index in [`Self::ranks`].
    pub fn add(&mut self, rank: Rank, send: impl Fn(CaptureCommand) + 'static) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.add_rank();
        }
        self.ranks.push(RankHandle {
            rank,
            status: None,
            outcome: None,
            is_ignored: false,
            follows: false,
            notices: Vec::new(),
            send: Box::new(send),
        });
    }

    /// Makes the rank at this index follow the others.
    pub fn make_follower(&mut self, index: usize) {
        self.ranks[index].follows = true;
        self.told_followers = None;
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.leave_out(index);
        }
    }

    pub fn is_over(&self) -> bool {
        self.ranks.iter().all(|handle| handle.outcome.is_some())
    }

    pub fn send_to_all(&self, command: CaptureCommand) {
        for handle in &self.ranks {
            handle.send(command);
        }
    }

    /// Takes in one event. Events of a rank that has ended are ignored.
    pub fn on_event(
        &mut self,
        index: usize,
        event: CaptureEvent,
        now: Time,
        observer: &mut dyn CaptureObserver,
    ) {
        let is_alone = self.ranks.len() == 1;
        let handle = &mut self.ranks[index];
        if handle.outcome.is_some() {
            return;
        }
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.on_event(index, &event, now);
        }
        let phase_before = handle.phase();
        let notices_before = handle.notices.len();
        match event {
            CaptureEvent::Status(status) => handle.status = Some(status),
            CaptureEvent::SyncPoints(_) => {}
            CaptureEvent::Notice(notice) => {
                // Where it is to be drawn is known only when the capture ends.
                handle
                    .notices
                    .push(Notice { span: None, ..notice }.for_ranks([handle.rank.rank]));
            }
            CaptureEvent::Failed(error) => {
                // The failure of the only rank is the command's own error.
                if !is_alone {
                    let notice = Notice::warning(NoticeKind::RankFailed, error.clone());
                    handle.notices.push(notice.for_ranks([handle.rank.rank]));
                }
                handle.outcome = Some(RankOutcome::Failed(error));
            }
            CaptureEvent::Ended(outcome, stop_reason) => {
                handle
                    .notices
                    .extend(outcome.notices.iter().skip(notices_before).cloned());
                handle.outcome = Some(RankOutcome::Ended(outcome, stop_reason));
            }
        }
        if !handle.is_ignored {
            for notice in &handle.notices[notices_before..] {
                observer.notice(notice);
            }
        }
        // The log of a single rank shows every phase, however short.
        if is_alone && handle.phase() != phase_before {
            observer.progress(self);
        }
    }

    /// Sends the commands that are due, and shows the progress. Call it every few milliseconds.
    pub fn tick(&mut self, now: Time, observer: &mut dyn CaptureObserver) {
        let is_interrupted = observer.interruptions() > self.stops_sent;
        let is_idle = self.has_seen_enough_idleness();
        if roles::has_policy(&self.members()) {
            self.open_after_update();
        } else if let Some(coordinator) = &mut self.coordinator {
            for (index, command) in coordinator.decide(now, is_interrupted || is_idle) {
                self.ranks[index].send(command);
            }
        }
        self.lead_followers();
        if is_idle {
            self.send_to_all(CaptureCommand::EndIdle);
        }
        if self.gives_up_on_stalled_ranks {
            self.give_up_on_stalled_ranks(now);
        }
        if is_interrupted {
            self.stops_sent += 1;
            self.send_to_all(CaptureCommand::Stop);
        }
        observer.progress(self);
    }

    fn members(&self) -> Vec<Member<'_>> {
        let members = self.ranks.iter().map(|handle| Member {
            status: handle.status.as_ref(),
            has_ended: handle.outcome.is_some(),
            follows: handle.follows,
        });
        members.collect()
    }

    /// Takes the coordinator's place in a job of reinforcement learning.
    fn open_after_update(&mut self) {
        let Some(coordinator) = &self.coordinator else {
            return;
        };
        let Some(opening) = roles::opening(&self.members(), coordinator.clock_error()) else {
            return;
        };
        self.coordinator = None;
        for index in 0..self.ranks.len() {
            if opening.leaders.contains(&index) {
                self.ranks[index].send(opening.command);
            } else {
                self.make_follower(index);
            }
        }
    }

    fn lead_followers(&mut self) {
        if !self.ranks.iter().any(|handle| handle.follows) {
            return;
        }
        let command = roles::command_for_followers(&self.members());
        if self.told_followers.replace(command) != Some(command) {
            for follower in self.ranks.iter().filter(|handle| handle.follows) {
                follower.send(command);
            }
        }
    }

    /// Whether the job is a server that has had no request since the attach.
    pub fn is_idle_server(&self) -> bool {
        let is_idle = |handle: &RankHandle| handle.status.as_ref().is_some_and(CaptureStatus::is_idle);
        !self.ranks.is_empty() && self.ranks.iter().all(is_idle)
    }

    fn has_seen_enough_idleness(&self) -> bool {
        let may_end = |status: &CaptureStatus| {
            status.engine.is_some_and(|engine| engine.has_default_window)
                && status.window.length != WindowLength::WHOLE_JOB
                && status
                    .origin
                    .is_some_and(|origin| status.now - origin > IDLE_WINDOW)
        };
        self.is_idle_server() && self.ranks.iter().flat_map(|handle| &handle.status).all(may_end)
    }

    fn give_up_on_stalled_ranks(&mut self, now: Time) {
        let finished: Vec<&RankHandle> = self.ranks.iter().filter(|handle| handle.has_finished()).collect();
        if 2 * finished.len() < self.ranks.len() {
            return;
        }
        let since = *self.most_finished_at.get_or_insert(now);
        let step_times = finished
            .iter()
            .filter_map(|handle| handle.status.as_ref()?.position.step_time);
        let timeout = stalled_rank_timeout(step_times.max().unwrap_or(0));
        for handle in self.ranks.iter().filter(|handle| handle.outcome.is_none()) {
            let Some(status) = &handle.status else { continue };
            let quiet_since = status.position.last_step_end.unwrap_or(since).max(since);
            if !status.window.is_by_time() && now - quiet_since > timeout {
                handle.send(CaptureCommand::GiveUp);
            }
        }
    }

    /// It is an error if every rank failed before its window opened.
    pub fn check_any_traced(&self) -> Result<()> {
        let counted: Vec<&RankHandle> = self.ranks.iter().filter(|handle| !handle.is_ignored).collect();
        let Some(first) = counted.first() else {
            return Ok(());
        };
        let Some(RankOutcome::Failed(error)) = &first.outcome else {
            return Ok(());
        };
        if !counted.iter().all(|handle| handle.has_failed_before_window()) {
            return Ok(());
        }
        if counted.len() == 1 {
            bail!(error.clone());
        }
        bail!(
            error
                .clone()
                .prefixed(format!("no rank could be traced; rank {}", first.rank.rank))
        )
    }

    /// The outcomes of the ranks at these indices, put together.
    pub fn outcome_of(&self, indices: impl IntoIterator<Item = usize>) -> CaptureOutcome {
        let mut all = CaptureOutcome::default();
        for handle in indices.into_iter().map(|index| &self.ranks[index]) {
            match &handle.outcome {
                _ if handle.is_ignored => {}
                Some(RankOutcome::Ended(outcome, _)) => all.merge(outcome.clone()),
                _ => all.merge(CaptureOutcome {
                    notices: handle.notices.clone(),
                    ..Default::default()
                }),
            }
        }
        all
    }

    /// Says so if nothing surer than time aligned the ranks' steps.
    pub fn alignment_notice(&self) -> Option<Notice> {
        let mut statuses = self.ranks.iter().flat_map(|handle| &handle.status);
        // The report on a server relies on the times of its steps, and not on their numbers.
        let has_steps = statuses.any(|status| status.position.steps_ended > 0 && status.engine.is_none());
        (has_steps && self.coordinator.as_ref()?.is_aligned_by_time).then(aligned_by_time_notice)
    }
}
