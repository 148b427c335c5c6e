//! Continuous monitoring of one host: a capture for each rank that never ends, folded into intervals and kept for the
//! flight recorder. docs/monitoring.md says what users see.

mod dump;
mod flight;
mod handover;
mod meter;
mod rank;
mod request;
mod settings;
mod trainer_watcher;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracer_analysis::analysis::{self, RankSummary};
use tracer_analysis::model::metrics::{Interval, MonitorMessage};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Rank, SECOND, StepData, Time};

use self::flight::FlightRecorder;
use self::handover::Address;
use self::rank::MonitoredRank;
pub use self::settings::{
    FlightRecorderSettings, LiveSettings, MonitorCommand, MonitorSettings, SlowStepRule, TrainerFilter,
};
use self::trainer_watcher::TrainerWatcher;
use crate::capture::CaptureEvent;
use crate::os::Clock;
use crate::target::{Process, Trainer, identity};

const TURN: Duration = Duration::from_millis(100);
const LOOKOUT_INTERVAL: Duration = Duration::from_secs(2);
/// With this many events waiting the captures wait too, and their sources drop and count.
const MAX_EVENTS: usize = 256;
const LONGEST_RENEWAL_PAUSE: Time = 600 * SECOND;
/// What a capture says at its end that is no news of a monitor, or that the units have shown already.
const UNTOLD: [NoticeKind; 6] = [
    NoticeKind::Interrupted,
    NoticeKind::JobEnded,
    NoticeKind::DeviceRecordsMissing,
    NoticeKind::NoDeviceData,
    NoticeKind::KernelsUnlinked,
    NoticeKind::KernelsEarly,
];

enum Event {
    /// With what its first unit has shown of it.
    Rank(u64, Rank),
    Unit(Address, StepData),
    Report(Address, CaptureEvent),
    /// `None` once no more can come.
    Found(Option<Vec<Trainer>>),
    Dumped(MonitorMessage),
}

struct Monitor<'a> {
    settings: MonitorSettings,
    emit: &'a mut dyn FnMut(MonitorMessage),
    clock: Clock,
    events: SyncSender<Event>,
    members: BTreeMap<u64, MonitoredRank>,
    members_so_far: u64,
    recorder: FlightRecorder,
    interval_start: Time,
    is_stopping: bool,
    expects_more: bool,
}

/// Returns when it has been told to stop, its time is over, or the processes that it was given have ended.
/// `emit` must never wait.
fn run(
    settings: MonitorSettings,
    commands: &Receiver<MonitorCommand>,
    emit: &mut dyn FnMut(MonitorMessage),
) -> Result<()> {
    let ((events, inbox), clock) = (mpsc::sync_channel(MAX_EVENTS), Clock::start());
    let (mut lookout, found) = (TrainerWatcher::new(settings.filter.clone()), events.clone());
    thread::Builder::new().name("lookout".into()).spawn(move || {
        while found.send(Event::Found(lookout.newcomers())).is_ok() {
            thread::sleep(LOOKOUT_INTERVAL);
        }
    })?;
    let end = settings
        .duration
        .map_or(Time::MAX, |duration| clock.now() + duration);
    let mut monitor = Monitor {
        recorder: FlightRecorder::new(settings.flight_recorder.clone()),
        settings,
        emit,
        clock,
        events,
        members: BTreeMap::new(),
        members_so_far: 0,
        interval_start: clock.now(),
        is_stopping: false,
        expects_more: true,
    };
    monitor.admit(monitor.settings.filter.trainers.clone());
    while !monitor.is_over() {
        // Taking events in batches wakes this thread less often.
        let mut count = 0;
        for event in inbox.try_iter().take(4 * MAX_EVENTS) {
            monitor.hear(event);
            count += 1;
        }
        match commands.recv_timeout(if count < MAX_EVENTS / 8 {
            TURN
        } else {
            Duration::ZERO
        }) {
            Ok(MonitorCommand::Tune(tuning)) => monitor.tune(tuning),
            Ok(MonitorCommand::Dump) => monitor.dump(),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Ok(MonitorCommand::Stop) => monitor.is_stopping = true,
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                monitor.is_stopping = true;
                thread::sleep(TURN);
            }
        }
        monitor.is_stopping |= clock.now() >= end;
        monitor.turn(clock.now());
    }
    Ok(())
}

impl Monitor<'_> {
    fn is_over(&self) -> bool {
        self.members.is_empty() && self.recorder.is_idle() && (self.is_stopping || !self.expects_more)
    }

    fn admit(&mut self, trainers: Vec<Trainer>) {
        for trainer in trainers.into_iter().filter(|_| !self.is_stopping) {
            self.members_so_far += 1;
            self.members
                .insert(self.members_so_far, MonitoredRank::new(trainer));
        }
    }

    fn tune(&mut self, tuning: LiveSettings) {
        if (&tuning.kinds, &tuning.filter) != (&self.settings.live.kinds, &self.settings.live.filter) {
            self.close_interval(self.clock.now());
        }
        if tuning.kinds != self.settings.live.kinds {
            self.members
                .values_mut()
                .filter(|it| !it.relay.is_over())
                .for_each(|it| it.renewal.0 = Some(0));
        }
        self.settings.live = tuning;
    }

    fn dump(&mut self) {
        self.recorder.demand(&self.members);
        if self.members.is_empty() {
            (self.emit)(MonitorMessage::Notice(Notice::note(
                NoticeKind::NothingToDump,
                "no trainer is running, so there is nothing to dump",
            )));
        }
    }

    fn hear(&mut self, event: Event) {
        match event {
            Event::Found(Some(trainers)) => self.admit(trainers),
            Event::Found(None) => self.expects_more = false,
            Event::Dumped(message) => {
                self.recorder.written();
                (self.emit)(message);
            }
            Event::Rank(id, rank) => {
                if let Some(member) = self.members.get_mut(&id).filter(|it| it.joined_at.is_none()) {
                    (member.who.rank, member.who.device) = (rank.rank, rank.device);
                    member.trainer.rank = Rank {
                        has_own_steps: false,
                        ..rank
                    };
                    member.joined_at = Some(self.clock.now());
                    (self.emit)(MonitorMessage::Joined(member.who.clone()));
                }
            }
            Event::Unit((id, leg), unit) => {
                let units = self
                    .members
                    .get_mut(&id)
                    .map(|member| member.relay.take(leg, unit));
                units.into_iter().flatten().for_each(|unit| self.take(id, unit));
            }
            Event::Report(address, report) => self.report(address, report),
        }
    }

    fn report(&mut self, (id, leg): Address, report: CaptureEvent) {
        let Some(member) = self.members.get_mut(&id) else {
            return;
        };
        let (is_last, rank) = (report.is_last(), member.who.rank);
        let notices = match report {
            CaptureEvent::Status(status) => {
                member.last_step_end = member.last_step_end.max(status.position.last_step_end);
                Vec::new()
            }
            CaptureEvent::SyncPoints(_) => Vec::new(),
            CaptureEvent::Notice(notice) => vec![notice],
            CaptureEvent::Failed(_) if !Process::open(member.who.pid).is_ok_and(|it| it.is_alive()) => {
                Vec::new()
            }
            CaptureEvent::Failed(error) => vec![Notice::warning(NoticeKind::RankFailed, error)],
            CaptureEvent::Ended(ending, _) => ending
                .notices
                .into_iter()
                .filter(|it| !UNTOLD.contains(&it.kind))
                .collect(),
        };
        member.is_mspti_barred |= notices.iter().any(|it| it.kind == NoticeKind::MsptiBacklogFull);
        for notice in notices.into_iter() {
            (self.emit)(MonitorMessage::Notice(
                Notice { span: None, ..notice }.for_ranks([rank]),
            ));
        }
        if is_last {
            let units = member.relay.end(leg);
            member.renewal.0.take_if(|_| member.relay.is_over());
            units.into_iter().for_each(|unit| self.take(id, unit));
        }
    }

    fn take(&mut self, id: u64, mut unit: StepData) {
        let (now, ranks) = (self.clock.now(), self.members.len());
        let Some(job) = self.members.get(&id).map(|it| &it.trainer.job) else {
            return;
        };
        let sibling = self
            .members
            .values()
            .filter(|it| it.trainer.job == *job)
            .filter_map(MonitoredRank::landmark)
            .max();
        let Some(member) = self.members.get_mut(&id) else {
            return;
        };
        let (step_time, mut records) = (member.count(&mut unit, sibling), Vec::new());
        let wanted = self.settings.wants_records.then_some(&mut records);
        if member.meter.add(&unit, step_time, &self.settings.live, wanted) > 0 && !unit.partial {
            let notice = Notice::warning(
                NoticeKind::DeviceRecordsMissing,
                "records are missing, so some figures are too low or unknown",
            );
            (self.emit)(MonitorMessage::Notice(
                notice
                    .with_advice("Each interval counts them.")
                    .for_ranks([member.who.rank]),
            ));
        }
        if !records.is_empty() {
            (self.emit)(MonitorMessage::Records(member.who.clone(), records));
        }
        // Another profiler may have had the device, or we may have been stopped for too long.
        let lacks_device =
            unit.device.is_none() && !unit.partial && member.trainer.rank.versions.contains_key("CANN");
        let wants_device = self.settings.wants_device_work() && !member.is_mspti_barred;
        match &mut member.renewal {
            (at @ None, pause) if lacks_device && wants_device && !member.relay.is_changing() => {
                (*at, *pause) = (Some(now + *pause), LONGEST_RENEWAL_PAUSE.min(2 * *pause));
            }
            (at @ Some(1..), _) if unit.device.is_some() => *at = None,
            _ => {}
        }
        let (steps, since, slices) = self.recorder.allowance(ranks);
        member.keep(unit, steps, since, slices);
        step_time
            .into_iter()
            .for_each(|time| self.recorder.step_ended(member, time, now));
    }

    fn turn(&mut self, now: Time) {
        for (id, member) in &mut self.members {
            if self.is_stopping {
                member.renewal.0 = None;
                member.relay.stop();
            } else if member
                .renewal
                .0
                .take_if(|at| *at <= now && !member.relay.is_changing())
                .is_some()
                && let Err(error) =
                    member
                        .relay
                        .start(*id, &member.trainer, &self.settings.options(), &self.events)
            {
                (self.emit)(MonitorMessage::Notice(
                    Notice::warning(NoticeKind::RankFailed, Diagnostic::of(&error))
                        .for_ranks([member.who.rank]),
                ));
            }
        }
        if !self.is_stopping {
            self.recorder.look_for_hangs(&self.members, now);
        }
        self.recorder
            .advance(&self.members, now, &self.events)
            .into_iter()
            .for_each(&mut self.emit);

        // A job's ranks end at about the same time, and leave together, with a last interval.
        let is_gone =
            |it: &MonitoredRank| it.relay.is_over() && it.renewal.0.is_none() && !self.recorder.needs(it);
        let gone: Vec<u64> = self
            .members
            .iter()
            .filter(|(_, it)| is_gone(it))
            .map(|(id, _)| *id)
            .collect();
        let is_due = now - self.interval_start >= self.settings.live.interval && !self.is_stopping;
        if is_due || (!gone.is_empty() && gone.len() == self.members.len()) {
            self.close_interval(now);
            let left = gone
                .iter()
                .filter_map(|id| self.members.remove(id))
                .filter(|it| it.joined_at.is_some());
            left.for_each(|member| (self.emit)(MonitorMessage::Left(member.who)));
        }
    }

    fn close_interval(&mut self, now: Time) {
        let mut members: Vec<&mut MonitoredRank> = self
            .members
            .values_mut()
            .filter(|it| it.joined_at.is_some())
            .collect();
        members.sort_by(|a, b| a.who.cmp(&b.who));
        let mut ranks = Vec::new();
        for job in members.chunk_by_mut(|a, b| a.trainer.job == b.trainer.job) {
            // Their intervals do not hold quite the same steps, so they are compared by their means.
            let summary = |it: &mut &mut MonitoredRank| RankSummary {
                rank: Rank {
                    has_own_steps: true,
                    ..it.trainer.rank.clone()
                },
                summary: std::mem::take(&mut it.meter.summary),
            };
            let findings = analysis::Report::of(&job.iter_mut().map(summary).collect::<Vec<_>>()).findings;
            for member in job {
                let mut figures =
                    std::mem::take(&mut member.meter).figures(member.who.clone(), &self.settings.live);
                let finding = findings
                    .iter()
                    .find(|it| it.cause.is_some() && it.ranks.contains(&member.who.rank));
                figures.straggler = finding.map(|it| it.text.clone());
                (figures.step, figures.last_step_end_ns) =
                    (member.landmark().map(|it| it.0), member.last_step_end);
                ranks.push(figures);
            }
        }
        let host = self
            .settings
            .filter
            .host
            .clone()
            .unwrap_or_else(identity::host_name);
        let start_ns = std::mem::replace(&mut self.interval_start, now);
        (self.emit)(MonitorMessage::Interval(Interval {
            host,
            start_ns,
            end_ns: now,
            ranks,
        }));
    }
}
