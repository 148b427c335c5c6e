//! The monitor's main loop on one host. It receives events and commands, and sends messages for the exporters.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracer_analysis::analysis::memory_growth::MemoryLedger;
use tracer_analysis::model::metrics::{Interval, MonitorMessage};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Rank, StepData, Time};

use super::event::{CaptureId, MonitorEvent, RankId};
use super::flight_recorder::FlightRecorder;
use super::history::StepEnd;
use super::rank::{MonitoredRank, MonitoredRanks, has_steps_of_job, ranks_of_job};
use super::settings::{LiveSettings, MonitorCommand, MonitorSettings};
use super::{interval, trainer_watcher};
use crate::capture::CaptureEvent;
use crate::os::{Clock, threads};
use crate::target::{Process, Trainer, identity};
use crate::worker::memory_watcher::{MemoryEvent, MemoryWatcher};

/// Events are taken in batches at this interval, which wakes the thread less often than one at a time would.
const TICK: Duration = Duration::from_millis(100);
/// With this many events waiting, the captures wait too. Their sources then drop events, and count them.
const MAX_WAITING_EVENTS: usize = 256;
/// After this many events, commands and timers get their turn.
const MAX_BATCH: usize = 4 * MAX_WAITING_EVENTS;
/// After a batch of this size or more, the next is taken without a pause.
const BUSY_BATCH: usize = MAX_WAITING_EVENTS / 8;
/// The notices at the end of a capture that mean nothing for a monitor, or that its intervals have already shown.
const IGNORED_AT_END: [NoticeKind; 6] = [
    NoticeKind::Interrupted,
    NoticeKind::JobEnded,
    NoticeKind::DeviceRecordsMissing,
    NoticeKind::NoDeviceData,
    NoticeKind::KernelsUnlinked,
    NoticeKind::KernelsEarly,
];

struct HostMonitor<'a> {
    settings: MonitorSettings,
    send: &'a mut dyn FnMut(MonitorMessage),
    clock: Clock,
    /// The threads that the monitor starts get a copy of this.
    events: SyncSender<MonitorEvent>,
    ranks: MonitoredRanks,
    last_rank_id: RankId,
    recorder: FlightRecorder,
    memory_watcher: MemoryWatcher,
    interval_start: Time,
    is_stopping: bool,
    /// Whether more trainers may still be found.
    is_watching: bool,
}

/// Returns when the monitor is stopped, its duration is over, or the processes that the user named have ended.
///
/// `send` must never wait.
pub(super) fn run(
    settings: MonitorSettings,
    commands: &Receiver<MonitorCommand>,
    send: &mut dyn FnMut(MonitorMessage),
) -> Result<()> {
    let (event_sender, events) = mpsc::sync_channel(MAX_WAITING_EVENTS);
    let clock = Clock::start();
    trainer_watcher::start(settings.filter.clone(), event_sender.clone())?;
    let end = settings
        .duration
        .map_or(Time::MAX, |duration| clock.now() + duration);
    let memory_events = event_sender.clone();
    let on_memory = move |event| {
        let _ = memory_events.send(match event {
            MemoryEvent::Read { id, memory, .. } => MonitorEvent::MemoryRead(id, memory),
            MemoryEvent::Notice(notice) => MonitorEvent::Notice(notice),
        });
    };
    let mut monitor = HostMonitor {
        recorder: FlightRecorder::new(settings.flight_recorder.clone()),
        memory_watcher: MemoryWatcher::start(clock, MemoryLedger::default(), on_memory)?,
        settings,
        send,
        clock,
        events: event_sender,
        ranks: MonitoredRanks::new(),
        last_rank_id: 0,
        interval_start: clock.now(),
        is_stopping: false,
        is_watching: true,
    };
    monitor.add_trainers(monitor.settings.filter.trainers.clone());
    while !monitor.is_over() {
        let mut batch_size = 0;
        for event in events.try_iter().take(MAX_BATCH) {
            monitor.on_event(event);
            batch_size += 1;
        }
        let pause = if batch_size < BUSY_BATCH {
            TICK
        } else {
            Duration::ZERO
        };
        match commands.recv_timeout(pause) {
            Ok(command) => monitor.handle_command(command),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                monitor.is_stopping = true;
                thread::sleep(TICK);
            }
        }
        monitor.is_stopping |= clock.now() >= end;
        monitor.on_tick(clock.now());
    }
    Ok(())
}

impl HostMonitor<'_> {
    fn is_over(&self) -> bool {
        self.ranks.is_empty() && self.recorder.is_idle() && (self.is_stopping || !self.is_watching)
    }

    fn send_notice(&mut self, notice: Notice) {
        (self.send)(MonitorMessage::Notice(notice));
    }

    fn add_trainers(&mut self, trainers: Vec<Trainer>) {
        if self.is_stopping {
            return;
        }
        for trainer in trainers {
            self.last_rank_id += 1;
            self.ranks.insert(self.last_rank_id, MonitoredRank::new(trainer));
        }
    }

    fn handle_command(&mut self, command: MonitorCommand) {
        match command {
            MonitorCommand::Update(settings) => self.update_settings(settings),
            MonitorCommand::Dump if self.ranks.is_empty() => {
                let text = "no trainer is running, so there is nothing to dump";
                self.send_notice(Notice::note(NoticeKind::NothingToDump, text));
            }
            MonitorCommand::Dump => self.recorder.on_demand(&self.ranks),
            MonitorCommand::Stop => self.is_stopping = true,
        }
    }

    fn update_settings(&mut self, new: LiveSettings) {
        let have_kinds_changed = new.kinds != self.settings.live.kinds;
        // An interval never mixes totals that were counted in two different ways.
        if have_kinds_changed || new.filter != self.settings.live.filter {
            self.end_interval(self.clock.now());
        }
        for rank in self.ranks.values_mut() {
            if have_kinds_changed && rank.handover.is_capturing() {
                rank.restart.plan_now();
            }
        }
        self.settings.live = new;
    }

    fn on_event(&mut self, event: MonitorEvent) {
        match event {
            MonitorEvent::RankIdentified(id, identity) => self.on_rank_identified(id, *identity),
            MonitorEvent::Step(capture, data) => {
                if let Some(rank) = self.ranks.get_mut(&capture.rank)
                    && let Some(data) = rank.handover.on_step(capture.number, data)
                {
                    self.add_step(capture.rank, data);
                }
            }
            MonitorEvent::Capture(capture, event) => {
                let is_last = event.is_last();
                self.on_capture_event(capture.rank, event);
                if is_last {
                    self.on_capture_ended(capture);
                }
            }
            MonitorEvent::MemoryRead(id, memory) => {
                if let Some(rank) = self.ranks.get_mut(&id) {
                    rank.memory = memory;
                }
            }
            MonitorEvent::Notice(notice) => self.send_notice(notice),
            MonitorEvent::TrainersFound(trainers) => self.add_trainers(trainers),
            MonitorEvent::WatcherEnded(failure) => {
                self.is_watching = false;
                if let Some(notice) = failure {
                    self.send_notice(notice);
                }
            }
            MonitorEvent::DumpEnded(message) => {
                self.recorder.on_dump_ended();
                (self.send)(message);
            }
            MonitorEvent::FoundNoFailure => self.recorder.on_dump_ended(),
            MonitorEvent::FoundIdle(job) => {
                self.recorder.on_dump_ended();
                self.recorder.on_found_idle(job, self.clock.now());
            }
        }
    }

    /// Only a rank's first capture counts, so its label never changes after it has joined.
    fn on_rank_identified(&mut self, id: RankId, identity: Rank) {
        let Some(rank) = self.ranks.get_mut(&id).filter(|rank| !rank.has_joined()) else {
            return;
        };
        rank.label.rank = identity.rank;
        rank.label.device = identity.device;
        rank.trainer.rank = Rank {
            has_own_steps: false,
            ..identity
        };
        rank.joined_at = Some(self.clock.now());
        self.memory_watcher.watch(id, &rank.label, &rank.trainer.rank);
        (self.send)(MonitorMessage::Joined(rank.label.clone()));
    }

    fn on_capture_event(&mut self, id: RankId, event: CaptureEvent) {
        let Some(rank) = self.ranks.get_mut(&id) else {
            return;
        };
        if let CaptureEvent::Status(status) = &event {
            rank.rl_progressed_at = status.actor.map(|actor| actor.progressed_at);
            rank.on_engine_status(status);
            if status.position.last_step_end > rank.last_step_end {
                rank.last_step_end = status.position.last_step_end;
                self.memory_watcher.on_step_ended(id);
            }
        }
        for notice in notices_in(event, rank.label.pid) {
            rank.is_mspti_disabled |= notice.kind == NoticeKind::MsptiBacklogFull;
            let notice = Notice { span: None, ..notice }.for_ranks([rank.label.rank]);
            (self.send)(MonitorMessage::Notice(notice));
        }
    }

    fn on_capture_ended(&mut self, capture: CaptureId) {
        let Some(rank) = self.ranks.get_mut(&capture.rank) else {
            return;
        };
        let held_steps = rank.handover.on_capture_ended(capture.number);
        if !rank.handover.is_capturing() {
            rank.restart.clear();
        }
        for data in held_steps {
            self.add_step(capture.rank, data);
        }
    }

    /// Takes the next step in a rank's series, or the next part of a step.
    fn add_step(&mut self, id: RankId, mut data: StepData) {
        let now = self.clock.now();
        let retention = self.recorder.retention(self.ranks.len());
        let newest_of_job = self.newest_step_of_job(id);
        let Some(rank) = self.ranks.get_mut(&id) else {
            return;
        };

        let step_time = rank.history.assign_number(&mut data, newest_of_job);
        let mut records = Vec::new();
        let wanted_records = self.settings.wants_records.then_some(&mut records);
        let missing = rank
            .meter
            .add(&data, step_time, &self.settings.live, wanted_records);
        if missing > 0 && !data.partial {
            (self.send)(MonitorMessage::Notice(records_missing(rank.label.rank)));
        }
        if !records.is_empty() {
            (self.send)(MonitorMessage::Records(rank.label.clone(), records));
        }

        if data.device.is_some() {
            rank.restart.on_device_data();
        } else if !data.partial && may_regain_device_data(rank, &self.settings) {
            // Another profiler may have taken the device, or this process may have been stopped for too long.
            rank.restart.on_device_data_missing(now);
        }
        rank.history.push(data, retention);
        let rank = &self.ranks[&id];
        if let Some(step_time) = step_time.filter(|_| has_steps_of_job(&self.ranks, rank)) {
            self.recorder.on_step_ended(rank, step_time, now);
        }
    }

    /// The newest whole step of any rank in the same job as this one.
    fn newest_step_of_job(&self, id: RankId) -> Option<StepEnd> {
        let rank = self.ranks.get(&id)?;
        ranks_of_job(&self.ranks, rank.job())
            .filter(|other| other.has_rl_steps() == rank.has_rl_steps())
            .filter_map(|rank| rank.history.newest_whole_step())
            .max()
    }

    fn on_tick(&mut self, now: Time) {
        if self.is_stopping {
            self.stop_captures();
        } else {
            self.start_due_captures(now);
            self.recorder.check_for_hangs(&self.ranks, now);
        }
        self.recorder.check_for_deaths(&self.ranks, self.is_stopping, now);
        self.start_next_dump(now);

        // A job's ranks end at about the same time. They leave together, after a last interval.
        let have_all_left = !self.ranks.is_empty() && self.ranks.values().all(|rank| self.may_leave(rank));
        let is_interval_over = !self.is_stopping && now - self.interval_start >= self.settings.live.interval;
        if is_interval_over || have_all_left {
            self.end_interval(now);
            self.remove_ended_ranks();
        }
    }

    fn stop_captures(&mut self) {
        for rank in self.ranks.values_mut() {
            rank.restart.clear();
            rank.handover.stop();
        }
    }

    fn start_due_captures(&mut self, now: Time) {
        let is_due = |rank: &MonitoredRank| rank.restart.is_due(now) && !rank.handover.is_in_progress();
        let trainers = || self.ranks.values().map(|rank| &rank.trainer);
        let due: Vec<(RankId, Trainer)> = (self.ranks.iter())
            .filter(|(_, rank)| is_due(rank))
            .map(|(id, rank)| (*id, rank.trainer.among(trainers())))
            .collect();
        for (id, trainer) in due {
            let Some(rank) = self.ranks.get_mut(&id) else {
                continue;
            };
            rank.restart.clear();
            let options = self.settings.capture_options();
            if let Err(error) = rank.handover.start(id, &trainer, &options, &self.events) {
                let notice = Notice::warning(NoticeKind::RankFailed, Diagnostic::of(&error));
                (self.send)(MonitorMessage::Notice(notice.for_ranks([rank.label.rank])));
            }
        }
    }

    fn start_next_dump(&mut self, now: Time) {
        let Some(dump) = self.recorder.next_dump(&self.ranks, now) else {
            return;
        };
        let events = self.events.clone();
        let started = threads::spawn("dump", move || {
            let _ = events.send(dump.write());
        });
        if let Err(error) = started {
            self.recorder.on_dump_ended();
            self.send_notice(Notice::warning(
                NoticeKind::DumpFailed,
                format!("no dump was written: {error}"),
            ));
        }
    }

    fn may_leave(&self, rank: &MonitoredRank) -> bool {
        let is_exit_settled = self.is_stopping || !rank.logs.is_exiting();
        rank.has_ended() && is_exit_settled && !self.recorder.needs(rank)
    }

    fn remove_ended_ranks(&mut self) {
        let leaving = self.ranks.iter().filter(|(_, rank)| self.may_leave(rank));
        let leaving: Vec<RankId> = leaving.map(|(id, _)| *id).collect();
        for id in leaving {
            self.memory_watcher.forget(id);
            if let Some(rank) = self.ranks.remove(&id)
                && rank.has_joined()
            {
                (self.send)(MonitorMessage::Left(rank.label));
            }
        }
    }

    fn end_interval(&mut self, now: Time) {
        let interval = Interval {
            host: self
                .settings
                .filter
                .host
                .clone()
                .unwrap_or_else(identity::host_name),
            start_ns: self.interval_start,
            end_ns: now,
            ranks: interval::take_metrics(&mut self.ranks, &self.settings.live),
        };
        self.interval_start = now;
        (self.send)(MonitorMessage::Interval(interval));
    }
}

/// What the user should learn from an event of the capture of this process.
fn notices_in(event: CaptureEvent, pid: u32) -> Vec<Notice> {
    match event {
        CaptureEvent::Status(_) | CaptureEvent::SyncPoints(_) => Vec::new(),
        CaptureEvent::Notice(notice) => vec![notice],
        // A process that has exited is no failure of the monitor.
        CaptureEvent::Failed(_) if !Process::open(pid).is_ok_and(|process| process.is_alive()) => Vec::new(),
        CaptureEvent::Failed(error) => vec![Notice::warning(NoticeKind::RankFailed, error)],
        CaptureEvent::Ended(outcome, _) => {
            let mut notices = outcome.notices;
            notices.retain(|notice| !IGNORED_AT_END.contains(&notice.kind));
            notices
        }
    }
}

/// Whether a new capture could bring the device's data, which the current one does not give.
fn may_regain_device_data(rank: &MonitoredRank, settings: &MonitorSettings) -> bool {
    rank.trainer.rank.versions.contains_key("CANN")
        && !rank.is_mspti_disabled
        && !rank.handover.is_in_progress()
        && settings.wants_device_work()
}

fn records_missing(rank: u32) -> Notice {
    let text = "records are missing, so some metrics are too low or unknown";
    Notice::warning(NoticeKind::DeviceRecordsMissing, text)
        .with_advice("Each interval counts them.")
        .for_ranks([rank])
}
