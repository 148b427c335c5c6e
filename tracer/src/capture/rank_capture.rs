//! The life of one rank's capture: attach, record the window, stop the sources, and seal what is left.
//!
//! Only the attach can fail. After that, whatever goes wrong becomes a notice or a [`StopReason`], and the
//! steps that were recorded are kept. The one exception is a failure of the job's Python before the window
//! opens.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use log::info;
use tracer_analysis::model::{Diagnostic, MILLISECOND, Overhead, SECOND, Samples, StepData, StepRule, Time};

use super::assemble::{Assembler, WindowLength};
use super::channel::{CaptureChannel, CaptureEvent, CapturePhase, StopReason};
use super::context::CaptureContext;
use super::deferral::{PacedAssembler, Turn};
use super::device::DeviceSource;
use super::host_probes::HostProbes;
use super::options::{CaptureOptions, StartMode};
use super::outcome::FinishedCapture;
use super::output::RankOutput;
use super::planning::CapturePlan;
use super::process::TracedProcess;
use super::python::{FollowedEngine, PythonSource};
use super::reporter::{ReceivedCommands, Reporter};
use super::schedule::Schedule;
use super::sink::StepSink;
use super::source_set::SourceSet;
use super::training_loop::TrainingLoopWatcher;
use crate::os::Clock;
use crate::os::cores::AvoidedCores;
use crate::sources::ThreadNames;
use crate::sources::probes::Probes;
use crate::sources::rl::PhaseSampler;
use crate::sources::sampler::Sampler;
use crate::sources::system::device::read_chip;
use crate::sources::threads::Thread;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Records that wait on disk gain nothing from being fetched sooner.
const DEFERRING_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Nobody waits for a monitor's capture, and it must cost little.
const MONITOR_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A monitor polls more often where the time of a skipped step is only as exact as the polling.
const MONITOR_ENGINE_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// While a backlog is worked off, the sources are still polled this often.
const CATCH_UP_TIME: Time = 20 * MILLISECOND;
const STOPPING_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long the device is waited for after an interruption or a time-out.
const DRAIN_TIMEOUT: Time = 2 * SECOND;
/// How long the job's Python is given to confirm that it has stopped.
const PYTHON_STOP_TIMEOUT: Time = 2 * SECOND;
/// How long the vendor's profiler is given to stop, beyond two steps.
const PROFILER_STOP_TIMEOUT: Time = 120 * SECOND;
/// The time of a step in that wait, if none has been measured.
const ASSUMED_STEP_TIME: Time = 60 * SECOND;

/// A capture that is attached to one process. The last probes leave the job when it is dropped.
pub struct RankCapture {
    sources: SourceSet,
    context: CaptureContext,
    commands: ReceivedCommands,
    reporter: Reporter,
    output: RankOutput,
    is_monitor: bool,
    _avoided_cores: AvoidedCores,
}

impl RankCapture {
    /// Loads the agent, and then places the probes that count steps.
    pub fn attach(mut job: TracedProcess, options: &CaptureOptions) -> Result<Self> {
        let clock = Clock::start();
        let threads = Thread::all(&job.process);
        let launching = threads.iter().filter(|thread| thread.launches(&job.process));
        let avoided_cores = AvoidedCores::of_threads(launching.map(|thread| thread.tid));
        let mut plan = CapturePlan::new(&job, options)?;
        let bpf = match Probes::load(&job.process, clock.now()) {
            Ok(bpf) => Some(bpf),
            Err(error) => {
                plan.do_without_probes(&job, options, &error)?;
                None
            }
        };
        let CapturePlan {
            probes,
            mut step_rule,
            engine,
            window,
            mut notices,
        } = plan;
        let mut probes = HostProbes::new(probes, bpf, options);

        let agent_reports_steps = !probes.are_available() && job.has_torch();
        let device = DeviceSource::connect(&job, options, agent_reports_steps, &mut notices)
            .context("BPF cannot be used here, and the agent cannot be loaded either")?;
        let has_a_source = probes.are_available()
            || agent_reports_steps
            || device.has_mspti()
            || options.marking_function().is_some();
        if !has_a_source {
            let advice = format!("See why with: npu-trace doctor --pid {}", job.rank.pid);
            bail!(Diagnostic::new("BPF cannot be used here, and MSPTI cannot either").with_advice(advice));
        }

        let is_monitor = options.monitored_kinds.is_some();
        let phases = PhaseSampler::start(
            &job.rank,
            &job.controllers,
            options.may_have_rl_steps(),
            is_monitor,
            clock,
        )?;
        if phases.as_ref().is_some_and(PhaseSampler::ends_steps) {
            step_rule = StepRule::Function;
        }
        job.rank.has_rl_steps =
            (phases.as_ref()).is_some_and(|phases| phases.ends_steps() || options.marks_updates());
        let mut training_loop = if job.rank.has_rl_steps || engine.is_some() {
            TrainingLoopWatcher::default()
        } else {
            TrainingLoopWatcher::open(&job, options, clock.now())
        };
        let optimizer_count = if step_rule == StepRule::Optimizer {
            training_loop.optimizer_count()
        } else {
            0
        };
        let followed_engine = match (engine, &step_rule) {
            (Some(engine), StepRule::Engine(tag)) => {
                Some(FollowedEngine::new(engine, tag, &job, window, options))
            }
            _ => None,
        };
        job.rank.serving_engine = engine.map(|engine| engine.name.clone());
        let python = PythonSource::connect(&job, options, followed_engine, optimizer_count > 1)?;
        if options.python.flops {
            match read_chip(&job.rank) {
                Ok(chip) => job.rank.chip = chip,
                Err(reason) => info!("the chip is not known, so a report will need --peak-tflops: {reason}"),
            }
        }
        let sampler = Sampler::prepare(&job.process, &job.rank, &options.sampled, &mut notices);

        let mut assembler = Assembler::new(step_rule, window, clock.now());
        assembler.set_python_reports_steps(python.reports_steps());
        assembler.expect_optimizers(optimizer_count);
        assembler.set_has_probes(probes.are_available());
        if device.is_old_generation() {
            assembler.pair_by_order();
        }
        match options.start {
            StartMode::Agreed => assembler.hold(),
            StartMode::Following => assembler.follow(None, None),
            _ => {}
        }
        probes.start_counting_steps(&mut notices)?;
        let mut schedule = Schedule::new(window, options, clock.now());
        if job.rank.has_rl_steps {
            schedule.expect_rl_steps();
        }

        Ok(Self {
            sources: SourceSet {
                probes,
                device,
                python,
                training_loop,
                sampler,
                overhead: Overhead::default(),
                has_window_opened: false,
            },
            context: CaptureContext {
                job,
                clock,
                threads: ThreadNames::default(),
                assembler: PacedAssembler::new(assembler, clock.now()),
                schedule,
                samples: Samples::default(),
                phases,
                notices,
            },
            commands: ReceivedCommands::new(matches!(
                options.start,
                StartMode::Alone | StartMode::AtJobStart
            )),
            reporter: Reporter::new(options.status_interval()),
            output: RankOutput::new(options.filter.clone()),
            is_monitor,
            _avoided_cores: avoided_cores,
        })
    }

    /// Records the window into `sink`, stops the sources, and sends the last event.
    pub fn run(&mut self, sink: &mut dyn StepSink, channel: &CaptureChannel) {
        let stop_reason = self.record_window(sink, channel);
        self.stop_sources(channel);
        if !self.has_window_opened()
            && let Some(failure) = self.sources.python.failure.take()
        {
            (channel.send_event)(CaptureEvent::Failed(failure));
            return;
        }

        self.report(channel, CapturePhase::Writing);
        self.record_remaining_steps(sink);
        self.output
            .introduce_once(sink, &mut self.context.job.rank, None, self.commands.is_aligned);

        // The replicas of a server need not make their steps together.
        let is_server = self.context.job.rank.serving_engine.is_some();
        let finished = FinishedCapture {
            context: &self.context,
            sources: &self.sources,
            stop_reason,
            has_unaligned_steps: self.output.has_steps && !self.commands.is_aligned && !is_server,
        };
        (channel.send_event)(CaptureEvent::Ended(finished.outcome(), stop_reason));
    }

    /// Polls the sources until the window has closed and its work has come. Returns why it closed early, if
    /// it did.
    fn record_window(&mut self, sink: &mut dyn StepSink, channel: &CaptureChannel) -> Option<StopReason> {
        let mut stop_reason = None;
        let mut give_up_at = Time::MAX;
        loop {
            self.commands.receive(channel, &mut self.context);
            let watermarks = self.sources.poll(&mut self.context);
            self.context.assembler.advance(watermarks);
            while let Some(step) = self.context.assembler.take_ready(watermarks) {
                self.record(sink, step);
            }
            self.sources.adjust(&mut self.context);
            self.report(channel, self.phase());

            let now = self.context.clock.now();
            let may_defer = !self.is_monitor && self.sources.allow_deferring(&self.context);
            self.context.assembler.pace(now, may_defer);
            if self.commands.is_server_idle {
                self.close_window(now);
                give_up_at = now;
            }
            if self.commands.has_recorded_enough && give_up_at == Time::MAX {
                self.close_window(now);
                give_up_at = now + DRAIN_TIMEOUT;
            }
            if let Some(reason) = self.reason_to_stop(now, sink) {
                self.sources.poll(&mut self.context);
                if stop_reason.is_none() && self.abort_window(reason) {
                    stop_reason = Some(reason);
                }
                give_up_at = give_up_at.min(now + self.drain_timeout(reason));
            }
            if now >= give_up_at || self.context.assembler.is_drained(watermarks) {
                return stop_reason;
            }
            self.catch_up(sink, now + CATCH_UP_TIME);
            if !self.context.assembler.is_hurrying() {
                thread::sleep(self.poll_interval());
            }
        }
    }

    fn record_remaining_steps(&mut self, sink: &mut dyn StepSink) {
        self.context.assembler.hurry();
        let _turn = self.context.assembler.has_backlog().then(Turn::wait);
        self.catch_up(sink, Time::MAX);
        self.context.assembler.change(Assembler::finish);
        while let Some(step) = self.context.assembler.change(Assembler::take_finished) {
            self.record(sink, step);
        }
    }

    /// Assembles records that were deferred, for as long as the pace allows and at most until `deadline`.
    fn catch_up(&mut self, sink: &mut dyn StepSink, deadline: Time) {
        while let Some(replayed) = self.context.assembler.catch_up() {
            if let Some(step) = replayed.step {
                self.record(sink, step);
            }
            if self.context.clock.now() >= deadline && !self.context.assembler.is_backlog_full() {
                return;
            }
        }
    }

    /// Returns whether the window was still open.
    fn close_window(&mut self, now: Time) -> bool {
        self.context
            .assembler
            .change(move |assembler| assembler.abort(now))
    }

    fn record(&mut self, sink: &mut dyn StepSink, mut step: StepData) {
        self.output.introduce_once(
            sink,
            &mut self.context.job.rank,
            Some(&step),
            self.commands.is_aligned,
        );
        self.sources.add_to(&mut step, &mut self.context);
        self.output.record(sink, step);
    }

    fn report(&mut self, channel: &CaptureChannel, phase: CapturePhase) {
        let engine = self.sources.python.engine_status(self.context.clock.now());
        self.reporter.report(channel, phase, engine, &mut self.context);
    }

    fn has_window_opened(&self) -> bool {
        self.context.assembler.position().window_start.is_some()
    }

    fn phase(&self) -> CapturePhase {
        let assembler = &self.context.assembler;
        let position = assembler.position();
        // The window opens only when the end of the step before it is confirmed, but the user need not wait
        // for that.
        let has_reached_first_step =
            position.steps_ended >= self.context.schedule.window.first_step.max(1) && !assembler.is_held();
        if position.window_end.is_some() {
            CapturePhase::Draining
        } else if position.window_start.is_some() || has_reached_first_step {
            CapturePhase::Recording
        } else {
            CapturePhase::Waiting
        }
    }

    fn poll_interval(&self) -> Duration {
        if self.context.assembler.has_backlog() {
            DEFERRING_POLL_INTERVAL
        } else if !self.is_monitor {
            POLL_INTERVAL
        } else if self.sources.training_loop.follows_engine() {
            MONITOR_ENGINE_POLL_INTERVAL
        } else {
            MONITOR_POLL_INTERVAL
        }
    }

    fn reason_to_stop(&self, now: Time, sink: &dyn StepSink) -> Option<StopReason> {
        let SourceSet {
            probes,
            device,
            python,
            ..
        } = &self.sources;
        let CaptureContext {
            job,
            assembler,
            schedule,
            ..
        } = &self.context;
        if job.has_ended() || device.saw_job_exit() {
            Some(StopReason::JobEnded)
        } else if self.commands.stop_count > 0 {
            Some(StopReason::Interrupted)
        } else if !probes.are_available() && device.has_agent_gone() {
            Some(StopReason::AgentGone)
        } else if python.failure.is_some() {
            Some(StopReason::PythonFailed)
        } else if self.commands.is_left_behind {
            Some(StopReason::LeftBehind)
        } else if sink.is_full() {
            Some(StopReason::OutputFull)
        } else if schedule.has_timed_out(now, &assembler.position()) {
            Some(StopReason::TimedOut)
        } else {
            None
        }
    }

    /// Closes the window now. Returns whether that is earlier than the user asked for.
    fn abort_window(&mut self, reason: StopReason) -> bool {
        let was_open = self.close_window(self.context.clock.now());
        let is_planned_end =
            reason == StopReason::JobEnded && self.context.schedule.window.length == WindowLength::WHOLE_JOB;
        was_open && !is_planned_end
    }

    /// How long the device is still waited for, when the capture stops for this reason.
    fn drain_timeout(&self, reason: StopReason) -> Time {
        match reason {
            _ if !self.has_window_opened() => 0,
            StopReason::Interrupted if self.commands.stop_count == 1 => DRAIN_TIMEOUT,
            StopReason::TimedOut => DRAIN_TIMEOUT,
            _ => 0,
        }
    }

    /// Stops the sources and takes their last records. A further `Stop` command ends the wait for those.
    fn stop_sources(&mut self, channel: &CaptureChannel) {
        self.sources.begin_stopping(&self.context);
        self.report(channel, CapturePhase::Draining);

        let stop_count = self.commands.stop_count;
        let since = self.context.clock.now();
        let step_time = self
            .context
            .assembler
            .position()
            .step_time
            .unwrap_or(ASSUMED_STEP_TIME);
        while self.is_stopping(since, step_time) && self.commands.stop_count == stop_count {
            self.sources.poll(&mut self.context);
            thread::sleep(STOPPING_POLL_INTERVAL);
            self.commands.receive(channel, &mut self.context);
        }
        self.sources.sampler.stop();
        self.sources.poll(&mut self.context);
        info!("MSPTI stopped");
    }

    /// Whether a source that was asked to stop at `since` is still worth waiting for.
    fn is_stopping(&self, since: Time, step_time: Time) -> bool {
        let now = self.context.clock.now();
        let python = &self.sources.python;
        self.sources.device.is_stopping(now)
            || (python.is_awaited() && now < since + PYTHON_STOP_TIMEOUT)
            || (python.is_profiling() && now < since + 2 * step_time + PROFILER_STOP_TIMEOUT)
    }
}
