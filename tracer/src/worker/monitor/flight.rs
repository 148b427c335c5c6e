//! The flight recorder: when to dump, and what.

use std::collections::BTreeMap;
use std::sync::mpsc::SyncSender;
use std::thread;

use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{Notice, NoticeKind, SECOND, Time, quantity};

use super::dump::{Reason, Subject};
use super::rank::MonitoredRank;
use super::{Event, FlightRecorderSettings, SlowStepRule};
use crate::target::jobs::JobKey;

/// For all ranks together. One takes about 150 bytes.
const MAX_SLICES: usize = 500_000;
/// How long the other ranks' records of a slow step are waited for, besides as long again as it took.
const PATIENCE: Time = 5 * SECOND;

pub struct FlightRecorder {
    settings: FlightRecorderSettings,
    /// Dumps that have been decided on. One is written at a time.
    pending: Vec<Pending>,
    is_writing: bool,
    /// When each job was last dumped for a reason.
    last: Vec<(JobKey, Reason, Time)>,
    /// The jobs that have been dumped as hung, and still stand.
    hung: Vec<JobKey>,
}

struct Pending {
    job: JobKey,
    reason: Reason,
    text: String,
    /// The last step to be in it, and by when the ranks should have given that.
    step: Option<(u64, Time)>,
    /// Nothing from then on is forgotten.
    since: Time,
    /// Of a slow step: its start and end, and by how much it was longer than usual.
    excess: Option<((Time, Time), Time)>,
}

/// Whether evaluating or saving is most of what made a step slow.
fn is_explained(member: &MonitoredRank, step: (Time, Time), excess: Time) -> bool {
    member.interludes(step) > excess / 2
}

impl FlightRecorder {
    pub fn new(settings: FlightRecorderSettings) -> Self {
        Self {
            settings,
            pending: Vec::new(),
            is_writing: false,
            last: Vec::new(),
            hung: Vec::new(),
        }
    }

    /// The steps, the time from which and the slices that each of so many ranks should keep.
    pub fn allowance(&self, ranks: usize) -> (usize, Time, usize) {
        let since = self.pending.iter().map(|it| it.since).min().unwrap_or(Time::MAX);
        (self.settings.keep_steps, since, MAX_SLICES / ranks.max(1))
    }

    pub fn step_ended(&mut self, member: &MonitoredRank, time: Time, now: Time) {
        let (Some(slowness), Some((step, end))) = (self.settings.slow_step, member.step) else {
            return;
        };
        let usual = member.usual_step();
        let is_slow = match slowness {
            SlowStepRule::TimesTheMedian(factor) => {
                usual.is_some_and(|usual| time as f64 > factor * usual as f64)
            }
            SlowStepRule::LongerThan(limit) => time > limit,
        };
        let excess = time - usual.unwrap_or(0);
        if is_slow
            && !is_explained(member, (end - time, end), excess)
            && self.is_due(&member.trainer.job, Reason::SlowStep, now)
        {
            let against = usual
                .map(|it| format!(" (median {})", quantity::time(it)))
                .unwrap_or_default();
            let earlier = (self.settings.keep_steps as Time + 1) * usual.unwrap_or(time);
            self.pending.push(Pending {
                job: member.trainer.job.clone(),
                reason: Reason::SlowStep,
                text: format!(
                    "step {step} took {} on rank {}{against}",
                    quantity::time(time),
                    member.who.rank
                ),
                step: Some((step, now + PATIENCE + time)),
                since: end - time - earlier,
                excess: Some(((end - time, end), excess)),
            });
        }
    }

    pub fn demand(&mut self, members: &BTreeMap<u64, MonitoredRank>) {
        for job in members.values().map(|it| &it.trainer.job) {
            if !self
                .pending
                .iter()
                .any(|it| it.job == *job && it.reason == Reason::Demand)
            {
                let (job, text) = (job.clone(), "asked for".into());
                self.pending.push(Pending {
                    job,
                    reason: Reason::Demand,
                    text,
                    step: None,
                    since: Time::MAX,
                    excess: None,
                });
            }
        }
    }

    fn is_due(&mut self, job: &JobKey, reason: Reason, now: Time) -> bool {
        self.last.retain(|it| now - it.2 < self.settings.pause);
        let is_due = !self.last.iter().any(|it| (&it.0, it.1) == (job, reason))
            && !self
                .pending
                .iter()
                .any(|it| (&it.job, it.reason) == (job, reason));
        self.last.extend(is_due.then(|| (job.clone(), reason, now)));
        is_due
    }

    /// Once for each time that a job stands still.
    pub fn look_for_hangs(&mut self, members: &BTreeMap<u64, MonitoredRank>, now: Time) {
        let Some(limit) = self.settings.hang else { return };
        let quiet_since =
            |it: &MonitoredRank| it.last_step_end.or(it.joined_at).filter(|at| now - at > limit);
        self.hung.retain(|job| {
            members
                .values()
                .any(|it| it.trainer.job == *job && quiet_since(it).is_some())
        });
        for (member, since) in members.values().filter_map(|it| Some((it, quiet_since(it)?))) {
            let job = &member.trainer.job;
            if !self.hung.contains(job) && self.is_due(job, Reason::Hang, now) {
                self.hung.push(job.clone());
                let text = format!(
                    "no step has ended on rank {} for {} s",
                    member.who.rank,
                    (now - since) / SECOND
                );
                self.pending.push(Pending {
                    job: job.clone(),
                    reason: Reason::Hang,
                    text,
                    step: None,
                    since: Time::MAX,
                    excess: None,
                });
            }
        }
    }

    /// Starts to write the next dump that has all its steps.
    pub fn advance(
        &mut self,
        members: &BTreeMap<u64, MonitoredRank>,
        now: Time,
        events: &SyncSender<Event>,
    ) -> Option<MonitorMessage> {
        let of = |job: JobKey| members.values().filter(move |it| it.trainer.job == job);
        let is_ready = |it: &Pending| {
            let lacks = |member: &MonitoredRank, step| {
                !member.relay.is_over() && member.step.is_none_or(|it| it.0 < step)
            };
            it.step.is_none_or(|(step, deadline)| {
                now > deadline || !of(it.job.clone()).any(|it| lacks(it, step))
            })
        };
        let place = self
            .pending
            .iter()
            .position(is_ready)
            .filter(|_| !self.is_writing)?;
        let Pending {
            job,
            reason,
            text,
            step,
            excess,
            ..
        } = self.pending.remove(place);
        // One rank often saves while the others wait.
        if excess.is_some_and(|(step, excess)| of(job.clone()).any(|it| is_explained(it, step, excess))) {
            self.last.retain(|it| (&it.0, it.1) != (&job, reason));
            return None;
        }
        let units = |it: &MonitoredRank| {
            (
                it.trainer.clone(),
                it.last_steps(self.settings.keep_steps, step.map(|it| it.0)),
            )
        };
        let subject = Subject {
            reason,
            text,
            ranks: of(job).map(units).collect(),
            settings: self.settings.clone(),
        };
        let events = events.clone();
        let writer = thread::Builder::new()
            .name("dump".into())
            .spawn(move || drop(events.send(Event::Dumped(subject.write()))));
        self.is_writing = writer.is_ok();
        writer.err().map(|error| {
            MonitorMessage::Notice(Notice::warning(
                NoticeKind::DumpFailed,
                format!("no dump was written: {error}"),
            ))
        })
    }

    pub fn written(&mut self) {
        self.is_writing = false;
    }

    pub fn is_idle(&self) -> bool {
        !self.is_writing && self.pending.is_empty()
    }

    pub fn needs(&self, member: &MonitoredRank) -> bool {
        self.pending.iter().any(|it| it.job == member.trainer.job)
    }
}
