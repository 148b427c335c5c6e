//! One capture of one process: from the target and its plan, through the sources, to sealed units.
//!
//! While the window is waited for, only the probes that count steps are in place. The rest is armed ahead of
//! the window, and what it records before the window is trimmed by time stamp.

mod budget;
mod device;
mod job;
mod notices;
mod options;
mod recorder;
mod schedule;

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use log::info;

use self::device::Device;
pub use self::job::{Job, OLD_MSPTI_COST};
pub use self::options::Options;
pub use self::recorder::{Recorded, Recorder};
use self::schedule::Schedule;
use crate::plan::{Plan, Probe, SiteKind};
use crate::sources::probes::Probes;
use crate::sources::{Clock, ThreadNames};
use crate::timeline::assemble::{Assembler, Extent, Position, Signs, Watermarks};
use crate::timeline::event::{Event, Role};
use crate::timeline::{Ending, MILLISECOND, Notice, Overhead, SECOND, Time, Unit};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A hit is stamped a moment before it can be read.
const HIT_LATENCY: Time = 2 * MILLISECOND;
/// How long the device is waited for once the user has asked to stop.
const INTERRUPTED_DRAIN: Time = 2 * SECOND;

/// Why a capture ended before its window did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cutoff {
    Interrupted,
    JobEnded,
    TimedOut,
    /// The agent, which was the only source, hung up.
    AgentGone,
    /// The file could not be written, or reached its size limit.
    OutputFull,
}

/// What a capture is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Waiting,
    Recording,
    Draining,
    Writing,
}

/// The user's side of a capture.
pub trait Observer {
    fn progress(&mut self, phase: Phase, capture: &Capture);
    fn notice(&mut self, notice: &Notice);
    /// How often the user has asked to stop.
    fn interruptions(&self) -> usize;
}

/// Where sealed units go.
pub trait Sink {
    fn record(&mut self, unit: Unit);
    /// Whether it takes no more.
    fn is_full(&self) -> bool;
}

pub struct Capture {
    job: Job,
    clock: Clock,
    plan: Plan,
    /// `None` where BPF cannot be used.
    probes: Option<Probes>,
    is_calibrating: bool,
    budget: f64,
    overhead: Overhead,
    has_window_opened: bool,
    device: Device,
    threads: ThreadNames,
    assembler: Assembler,
    schedule: Schedule,
    /// Found so far, and how many of them the observer has been told.
    notices: Vec<Notice>,
    notices_told: usize,
}

impl Capture {
    /// Loads the agent, and then places the probes that count steps.
    pub fn attach(job: Job, options: &Options) -> Result<Self> {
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
        if probes.is_none() && !reports_steps && !device.has_mspti() {
            bail!(
                "BPF cannot be used here, and MSPTI cannot either\nSee why with: npu-trace doctor --pid {}",
                job.rank.pid
            );
        }

        let mut assembler = Assembler::new(rule, extent, clock.now());
        if device.is_old_generation() {
            assembler.pair_by_order();
        }
        if let Some(probes) = &mut probes {
            let refused =
                probes.attach(&plan, |probe, site| site == SiteKind::Entry && plan.counts_steps(probe))?;
            notices.extend(notices::refused_probes(&refused));
            probes.switch_on()?;
        }
        let (threads, schedule) =
            (ThreadNames::default(), Schedule::new(extent, options.timeout, clock.now()));
        Ok(Self {
            job,
            clock,
            plan,
            probes,
            is_calibrating: false,
            budget: options.overhead_budget.unwrap_or(f64::INFINITY),
            overhead: Overhead::default(),
            has_window_opened: false,
            device,
            threads,
            assembler,
            schedule,
            notices,
            notices_told: 0,
        })
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    pub fn extent(&self) -> Extent {
        self.schedule.extent
    }

    pub fn position(&self) -> Position {
        self.assembler.position()
    }

    pub fn signs(&self) -> Signs {
        self.assembler.signs()
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Records the window into `recorder`, and leaves the job as it was.
    /// The last probes are out once the capture is dropped, which can wait until the file is finished.
    pub fn run(
        &mut self,
        recorder: &mut impl Sink,
        observer: &mut impl Observer,
    ) -> (Ending, Option<Cutoff>) {
        let mut cutoff = None;
        let mut give_up_at = Time::MAX;
        loop {
            let marks = self.pump();
            self.assembler.advance(marks).into_iter().for_each(|unit| recorder.record(unit));
            self.steer();
            self.tell(observer);

            let (now, position) = (self.clock.now(), self.position());
            let reason = if self.job.has_ended() || self.device.saw_job_exit() {
                Some((Cutoff::JobEnded, 0))
            } else if observer.interruptions() > 0 {
                Some((Cutoff::Interrupted, if observer.interruptions() == 1 { INTERRUPTED_DRAIN } else { 0 }))
            } else if self.probes.is_none() && self.device.has_gone() {
                Some((Cutoff::AgentGone, 0))
            } else if recorder.is_full() {
                Some((Cutoff::OutputFull, 0))
            } else {
                self.schedule.has_timed_out(now, &position).then_some((Cutoff::TimedOut, INTERRUPTED_DRAIN))
            };
            if let Some((reason, drain)) = reason {
                self.pump();
                if cutoff.is_none() && self.assembler.abort(self.clock.now()) {
                    cutoff = Some(reason);
                }
                give_up_at = give_up_at.min(now + if position.window_start.is_some() { drain } else { 0 });
            }
            if now >= give_up_at || self.assembler.is_drained(marks) {
                break;
            }
            thread::sleep(POLL_INTERVAL);
        }

        self.device.stop(self.clock.now());
        if let Some(probes) = &mut self.probes {
            let costs = probes.total_costs();
            self.overhead.probe_hits = costs.hits;
            self.overhead.busiest_thread_share = costs.busiest_thread_share(self.clock.now());
            probes.switch_off();
        }
        observer.progress(Phase::Draining, self);
        let interruptions = observer.interruptions();
        while self.device.is_stopping(self.clock.now()) && observer.interruptions() == interruptions {
            self.pump();
            thread::sleep(Duration::from_millis(1));
        }
        self.pump();
        info!("MSPTI stopped");
        observer.progress(Phase::Writing, self);
        self.assembler.finish().into_iter().for_each(|unit| recorder.record(unit));

        let ending = notices::ending(self, cutoff);
        ending.notices[self.notices_told..].iter().for_each(|notice| observer.notice(notice));
        (ending, cutoff)
    }

    /// Moves what the sources have into the assembler. MSPTI's records are taken first and pushed last,
    /// so that the calls in which they were made are always known by then.
    fn pump(&mut self) -> Watermarks {
        let Self { job, clock, plan, probes, device, threads, assembler, notices, overhead, .. } = self;
        clock.check();
        notices.extend(device.listen(clock, assembler));
        let loss = device.fetch(clock);
        let now = clock.now();
        let calls_until =
            if probes.is_some() || !job.has_torch() { now } else { device.ranges_watermark() } - HIT_LATENCY;
        let mut saw_rival = false;
        let mut push = |event: Event| {
            if let Some(name) = event.thread().and_then(|tid| threads.announce(&job.process, tid)) {
                assembler.push(name);
            }
            saw_rival |= matches!(&event, Event::Entry(it) if it.role == Role::Profiler && !threads.is_an_agents(it.tid));
            overhead.events += 1;
            assembler.push(event);
        };
        probes.iter_mut().for_each(|probes| probes.poll(plan, clock, &mut push));
        loss.into_iter().for_each(&mut push);
        device.decode(clock, push);
        notices.extend(device.give_way(saw_rival, job, now, assembler));
        Watermarks { probes: calls_until, mspti: device.watermark().min(calls_until) }
    }

    /// Arms the other sources when the window draws near: MSPTI first, as what is probed depends on whether it runs.
    fn steer(&mut self) {
        let now = self.clock.now();
        if self.schedule.should_arm(now, &self.assembler.position()) {
            info!("arming");
            // The runtime announces tasks only while MSPTI runs, and none may be missed, or the pairing shifts.
            if self.device.is_old_generation() {
                self.attach_probes(|_, probe| probe.role == Role::Task);
            }
            self.device.start(&self.job, now, &mut self.notices);
        }
        if self.schedule.is_arming() && !self.device.is_starting() {
            let has_mspti = self.device.is_running();
            self.attach_probes(|plan, probe| plan.records(probe, has_mspti));
            if has_mspti
                && self.plan.finds_steps()
                && self.plan.probes.iter().any(|probe| self.plan.calibrates(probe))
            {
                self.is_calibrating = true;
                self.attach_probes(Plan::calibrates);
            }
            let now = self.clock.now();
            info!("armed");
            self.schedule.armed(now);
            self.assembler.armed(now);
        }
        let is_overdue = self.schedule.is_calibration_overdue(now);
        if self.is_calibrating && (is_overdue || self.assembler.can_end_calibration()) {
            info!("calibrated");
            self.is_calibrating = false;
            self.assembler.end_calibration();
            self.probes
                .iter_mut()
                .for_each(|probes| _ = probes.detach(&self.plan, |probe| self.plan.calibrates(probe)));
        }
        if self.position().window_start.is_some() && !std::mem::replace(&mut self.has_window_opened, true) {
            self.probes.iter_mut().for_each(|probes| probes.restart_total_costs(now));
        }
        if self.position().window_end.is_none() {
            self.enforce_budget(now);
        }
        if let Some(origin) = self.schedule.take_origin() {
            self.assembler.count_from(origin);
        }
    }

    /// Libraries that have been loaded since the attach, such as libmspti, are taken in too.
    fn attach_probes(&mut self, is_wanted: impl Fn(&Plan, &Probe) -> bool) {
        let Some(probes) = &mut self.probes else { return };
        let refused = self.job.refresh_maps().and_then(|()| self.plan.resolve(&self.job.maps));
        let refused =
            refused.and_then(|()| probes.attach(&self.plan, |probe, _| is_wanted(&self.plan, probe)));
        self.notices.extend(match refused {
            Ok(refused) => notices::refused_probes(&refused),
            Err(error) => {
                Some(Notice::missing("probes_refused", format!("host calls are missing: {error:#}")))
            }
        });
    }

    fn tell(&mut self, observer: &mut impl Observer) {
        self.notices[self.notices_told..].iter().for_each(|notice| observer.notice(notice));
        self.notices_told = self.notices.len();
        let phase = match self.position() {
            Position { window_end: Some(_), .. } => Phase::Draining,
            Position { window_start: Some(_), .. } => Phase::Recording,
            Position { steps_ended: 1.., .. } if self.position().steps_ended >= self.extent().first_step => {
                Phase::Recording
            }
            _ => Phase::Waiting,
        };
        observer.progress(phase, self);
    }
}
