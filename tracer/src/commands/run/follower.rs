//! Starts a capture for each trainer of a new job as it appears.
//!
//! A process that opens an NPU waits at the gate until its capture is ready. The scanner finds the others. PyTorch
//! with no NPU is traced tentatively: it enters the trace only if it makes a step.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::Result;
use tracer_analysis::model::{Notice, NoticeKind, RangeSet};

use super::end_rule::{EndRule, JobState, NextAction};
use super::gate::{Gate, HeldProcess};
use super::pipe::ParentSignals;
use super::scanner::Scanner;
use super::tentative_sink::TentativeSink;
use crate::capture::group::{CaptureGroup, CaptureObserver, RankHandle, WindowRule};
use crate::capture::{CaptureCommand, CaptureEvent, CaptureOptions, RankSink, Recorder, StartMode, thread};
use crate::commands::captures::TICK_INTERVAL;
use crate::os::{Clock, ProcessTree};
use crate::target::{Trainer, discovery};

/// However fast events come, the gate and the parent are checked after this many.
const MAX_EVENTS_PER_POLL: usize = 4096;

/// The loop of the tracer, which finds trainers and coordinates their captures.
pub(super) struct Follower<'a> {
    gate: Gate,
    scanner: Scanner,
    options: &'a CaptureOptions,
    wanted_ranks: Option<&'a RangeSet>,
    recorder: &'a mut Recorder,
    group: CaptureGroup,
    /// One for each rank of `group`, at the same index.
    captures: Vec<RankCapture>,
    event_sender: Sender<RankEvent>,
    events: Receiver<RankEvent>,
    clock: Clock,
}

/// The captures of a job, when all have ended.
pub(super) struct Followed {
    pub group: CaptureGroup,
    pub threads: CaptureThreads,
}

/// The threads of captures that have ended. They may need seconds more to take the last probes out of the job.
pub struct CaptureThreads(Vec<JoinHandle<TentativeSink<RankSink>>>);

struct RankCapture {
    thread: JoinHandle<TentativeSink<RankSink>>,
    /// The process waits at the gate until this is dropped.
    gate_connection: Option<UnixStream>,
    has_steps: Arc<AtomicBool>,
}

struct RankEvent {
    /// The rank's index in the group.
    index: usize,
    event: CaptureEvent,
}

impl CaptureThreads {
    /// Returns when the last probe is out.
    pub fn join(self) {
        for thread in self.0 {
            let _ = thread.join();
        }
    }
}

impl<'a> Follower<'a> {
    pub fn new(
        gate: Gate,
        options: &'a CaptureOptions,
        wanted_ranks: Option<&'a RangeSet>,
        recorder: &'a mut Recorder,
    ) -> Self {
        let (event_sender, events) = mpsc::channel();
        Self {
            gate,
            scanner: Scanner::default(),
            options,
            wanted_ranks,
            recorder,
            group: CaptureGroup::new(WindowRule::Independent),
            captures: Vec::new(),
            event_sender,
            events,
            clock: Clock::start(),
        }
    }

    /// Returns when every window is over, the job has ended, or the user has asked to stop.
    pub fn run(mut self, parent: &mut ParentSignals, observer: &mut dyn CaptureObserver) -> Result<Followed> {
        let mut end_rule = EndRule::default();
        let mut stops_sent = 0;
        loop {
            parent.receive();
            if parent.stop_requests > stops_sent {
                stops_sent += 1;
                self.group.send_to_all(CaptureCommand::Stop);
            }
            if stops_sent == 0 {
                self.follow_processes_at_gate(parent.pid)?;
                self.follow_scanned_processes(parent)?;
            }
            self.poll(observer);
            self.update_ranks();

            match end_rule.decide(self.job_state(parent), Instant::now()) {
                NextAction::Continue => {}
                NextAction::WaitForBackground => observer.notice(&background_notice()),
                NextAction::Finish => break,
            }
        }

        // Only tentative captures can still be running.
        self.group.send_to_all(CaptureCommand::GiveUp);
        while !self.group.is_over() {
            self.poll(observer);
        }
        self.update_ranks();
        let threads = self.captures.into_iter().map(|capture| capture.thread);
        Ok(Followed {
            group: self.group,
            threads: CaptureThreads(threads.collect()),
        })
    }

    /// Waits a moment for the captures' events, and keeps the group going.
    fn poll(&mut self, observer: &mut dyn CaptureObserver) {
        let first = self.events.recv_timeout(TICK_INTERVAL).ok();
        let further = self.events.try_iter().take(MAX_EVENTS_PER_POLL);
        for RankEvent { index, event } in first.into_iter().chain(further) {
            self.group.on_event(index, event, self.clock.now(), observer);
        }
        self.group.tick(self.clock.now(), observer);
    }

    fn job_state(&self, parent: &ParentSignals) -> JobState {
        let trainers = || self.group.ranks.iter().filter(|handle| !handle.is_ignored);
        JobState {
            is_stop_requested: parent.stop_requests > 0,
            has_command_ended: parent.has_command_ended,
            has_no_processes: self.scanner.has_no_processes(),
            has_trainers: trainers().next().is_some(),
            is_capturing: self.group.ranks.iter().any(is_capturing_trainer),
            // A process that only checks the device and exits, before the training starts, has not finished one.
            has_recorded_window: self.options.has_window() && trainers().any(RankHandle::has_finished),
        }
    }

    /// Anyone can connect to the gate, so only processes under `root` are traced. The others go on at once.
    fn follow_processes_at_gate(&mut self, root: u32) -> Result<()> {
        while let Some(HeldProcess { pid, connection }) = self.gate.accept() {
            let tree = ProcessTree::read();
            let Some(trainer) = discovery::describe(&tree, pid).filter(|_| tree.is_under(pid, root)) else {
                continue;
            };
            // It may have been traced tentatively, between importing torch and opening its NPU.
            for handle in &self.group.ranks {
                if handle.rank.pid == pid && handle.is_ignored {
                    handle.send(CaptureCommand::GiveUp);
                }
            }
            self.scanner.add_known(pid);
            self.follow(&trainer, StartMode::AtJobStart, Some(connection))?;
        }
        Ok(())
    }

    fn follow_scanned_processes(&mut self, parent: &ParentSignals) -> Result<()> {
        for trainer in self.scanner.scan(parent.pid, parent.has_command_ended) {
            if trainer.has_device {
                self.follow(&trainer, StartMode::AfterJobStart, None)?;
            } else if self
                .group
                .ranks
                .iter()
                .all(|handle| handle.rank.pid != trainer.rank.pid)
            {
                self.follow(&trainer, StartMode::AtJobStart, None)?;
            }
        }
        Ok(())
    }

    /// Starts the trainer's capture, unless the user does not want its rank.
    fn follow(
        &mut self,
        trainer: &Trainer,
        start: StartMode,
        gate_connection: Option<UnixStream>,
    ) -> Result<()> {
        if self
            .wanted_ranks
            .is_some_and(|ranks| !ranks.contains(trainer.rank.rank.into()))
        {
            return Ok(());
        }
        let is_tentative = !trainer.has_device;
        let options = CaptureOptions {
            start,
            no_agent: self.options.no_agent || is_tentative,
            ..self.options.clone()
        };
        let highest_rank = trainer.world_size.unwrap_or(0).saturating_sub(1);
        let sink = TentativeSink::new(self.recorder.sink(highest_rank), is_tentative);
        let has_steps = sink.has_steps_flag();

        let index = self.group.ranks.len();
        let event_sender = self.event_sender.clone();
        let (commands, thread) = thread::start(trainer, &options, sink, move |event| {
            let _ = event_sender.send(RankEvent { index, event });
        })?;
        self.group.add(trainer.rank.clone(), move |command| {
            let _ = commands.send(command);
        });
        self.group.ranks[index].is_ignored = is_tentative;
        self.captures.push(RankCapture {
            thread,
            gate_connection,
            has_steps,
        });
        Ok(())
    }

    /// Lets the processes through the gate whose captures are ready or over, and counts those that have made a step.
    fn update_ranks(&mut self) {
        for (handle, capture) in self.group.ranks.iter_mut().zip(&mut self.captures) {
            let is_ready = handle
                .status
                .as_ref()
                .is_some_and(|status| status.origin.is_some_and(|origin| origin <= status.now));
            if is_ready || handle.outcome.is_some() {
                capture.gate_connection = None;
            }
            if capture.has_steps.load(Ordering::Relaxed) {
                handle.is_ignored = false;
            }
        }
    }
}

/// A tentative capture counts from the end of its first step, although that step reaches the sink only later.
fn is_capturing_trainer(handle: &RankHandle) -> bool {
    let has_ended_step = handle
        .status
        .as_ref()
        .is_some_and(|status| status.position.steps_ended > 0);
    handle.outcome.is_none() && (!handle.is_ignored || has_ended_step)
}

fn background_notice() -> Notice {
    let text = "the command has ended, but what it left running may still start training";
    Notice::note(NoticeKind::InBackground, text).with_advice("Ctrl-C stops waiting.")
}
