//! Samples the phases of an actor, and of its job's controllers, on a thread of its own.
//!
//! The capture's thread cannot do that, because it may be busy for seconds with the step before.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracer_analysis::model::event::{Entry, ExitSeen, ProbeRole};
use tracer_analysis::model::rl::RlPhase;
use tracer_analysis::model::{MILLISECOND, Rank, SECOND, StepData, Time, name};

use super::phase_log::{ActorStatus, PhaseLog, StepEnder};
use super::reader::{PhaseReader, Reading};
use crate::os::{Clock, threads};
use crate::target::engines::catalogue;
use crate::target::{Controller, Process};

const CAPTURE_PACE: Pace = Pace {
    title: Duration::from_millis(5),
    stacks: 10 * MILLISECOND,
    controller: 3 * MILLISECOND,
};
/// A monitor must cost little.
const MONITOR_PACE: Pace = Pace {
    title: Duration::from_millis(10),
    stacks: 100 * MILLISECOND,
    controller: 50 * MILLISECOND,
};
/// A controller that uses this much CPU time in a phase of its own has got on with its work.
const MIN_CONTROLLER_WORK: Time = 100 * MILLISECOND;
/// It has this long to do so. Polling and Ray's own threads use less.
const CONTROLLER_WORK_PERIOD: Time = SECOND;

/// The times between two readings.
#[derive(Clone, Copy)]
struct Pace {
    /// Of the actor's title.
    title: Duration,
    /// Of the actor's stacks, which are also read whenever its title changes.
    stacks: Time,
    /// Of any two controllers. A job may have dozens, and each is then read less often.
    controller: Time,
}

/// The capture's end of the sampling. The thread ends when this is dropped.
pub struct PhaseSampler {
    shared: Arc<Mutex<Samples>>,
}

/// What the thread has found.
struct Samples {
    own: PhaseLog,
    /// Each controller's description, with its phases.
    controllers: Vec<(String, PhaseLog)>,
    /// `None` if the actor's steps are not RL steps.
    ender: Option<StepEnder>,
    step_ends: VecDeque<Entry>,
    status: ActorStatus,
    /// No further step will turn out to have ended before this time.
    known_until: Time,
}

/// One process, as the thread follows it.
struct Followed {
    reader: PhaseReader,
    reading: Reading,
    stacks_read_at: Time,
    /// The start of the period in which its CPU time is measured, and its CPU time then.
    cpu_mark: Option<(Time, Time)>,
}

/// The state of the sampling thread.
struct SamplingThread {
    own: Followed,
    controllers: Vec<Followed>,
    /// The thread of the job that last ran an update.
    update_tid: u32,
    pace: Pace,
}

impl PhaseSampler {
    /// Returns `None` unless the rank is an actor with a method for a phase of RL. If it has one for an update, and
    /// `may_end_steps` is true, its steps are RL steps.
    pub fn start(
        rank: &Rank,
        controllers: &[Controller],
        may_end_steps: bool,
        is_monitor: bool,
        clock: Clock,
    ) -> Result<Option<Self>> {
        let Some(role) = rank.role.as_ref().filter(|role| !role.is_server) else {
            return Ok(None);
        };
        let mut reader = PhaseReader::open(Process::open(rank.pid)?, false);
        let assumed = || Vec::from_iter((role.engine == "verl").then_some(RlPhase::Update));
        let phases = reader.phases_of_actor().unwrap_or_else(assumed);
        // An actor that only trains may have methods with these names too.
        if (phases.iter()).all(|phase| phase.is_interruption() || *phase == RlPhase::WeightTransfer) {
            return Ok(None);
        }
        let update = [RlPhase::Update, RlPhase::CriticUpdate]
            .into_iter()
            .find(|update| may_end_steps && phases.contains(update));

        let mut logs = Vec::new();
        let mut followed = Vec::new();
        // The processes of a server are busy with its requests, and have no phases.
        let serves = |name| {
            catalogue()
                .engine(name)
                .is_some_and(|engine| !engine.step.begins.is_empty())
        };
        for controller in controllers
            .iter()
            .filter(|controller| !serves(&controller.role.engine))
        {
            if let Some(process) = Process::open_again(controller.pid, controller.start_time) {
                let description = format!("{}, pid {}", controller.role.name, controller.pid);
                logs.push((description, PhaseLog::default()));
                followed.push(Followed::new(PhaseReader::open(process, true)));
            }
        }
        let shared = Arc::new(Mutex::new(Samples {
            own: PhaseLog::default(),
            controllers: logs,
            ender: update.map(StepEnder::new),
            step_ends: VecDeque::new(),
            status: ActorStatus {
                may_update: update == Some(RlPhase::Update),
                progressed_at: clock.now(),
                ..ActorStatus::default()
            },
            known_until: clock.now(),
        }));
        let sampling = SamplingThread {
            own: Followed::new(reader),
            controllers: followed,
            update_tid: rank.inner_pid,
            pace: if is_monitor { MONITOR_PACE } else { CAPTURE_PACE },
        };
        let samples = Arc::downgrade(&shared);
        threads::spawn("phases", move || sampling.run(&samples, clock))?;
        Ok(Some(Self { shared }))
    }

    fn samples(&self) -> MutexGuard<'_, Samples> {
        lock(&self.shared)
    }

    /// Whether the actor's steps are RL steps, whose ends come from here.
    pub fn ends_steps(&self) -> bool {
        self.samples().ender.is_some()
    }

    pub fn status(&self) -> ActorStatus {
        self.samples().status
    }

    /// Removes the ends of steps that have been found. Also returns the time before which no further one will lie.
    pub fn take_step_ends(&self) -> (VecDeque<Entry>, Time) {
        let mut samples = self.samples();
        (std::mem::take(&mut samples.step_ends), samples.known_until)
    }

    /// Adds to a sealed step the slices of the phases in it.
    pub fn add_phases_to(&self, step: &mut StepData) {
        let span = (step.start, step.end);
        let mut samples = self.samples();
        step.slices.extend(samples.own.take(span, None));
        for (description, log) in &mut samples.controllers {
            step.slices.extend(log.take(span, Some(description)));
        }
    }
}

fn lock(samples: &Mutex<Samples>) -> MutexGuard<'_, Samples> {
    samples.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Followed {
    fn new(reader: PhaseReader) -> Self {
        Self {
            reader,
            reading: Reading::default(),
            stacks_read_at: 0,
            cpu_mark: None,
        }
    }

    /// Brings the reading up to date. Returns whether it has changed.
    fn look(&mut self, now: Time, stack_interval: Time) -> bool {
        let has_new_title = self.reader.read_title();
        if !has_new_title && now - self.stacks_read_at < stack_interval {
            return false;
        }
        let Some(reading) = self.reader.read() else {
            self.stacks_read_at = 0;
            return false;
        };
        self.stacks_read_at = now;
        std::mem::replace(&mut self.reading, reading) != reading
    }

    /// Whether a controller has been computing, such as rewards. In its other phases it waits for the ranks.
    fn has_computed(&mut self, now: Time) -> bool {
        if self
            .cpu_mark
            .is_some_and(|(since, _)| now - since < CONTROLLER_WORK_PERIOD)
        {
            return false;
        }
        let cpu_time = self.reader.process.cpu_time().unwrap_or(0);
        let earlier = self.cpu_mark.replace((now, cpu_time));
        self.reading.phase >= Some(RlPhase::Reward)
            && earlier.is_some_and(|(_, earlier)| cpu_time - earlier > MIN_CONTROLLER_WORK)
    }
}

impl SamplingThread {
    fn run(mut self, samples: &Weak<Mutex<Samples>>, clock: Clock) {
        let result = threads::catch_panic(|| {
            while let Some(samples) = samples.upgrade() {
                self.sample(&samples, clock);
                drop(samples);
                thread::sleep(self.pace.title);
            }
            Ok(())
        });
        // The capture must not wait for a thread that has died.
        if let (Err(_), Some(samples)) = (result, samples.upgrade()) {
            lock(&samples).known_until = Time::MAX;
        }
    }

    fn sample(&mut self, samples: &Mutex<Samples>, clock: Clock) {
        let now = clock.now();
        let mut has_progressed = self.own.look(now, self.pace.stacks);
        let interval = self.pace.controller * self.controllers.len() as Time;
        for controller in &mut self.controllers {
            if now - controller.stacks_read_at >= interval {
                controller.look(now, interval);
            }
            has_progressed |= controller.has_computed(now);
        }

        let samples = &mut *lock(samples);
        for (controller, (_, log)) in self.controllers.iter().zip(&mut samples.controllers) {
            log.add(controller.reading.phase, now);
        }
        let Reading { phase, tid, .. } = self.own.reading;
        let since = samples.own.add(phase, now);
        if let Some(ender) = &mut samples.ender {
            if phase == Some(ender.update) {
                self.update_tid = tid.unwrap_or(self.update_tid);
                samples.status.has_updated |= samples.status.may_update;
            }
            if let Some(update_start) = ender.on_phase(phase, since) {
                samples.status.last_update = Some((update_start, since));
                samples.step_ends.push_back(step_end(self.update_tid, since));
            }
        }
        let of_controllers = samples.controllers.iter().filter_map(|(_, log)| log.current());
        samples.status.phase = of_controllers.chain(phase).min();
        if has_progressed {
            samples.status.progressed_at = now;
        }
        samples.known_until = now;
    }
}

fn step_end(tid: u32, time: Time) -> Entry {
    Entry {
        ends_step: true,
        ..Entry::unprobed(
            ProbeRole::Call,
            name!("end of RL step"),
            tid,
            time,
            ExitSeen::Never,
        )
    }
}
