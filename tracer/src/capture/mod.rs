//! One capture of one process: from the target and its plan, through the sources, to sealed units.
//!
//! While the window is waited for, only the probes that count steps are in place. The rest is armed ahead of
//! the window, and what it records before the window is trimmed by time stamp.

pub mod assemble;
mod budget;
mod channel;
mod device;
mod following;
pub mod group;
mod notices;
mod options;
mod process;
mod python;
mod recorder;
mod reporting;
mod schedule;
pub mod thread;
mod training;
mod vendor;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use log::info;
use tracer_analysis::model::event::{Event, Role};
use tracer_analysis::model::{
    ActivityKind, Category, Diagnostic, MILLISECOND, Notice, NoticeKind, Overhead, SECOND, Samples, StepRule,
    Time,
};

use self::assemble::{Assembler, Watermarks, WindowLength};
pub use self::channel::{
    CaptureChannel, CaptureCommand, CaptureEvent, CapturePhase, CaptureStatus, StopReason,
};
use self::device::Device;
use self::following::Following;
pub use self::options::{CaptureOptions, Filter, Profiler, PythonOptions, Start};
pub use self::process::{OLD_MSPTI_COST, TracedProcess, point_to_trainers};
use self::python::{CaptureContext, Python};
pub use self::recorder::{RankSink, Recorder, Sink};
use self::reporting::Reporting;
use self::schedule::Schedule;
use self::training::Training;
pub use self::training::counts_from_now;
use crate::os::Clock;
use crate::plan::{Plan, Probe, SiteKind};
use crate::sources::ThreadNames;
use crate::sources::probes::Probes;
use crate::sources::sampler::Sampler;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A capture that is left on answers to nobody's wait, and must cost little.
const STANDING_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A hit is stamped a moment before it can be read.
const HIT_LATENCY: Time = 2 * MILLISECOND;
/// How long the device is waited for once the user has asked to stop.
const INTERRUPTED_DRAIN: Time = 2 * SECOND;
/// For the vendor's profiler to stop, after the step under way.
const PROFILER_PATIENCE: Time = 120 * SECOND;
/// A window is known to have opened only some time after it has.
const SAMPLES_KEPT: Time = 600 * SECOND;

pub struct Capture {
    job: TracedProcess,
    clock: Clock,
    plan: Plan,
    /// `None` where BPF cannot be used.
    probes: Option<Probes>,
    following: Following,
    budget: f64,
    overhead: Overhead,
    has_window_opened: bool,
    device: Device,
    python: Python,
    training: Training,
    sampler: Sampler,
    samples: Samples,
    threads: ThreadNames,
    assembler: Assembler,
    schedule: Schedule,
    filter: Filter,
    standing: Option<BTreeSet<ActivityKind>>,
    /// Found so far.
    notices: Vec<Notice>,
    reporting: Reporting,
}

impl Capture {
    /// Loads the agent, and then places the probes that count steps.
    pub fn attach(job: TracedProcess, options: &CaptureOptions) -> Result<Self> {
        let clock = Clock::start();
        let (plan, rule, mut extent, mut notices) = job.plan(options)?;
        let mut probes = match Probes::load(&job.process, clock.now()) {
            Ok(probes) => Some(probes),
            Err(error) => {
                notices.push(job.do_without_probes(&error, options, &rule, &mut extent)?);
                None
            }
        };
        let reports_steps = probes.is_none() && job.has_torch();
        let device = Device::connect(&job, options, reports_steps, &mut notices)
            .context("BPF cannot be used here, and the agent cannot be loaded either")?;
        if probes.is_none() && !reports_steps && !device.has_mspti() && options.marking_function().is_none() {
            bail!(
                Diagnostic::new("BPF cannot be used here, and MSPTI cannot either")
                    .with_advice(format!("See why with: npu-trace doctor --pid {}", job.rank.pid))
            );
        }

        let mut training = Training::open(&job, options, clock.now());
        let optimizers = if rule == StepRule::Optimizer {
            training.optimizers()
        } else {
            0
        };
        let python = Python::connect(&job, options, optimizers > 1)?;
        let sampler = Sampler::prepare(&job.process, &job.rank, &options.sampled, &mut notices);

        let mut assembler = Assembler::new(rule, extent, clock.now());
        assembler.expect_told_steps(python.tells_steps());
        assembler.expect_optimizers(optimizers);
        assembler.expect_probes(probes.is_some());
        if device.is_old_generation() {
            assembler.pair_by_order();
        }
        if options.start == Start::Agreed {
            assembler.hold();
        }
        if let Some(probes) = &mut probes {
            let refused = probes.attach(&plan, |probe, site| {
                site == SiteKind::Entry && plan.counts_steps(probe)
            })?;
            notices.extend(notices::refused_probes(&refused));
            probes.switch_on()?;
        }
        let schedule = Schedule::new(extent, options, clock.now());
        let mut reporting = Reporting::default();
        reporting.is_aligned = matches!(options.start, Start::Alone | Start::AtBirth);
        Ok(Self {
            job,
            clock,
            plan,
            probes,
            following: Following::Off,
            budget: options.overhead_budget.unwrap_or(f64::INFINITY),
            overhead: Overhead::default(),
            has_window_opened: false,
            device,
            python,
            training,
            sampler,
            samples: Samples::default(),
            threads: ThreadNames::default(),
            assembler,
            schedule,
            filter: options.filter.clone(),
            standing: options.monitored_kinds.clone(),
            notices,
            reporting,
        })
    }

    /// Records the window into `sink`, and leaves the job as it was.
    /// The last probes are out once the capture is dropped, which can wait until the file is finished.
    pub fn run(&mut self, sink: &mut dyn Sink, link: &CaptureChannel) {
        let cutoff = self.record_window(sink, link);
        self.stop_sources(link);
        if let Some(error) = self
            .python
            .failure
            .take_if(|_| self.assembler.position().window_start.is_none())
        {
            return (link.send_event)(CaptureEvent::Failed(error));
        }
        self.report(link, CapturePhase::Writing);
        self.assembler.finish();
        while let Some(unit) = self.assembler.take_finished() {
            self.record(sink, vec![unit]);
        }
        if !self.is_introduced() {
            self.introduce(sink);
        }
        (link.send_event)(CaptureEvent::Ended(notices::ending(self, cutoff), cutoff));
    }

    fn record_window(&mut self, sink: &mut dyn Sink, link: &CaptureChannel) -> Option<StopReason> {
        let (mut cutoff, mut give_up_at) = (None, Time::MAX);
        loop {
            self.take_orders(link);
            let marks = self.pump();
            let units = self.assembler.advance(marks);
            self.record(sink, units);
            self.steer();
            self.report(link, self.phase());

            let now = self.clock.now();
            if let Some((reason, drain)) = self.reason_to_end(now, sink) {
                self.pump();
                let was_to_end =
                    reason == StopReason::JobEnded && self.schedule.extent.length == WindowLength::WHOLE_JOB;
                if cutoff.is_none() && self.assembler.abort(self.clock.now()) && !was_to_end {
                    cutoff = Some(reason);
                }
                let has_window = self.assembler.position().window_start.is_some();
                give_up_at = give_up_at.min(now + if has_window { drain } else { 0 });
            }
            if now >= give_up_at || self.assembler.is_drained(marks) {
                return cutoff;
            }
            std::thread::sleep(match self.standing {
                Some(_) if self.training.follows_engine() => 2 * POLL_INTERVAL,
                Some(_) => STANDING_POLL_INTERVAL,
                None => POLL_INTERVAL,
            });
        }
    }

    /// With how long the device is still waited for.
    fn reason_to_end(&self, now: Time, sink: &dyn Sink) -> Option<(StopReason, Time)> {
        if self.job.has_ended() || self.device.saw_job_exit() {
            Some((StopReason::JobEnded, 0))
        } else if self.reporting.stops > 0 {
            Some((
                StopReason::Interrupted,
                if self.reporting.stops == 1 {
                    INTERRUPTED_DRAIN
                } else {
                    0
                },
            ))
        } else if self.probes.is_none() && self.device.has_gone() {
            Some((StopReason::AgentGone, 0))
        } else if self.python.failure.is_some() {
            Some((StopReason::PythonFailed, 0))
        } else if self.reporting.is_left_behind {
            Some((StopReason::LeftBehind, 0))
        } else if sink.is_full() {
            Some((StopReason::OutputFull, 0))
        } else {
            let has_timed_out = self.schedule.has_timed_out(now, &self.assembler.position());
            has_timed_out.then_some((StopReason::TimedOut, INTERRUPTED_DRAIN))
        }
    }

    fn stop_sources(&mut self, link: &CaptureChannel) {
        self.device.stop(self.clock.now());
        self.python.stop();
        if let Some(probes) = &mut self.probes {
            let costs = probes.total_costs();
            self.overhead.probe_hits = costs.hits;
            self.overhead.busiest_thread_share = costs.busiest_thread_share(self.clock.now());
            probes.switch_off();
        }
        self.report(link, CapturePhase::Draining);
        let stops = self.reporting.stops;
        let (since, step_time) = (
            self.clock.now(),
            self.assembler.position().step_time.unwrap_or(60 * SECOND),
        );
        let is_stopping = |this: &Self, now: Time| {
            this.device.is_stopping(now)
                || (this.python.is_awaited() && now < since + INTERRUPTED_DRAIN)
                || (this.python.is_profiling() && now < since + 2 * step_time + PROFILER_PATIENCE)
        };
        while is_stopping(self, self.clock.now()) && self.reporting.stops == stops {
            self.pump();
            std::thread::sleep(Duration::from_millis(1));
            self.take_orders(link);
        }
        self.sampler.stop();
        self.pump();
        info!("MSPTI stopped");
    }

    /// Moves what the sources have into the assembler. MSPTI's records are taken first and pushed last,
    /// so that the calls in which they were made are always known by then.
    fn pump(&mut self) -> Watermarks {
        self.sampler.take().for_each(|sample| self.samples.add(sample));
        let Self {
            job,
            clock,
            plan,
            probes,
            device,
            threads,
            assembler,
            notices,
            overhead,
            ..
        } = self;
        let (python, schedule, samples) = (&mut self.python, &mut self.schedule, &mut self.samples);
        let training = &mut self.training;
        clock.check();
        python.listen(&mut CaptureContext {
            job,
            clock,
            threads,
            assembler,
            schedule,
            samples,
        });
        notices.append(&mut python.notices);
        let (steps_until, operators_until) = python.watermarks(job, clock);
        notices.extend(device.listen(clock, assembler));
        let loss = device.fetch(clock);
        let now = clock.now();
        notices.extend(training.look(now));
        let calls_until = if probes.is_some() || !job.has_torch() {
            now
        } else {
            device.ranges_watermark()
        } - HIT_LATENCY;
        let (mut saw_rival, mut tasks) = (false, 0);
        let mut push = |event: Event| {
            if let Some(name) = event.thread().and_then(|tid| threads.announce(&job.process, tid)) {
                assembler.push(name);
            }
            if let Event::Entry(entry) = &event {
                std::iter::from_fn(|| training.skip_before(entry.time)).for_each(|skip| assembler.push(skip));
                training.hear(entry);
            }
            saw_rival |= matches!(&event, Event::Entry(it) if it.role == Role::Profiler && !threads.is_an_agents(it.tid));
            tasks += u64::from(matches!(event, Event::Task(_)));
            overhead.events += 1;
            assembler.push(event);
        };
        probes
            .iter_mut()
            .for_each(|probes| probes.poll(plan, clock, &mut push));
        loss.into_iter().for_each(&mut push);
        device.decode(clock, push);
        device.count_tasks(tasks, now);
        std::iter::from_fn(|| training.skip_before(calls_until)).for_each(|skip| assembler.push(skip));
        notices.extend(device.give_way(saw_rival, job, now, assembler));
        let probes = calls_until.min(steps_until);
        Watermarks {
            probes,
            mspti: device.watermark().min(probes).min(operators_until),
        }
    }

    /// Arms the other sources when the window draws near: MSPTI first, as what is probed depends on whether it runs.
    fn steer(&mut self) {
        if self.assembler.expects_told_steps() && !self.python.tells_steps() {
            self.python.ask_for_steps(&self.job);
            self.assembler.expect_told_steps(self.python.tells_steps());
        }
        let now = self.clock.now();
        if self.schedule.should_arm(now, &self.assembler.position()) {
            info!("arming");
            // The runtime announces tasks only while MSPTI runs, and none may be missed, or the pairing shifts.
            if self.device.is_old_generation() {
                self.attach_probes(|_, probe| probe.role == Role::Task);
            }
            self.device.start(&self.job, now, &mut self.notices);
            self.python.arm();
            if let Err(error) = self.sampler.start(self.clock) {
                self.notices.push(Notice::warning(
                    NoticeKind::NoSamples,
                    format!("nothing is sampled: {error:#}"),
                ));
            }
        }
        // A new job is held until it is armed, perhaps with the GIL.
        let awaits_python = self.python.is_awaited() && !self.schedule.start.is_of_new_job();
        if self.schedule.is_arming() && !self.device.is_starting() && !awaits_python {
            let has_mspti = self.device.is_running();
            let standing = self.standing.clone();
            self.attach_probes(|plan, probe| match &standing {
                Some(kinds) => serves(kinds, plan, probe, has_mspti),
                None => plan.records(probe, has_mspti),
            });
            if has_mspti {
                self.start_following();
            }
            let now = self.clock.now();
            info!("armed");
            self.schedule.armed(now);
            self.assembler.armed(now);
        }
        self.review_following(now);
        self.follow_libraries();
        let position = self.assembler.position();
        if position.window_start.is_some() && !std::mem::replace(&mut self.has_window_opened, true) {
            self.probes
                .iter_mut()
                .for_each(|probes| probes.restart_total_costs(now));
        }
        if position.window_start.is_none() {
            let since = now - SAMPLES_KEPT.max(4 * position.step_time.unwrap_or(0));
            self.samples.forget_before(since);
            self.python.forget_before(since);
        }
        if position.window_end.is_none() {
            self.enforce_budget(now);
        }
        if let Some(origin) = self.schedule.take_origin() {
            match self.schedule.start {
                Start::AtBirth => self.assembler.count_from_birth(origin),
                _ => self.assembler.count_from(origin),
            }
        }
    }

    /// A job that is starting loads libraries as it first needs them: HCCL, say, at its first collective.
    fn follow_libraries(&mut self) {
        if self.schedule.start.is_of_new_job() && self.job.has_loaded_code() && !self.schedule.is_arming() {
            let (known, is_armed) = (self.plan.probes.len(), self.schedule.armed_at.is_some());
            let (has_mspti, is_calibrating) = (
                self.device.is_running(),
                matches!(self.following, Following::On(_)),
            );
            self.attach_probes(|plan, probe| {
                plan.counts_steps(probe)
                    || (is_armed && plan.records(probe, has_mspti))
                    || (is_calibrating && plan.calibrates(probe))
            });
            if self.plan.probes[known..]
                .iter()
                .any(|probe| probe.role == Role::Collective)
            {
                self.assembler.probes_came();
            }
        }
    }

    /// Libraries that have been loaded since the attach, such as libmspti, are taken in too.
    fn attach_probes(&mut self, is_wanted: impl Fn(&Plan, &Probe) -> bool) {
        let Some(probes) = &mut self.probes else { return };
        let refused = self
            .job
            .refresh_maps()
            .and_then(|()| self.plan.resolve(&self.job.maps));
        let refused =
            refused.and_then(|()| probes.attach(&self.plan, |probe, _| is_wanted(&self.plan, probe)));
        self.notices.extend(match refused {
            Ok(refused) => notices::refused_probes(&refused),
            Err(_) if self.job.has_ended() => None,
            Err(error) => Some(Notice::warning(
                NoticeKind::ProbesRefused,
                format!("host calls are missing: {error:#}"),
            )),
        });
    }
}

/// Whether a capture that is left on for these kinds needs the probe. None fires for every kernel unless it must.
fn serves(kinds: &BTreeSet<ActivityKind>, plan: &Plan, probe: &Probe, has_mspti: bool) -> bool {
    let is_asked_for = ActivityKind::of(probe.row.category.unwrap_or(Category::Api), &probe.name)
        .is_some_and(|kind| kinds.contains(&kind) && (kind.is_of_memory() || plan.records(probe, has_mspti)));
    plan.counts_steps(probe) || is_asked_for || (!kinds.is_empty() && plan.records(probe, true))
}
