//! The captures of a job's ranks, led together: on this host or on others, it is all the same from here.

mod conductor;
pub mod local;

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, anyhow};

use self::conductor::Conductor;
use crate::capture::{Cutoff, Order, Phase, Report, Status};
use crate::sources::Clock;
use crate::timeline::ranks::weakly_aligned;
use crate::timeline::{Ending, Notice, Rank, SECOND, Time};

const TURN: Duration = Duration::from_millis(20);
/// Once most ranks have finished, one that makes no step is waited for this long, and five of their steps.
const STRAGGLER_PATIENCE: Time = 10 * SECOND;

/// A report, with its member's place.
type Numbered = (usize, Report);

/// The user's side of a capture.
pub trait Observer {
    fn progress(&mut self, team: &Team);
    fn notice(&mut self, notice: &Notice);
    /// How often the user has asked to stop.
    fn interruptions(&self) -> usize;
}

pub struct Team {
    pub members: Vec<Member>,
    /// `None` where the ranks need not agree on a step.
    conductor: Option<Conductor>,
    reports: (Sender<Numbered>, Receiver<Numbered>),
    clock: Clock,
    stops: usize,
    /// When most ranks had recorded their windows.
    most_finished_at: Option<Time>,
}

pub struct Member {
    pub rank: Rank,
    pub status: Option<Status>,
    pub outcome: Option<Outcome>,
    /// How it ends makes no difference to the result.
    pub is_ignored: bool,
    notices: Vec<Notice>,
    order: Box<dyn Fn(Order)>,
}

pub enum Outcome {
    Failed(String),
    Ended(Ending, Option<Cutoff>),
}

impl Member {
    pub fn order(&self, order: Order) {
        (self.order)(order);
    }

    fn has_failed_early(&self) -> bool {
        let has_failed = matches!(self.outcome, Some(Outcome::Failed(_)));
        self.status
            .as_ref()
            .is_none_or(|it| has_failed && it.phase > Phase::Recording && it.position.window_start.is_none())
    }
}

impl Team {
    /// Ranks whose windows open each by itself.
    pub fn independent() -> Self {
        let (members, conductor, stops, most_finished_at) = Default::default();
        Self { members, conductor, reports: mpsc::channel(), clock: Clock::start(), stops, most_finished_at }
    }

    /// Ranks whose windows are held until they agree. Their reports' times may be off by `clock_error`.
    pub fn agreeing(clock_error: Time) -> Self {
        Self { conductor: Some(Conductor::new(clock_error)), ..Self::independent() }
    }

    /// Where members report, each under its place in [`Self::members`].
    pub fn reports(&self) -> Sender<(usize, Report)> {
        self.reports.0.clone()
    }

    pub fn add(&mut self, rank: Rank, order: impl Fn(Order) + 'static) {
        self.conductor.iter_mut().for_each(Conductor::add_member);
        let (status, outcome, is_ignored, notices) = Default::default();
        self.members.push(Member { rank, status, outcome, is_ignored, notices, order: Box::new(order) });
    }

    pub fn is_over(&self) -> bool {
        self.members.iter().all(|member| member.outcome.is_some())
    }

    pub fn run(&mut self, observer: &mut dyn Observer) {
        while !self.is_over() {
            self.turn(observer);
        }
    }

    /// Waits a moment for reports, and acts on them.
    pub fn turn(&mut self, observer: &mut dyn Observer) {
        let first = self.reports.1.recv_timeout(TURN).ok();
        let reports: Vec<Numbered> = first.into_iter().chain(self.reports.1.try_iter().take(4096)).collect();
        for (index, report) in reports {
            let phase = |team: &Self| team.members[index].status.as_ref().map(|status| status.phase);
            let before = phase(self);
            self.hear(index, report, observer);
            // A lone rank's log shows every phase, however short.
            if self.members.len() == 1 && phase(self) != before {
                observer.progress(self);
            }
        }

        let (now, is_stopping) = (self.clock.now(), observer.interruptions() > self.stops);
        if let Some(conductor) = &mut self.conductor {
            conductor
                .decide(now, is_stopping)
                .into_iter()
                .for_each(|(index, order)| self.members[index].order(order));
            self.give_up_on_stragglers(now);
        }
        if is_stopping {
            self.stops += 1;
            self.members.iter().for_each(|member| member.order(Order::Stop));
        }
        observer.progress(self);
    }

    fn hear(&mut self, index: usize, report: Report, observer: &mut dyn Observer) {
        let is_alone = self.members.len() == 1;
        let member = &mut self.members[index];
        if member.outcome.is_some() {
            return;
        }
        self.conductor.iter_mut().for_each(|conductor| conductor.hear(index, &report, self.clock.now()));
        let told = member.notices.len();
        match report {
            Report::Status(status) => member.status = Some(status),
            Report::Marks(_) => {}
            Report::Notice(notice) => {
                // Where it is to be drawn is settled only when the capture ends.
                member.notices.push(Notice { span: None, ..notice }.concerning([member.rank.rank]));
            }
            Report::Failed(error) => {
                // The only rank's failure is the command's, and is told as that.
                member.notices.extend((!is_alone).then(|| failure(member, &error)));
                member.outcome = Some(Outcome::Failed(error));
            }
            Report::Ended(ending, cutoff) => {
                member.notices.extend(ending.notices.iter().skip(told).cloned());
                member.outcome = Some(Outcome::Ended(ending, cutoff));
            }
        }
        member.notices[told..]
            .iter()
            .filter(|_| !member.is_ignored)
            .for_each(|notice| observer.notice(notice));
    }

    fn give_up_on_stragglers(&mut self, now: Time) {
        let finished =
            || self.members.iter().filter(|it| matches!(it.outcome, Some(Outcome::Ended(_, None))));
        if 2 * finished().count() < self.members.len() {
            return;
        }
        let since = *self.most_finished_at.get_or_insert(now);
        let step_time = finished().filter_map(|it| it.status.as_ref()?.position.step_time).max().unwrap_or(0);
        for member in self.members.iter().filter(|member| member.outcome.is_none()) {
            let Some(Status { position, extent, .. }) = &member.status else { continue };
            let quiet = now - position.last_step_end.unwrap_or(since).max(since);
            if !extent.is_by_time() && quiet > STRAGGLER_PATIENCE + 5 * step_time {
                member.order(Order::GiveUp);
            }
        }
    }

    /// What the members said at their ends, put together. It is an error if all failed before their windows.
    pub fn ending(&self, is_wanted: impl Fn(usize) -> bool) -> Result<Ending> {
        let mut ending = Ending::default();
        for (_, member) in
            self.members.iter().enumerate().filter(|(index, it)| !it.is_ignored && is_wanted(*index))
        {
            match &member.outcome {
                Some(Outcome::Ended(own, _)) => ending.absorb(own.clone()),
                _ => ending.absorb(Ending { notices: member.notices.clone(), ..Ending::default() }),
            }
        }
        let counted = || self.members.iter().filter(|member| !member.is_ignored);
        match counted().next().map(|member| (&member.outcome, member.rank.rank)) {
            Some((Some(Outcome::Failed(error)), rank)) if counted().all(Member::has_failed_early) => {
                Err(match counted().count() {
                    1 => anyhow!("{error}"),
                    _ => anyhow!("no rank could be traced; rank {rank}: {error}"),
                })
            }
            _ => Ok(ending),
        }
    }

    /// What concerns the members together.
    pub fn notices(&self) -> Option<Notice> {
        let has_steps =
            self.members.iter().flat_map(|it| &it.status).any(|status| status.position.steps_ended > 0);
        (has_steps && self.conductor.as_ref()?.went_by_time).then(weakly_aligned)
    }
}

fn failure(member: &Member, error: &str) -> Notice {
    Notice::of_error("rank_failed", error).concerning([member.rank.rank])
}
