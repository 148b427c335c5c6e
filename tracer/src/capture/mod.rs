//! One capture of one process: from the target and its plan, through the sources, to sealed units.
//!
//! While the window is waited for, only the probes that count steps are in place. The rest is armed ahead of
//! the window, and what it records before the window is trimmed by time stamp.

mod device;
mod job;
mod notices;
mod options;
mod recorder;
mod schedule;

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use log::info;

use self::device::Device;
pub use self::job::Job;
pub use self::options::Options;
pub use self::recorder::{Recorded, Recorder};
use self::schedule::Schedule;
use crate::plan::{Plan, SiteKind};
use crate::sources::probes::Probes;
use crate::sources::{Clock, ThreadNames};
use crate::timeline::assemble::{Assembler, Extent, Position, Signs, Watermarks};
use crate::timeline::event::{Event, Place};
use crate::timeline::{Ending, MILLISECOND, Notice, SECOND, Time};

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

pub struct Capture {
    job: Job,
    clock: Clock,
    plan: Plan,
    probes: Probes,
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
        let (plan, rule, extent, mut notices) = job.plan(options)?;
        let mut probes = Probes::load(&job.process, clock.now()).context(
            "cannot load the BPF programs\n\
             npu-trace needs Linux 5.8 or later and, in a container, CAP_BPF and CAP_PERFMON or CAP_SYS_ADMIN",
        )?;
        let device = Device::connect(&job, options, &mut notices);

        let attached_at = clock.now();
        let refused =
            probes.attach(&plan, |probe, site| site == SiteKind::Entry && plan.counts_steps(probe))?;
        notices.extend(notices::refused_probes(&refused));
        Ok(Self {
            job,
            clock,
            plan,
            probes,
            device,
            threads: ThreadNames::default(),
            assembler: Assembler::new(rule, extent, attached_at),
            schedule: Schedule::new(extent, options.timeout, clock.now()),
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
    pub fn run(mut self, recorder: &mut Recorder, observer: &mut impl Observer) -> (Ending, Option<Cutoff>) {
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

        self.probes.switch_off();
        self.device.stop(self.clock.now());
        observer.progress(Phase::Draining, &self);
        let interruptions = observer.interruptions();
        while self.device.is_stopping(self.clock.now()) && observer.interruptions() == interruptions {
            self.pump();
            thread::sleep(Duration::from_millis(1));
        }
        self.pump();
        observer.progress(Phase::Writing, &self);
        self.assembler.finish().into_iter().for_each(|unit| recorder.record(unit));

        let ending = notices::ending(&self, cutoff);
        ending.notices[self.notices_told..].iter().for_each(|notice| observer.notice(notice));
        (ending, cutoff)
    }

    /// Moves what the sources have into the assembler. MSPTI's records are taken first and pushed last,
    /// so that the calls in which they were made are always known by then.
    fn pump(&mut self) -> Watermarks {
        let Self { job, clock, plan, probes, device, threads, assembler, notices, .. } = self;
        clock.check();
        device.listen(clock, assembler, notices);
        let loss = device.fetch(clock);
        let hits_until = clock.now() - HIT_LATENCY;
        let mut push = |event: Event| {
            let tid = match &event {
                Event::Entry(entry) => Some(entry.tid),
                Event::Api(record) => Some(record.tid),
                Event::Marker(marker) => {
                    if let Place::Thread(tid) = marker.place {
                        Some(tid)
                    } else {
                        None
                    }
                }
                _ => None,
            };
            if let Some(name) = tid.and_then(|tid| threads.announce(&job.process, tid)) {
                assembler.push(name);
            }
            assembler.push(event);
        };
        probes.poll(plan, clock, &mut push);
        loss.into_iter().for_each(&mut push);
        device.decode(clock, push);
        Watermarks { probes: hits_until, mspti: device.watermark().min(hits_until) }
    }

    /// Arms the other sources when the window draws near: MSPTI first, as what is probed depends on whether it runs.
    fn steer(&mut self) {
        let now = self.clock.now();
        if self.schedule.should_arm(now, &self.assembler.position()) {
            info!("arming");
            self.device.start(now, &mut self.notices);
        }
        if self.schedule.is_arming() && !self.device.is_starting() {
            if let Err(error) = self.attach_window_probes() {
                self.notices
                    .push(Notice::missing("probes_refused", format!("host calls are missing: {error:#}")));
            }
            let now = self.clock.now();
            info!("armed");
            self.schedule.armed(now);
            self.assembler.armed(now);
        }
        if let Some(origin) = self.schedule.take_origin() {
            self.assembler.count_from(origin);
        }
    }

    fn attach_window_probes(&mut self) -> Result<()> {
        self.job.refresh_maps()?;
        self.plan.resolve(&self.job.maps)?;
        let (plan, has_mspti) = (&self.plan, self.device.is_running());
        let refused = self.probes.attach(plan, |probe, _| plan.records(probe, has_mspti))?;
        self.notices.extend(notices::refused_probes(&refused));
        Ok(())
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
