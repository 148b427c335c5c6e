//! The agent's life within a capture, and MSPTI's. Whatever goes wrong with them becomes a notice,
//! and the host side carries on.

mod silence;

use anyhow::Result;
use tracer_analysis::model::event::Event;
use tracer_analysis::model::{Notice, NoticeKind, SECOND, Time};

use self::silence::Silence;
use super::assemble::Assembler;
use super::{CaptureOptions, TracedProcess};
use crate::os::Clock;
use crate::sources::agent::{Activities, Agent, AgentEvent, CHECK_INSTALL};
use crate::sources::vendor_profiler_is_running;
use crate::target::cann::{self, Mspti};

/// A device may take ten seconds to answer the driver, and MSPTI asks it more than once.
const START_TIMEOUT: Time = 30 * SECOND;
const STOP_TIMEOUT: Time = 15 * SECOND;
/// Looking for another profiler reads every thread's name, so a capture that is left on does so more rarely.
const RIVAL_CHECK_INTERVALS: [Time; 2] = [SECOND / 2, 3 * SECOND];
const FLUSH_MS: [u32; 2] = [20, 50];

pub struct Device {
    agent: Option<Agent>,
    mspti: Option<Mspti>,
    activities: Activities,
    state: State,
    silence: Silence,
    /// The device may stand still for this long, in a wait for other ranks, and yet be about to go on.
    step_time: Time,
    saw_job_exit: bool,
    rival_checked_at: Time,
    rival_check_interval: Time,
}

/// Of MSPTI.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Starting { since: Time },
    Running,
    Stopping { since: Time },
    Over,
}

impl Device {
    /// Loads the agent if there is a usable MSPTI for it to drive, or if it must report the steps.
    /// Only in that last case is its failure an error.
    pub fn connect(
        job: &TracedProcess,
        options: &CaptureOptions,
        reports_steps: bool,
        notices: &mut Vec<Notice>,
    ) -> Result<Self> {
        let wanted = (!options.no_agent && options.python.profiler.is_none())
            .then(|| job.usable_mspti(options.allow_old_mspti));
        let mut mspti = wanted.and_then(|mspti| mspti.map_err(|notice| notices.push(notice)).ok());
        let pace = usize::from(options.monitored_kinds.is_some());
        let agent = match (mspti.is_some() || reports_steps)
            .then(|| Agent::connect(&job.process, &job.maps, reports_steps, FLUSH_MS[pace]))
        {
            Some(Err(error)) if !reports_steps => {
                notices.push(unusable_because(&error));
                mspti = None;
                None
            }
            agent => agent.transpose()?,
        };
        let state = if mspti.is_some() { State::Idle } else { State::Over };
        let rival_check_interval = RIVAL_CHECK_INTERVALS[pace];
        Ok(Self {
            agent,
            mspti,
            activities: options.activities(),
            state,
            silence: Silence::default(),
            step_time: 0,
            saw_job_exit: false,
            rival_checked_at: 0,
            rival_check_interval,
        })
    }

    pub fn has_mspti(&self) -> bool {
        self.mspti.is_some()
    }

    /// Whether its launches must be found by probes, and paired with their kernels by order.
    pub fn is_old_generation(&self) -> bool {
        self.mspti.as_ref().is_some_and(|mspti| mspti.is_old_generation)
    }

    pub fn start(&mut self, job: &TracedProcess, now: Time, notices: &mut Vec<Notice>) {
        let (State::Idle, Some(agent), Some(mspti)) = (self.state, &mut self.agent, &self.mspti) else {
            return;
        };
        let started = match vendor_profiler_is_running(&job.process) {
            true => Err(cann::unusable(
                "the job's own profiler is recording",
                "Attach again when it has finished.",
            )),
            false => agent
                .start(&job.process, mspti, self.activities, now)
                .map_err(|error| unusable_because(&error)),
        };
        self.state = if started.is_ok() {
            State::Starting { since: now }
        } else {
            State::Over
        };
        notices.extend(started.err());
    }

    pub fn stop(&mut self, now: Time) {
        let patience = self.step_time.max(SECOND);
        self.stop_by(now, |agent| agent.stop(patience));
    }

    fn stop_by(&mut self, now: Time, tell: impl FnOnce(&mut Agent)) {
        if let (State::Starting { .. } | State::Running, Some(agent)) = (self.state, &mut self.agent) {
            tell(agent);
            self.state = State::Stopping { since: now };
        }
    }

    /// Stops MSPTI if the job has started a profiler of its own: `was_seen` by a probe, or found now.
    pub fn give_way(
        &mut self,
        was_seen: bool,
        job: &TracedProcess,
        now: Time,
        assembler: &mut Assembler,
    ) -> Option<Notice> {
        let is_due = now - self.rival_checked_at > self.rival_check_interval;
        if self.state != State::Running || !(was_seen || is_due) {
            return None;
        }
        self.rival_checked_at = now;
        (was_seen || vendor_profiler_is_running(&job.process)).then(|| {
            assembler.device_stopped(self.watermark());
            self.stop_by(now, |agent| agent.abandon(0));
            cann::gave_way()
        })
    }

    fn give_up_if_silent(&mut self, now: Time, assembler: &mut Assembler) -> Option<Notice> {
        let launches = self.silence.unanswered(now).filter(|_| self.is_running())?;
        assembler.device_stopped(self.watermark());
        self.stop_by(now, |agent| agent.abandon(launches));
        Some(cann::unusable(
            format!(
                "the device answered none of {launches} launches, so MSPTI was stopped to spare the job's memory"
            ),
            "Another profiler may hold this device's channel, or MSPTI may not know this chip.",
        ))
    }

    /// Acts on what the agent has said.
    pub fn listen(&mut self, clock: &Clock, assembler: &mut Assembler) -> Option<Notice> {
        self.step_time = assembler.position().step_time.unwrap_or(0);
        let now = clock.now();
        self.give_up_if_silent(now, assembler)
            .or_else(|| self.take_news(now, assembler))
    }

    fn take_news(&mut self, now: Time, assembler: &mut Assembler) -> Option<Notice> {
        let agent = self.agent.as_mut()?;
        let failure = match (agent.news(), self.state) {
            (None, State::Starting { since }) if now - since > START_TIMEOUT => Some(cann::unusable(
                "MSPTI did not start within 30 s",
                "The device or its driver may be stuck.",
            )),
            (None, _) | (Some(AgentEvent::Started { .. }), State::Stopping { .. } | State::Over) => {
                return None;
            }
            (Some(AgentEvent::Started { .. }), _) if !self.activities.device_work => {
                self.state = State::Running;
                return None;
            }
            (
                Some(AgentEvent::Started {
                    has_kernels: false, ..
                }),
                _,
            ) => Some(cann::unusable("MSPTI refused to record kernels", CHECK_INSTALL)),
            (
                Some(AgentEvent::Started {
                    last_stale_id,
                    has_collectives,
                    ..
                }),
                _,
            ) => {
                assembler.device_started(now, last_stale_id);
                self.state = State::Running;
                let text =
                    "this MSPTI does not report collectives, so their time on the device shows as idle";
                return (!has_collectives).then(|| {
                    Notice::warning(NoticeKind::NoCollectives, text).with_advice("CANN 8.2 and later do.")
                });
            }
            (Some(AgentEvent::JobExiting), _) => {
                (self.saw_job_exit, self.state) = (true, State::Over);
                return None;
            }
            (Some(AgentEvent::Stopped), _) => {
                self.state = State::Over;
                return None;
            }
            // With MSPTI not running, nothing is lost that the job's end does not explain.
            (Some(AgentEvent::Gone), State::Idle | State::Over) => None,
            (Some(AgentEvent::Gone), _) => Some(Notice::warning(
                NoticeKind::NoDeviceData,
                "the job ended without handing over MSPTI's last records",
            )),
            (Some(AgentEvent::Failed(notice)), _) => Some(notice),
        };
        if self.state != State::Over {
            assembler.device_stopped(agent.watermark());
            agent.abandon(0);
        }
        self.state = State::Over;
        failure
    }

    pub fn fetch(&mut self, clock: &Clock) -> Option<Event> {
        self.agent.as_mut()?.fetch(clock)
    }

    pub fn decode(&mut self, clock: &Clock, mut emit: impl FnMut(Event)) {
        if let Some(agent) = &mut self.agent {
            agent.decode(clock, |event| {
                self.silence.hear(&event);
                emit(event);
            });
        }
    }

    /// Before CANN 9, MSPTI has no record of most launches, and the probes count them instead.
    pub fn count_tasks(&mut self, tasks: u64, now: Time) {
        if tasks > 0 {
            self.silence.count(tasks, now);
        }
    }

    /// How far MSPTI's host records have come. Nothing is waited for while it is not running.
    pub fn watermark(&self) -> Time {
        if self.is_running() {
            self.ranges_watermark()
        } else {
            Time::MAX
        }
    }

    /// How far torch's ranges have come, where the agent reports them.
    pub fn ranges_watermark(&self) -> Time {
        self.agent.as_ref().map_or(Time::MAX, Agent::watermark)
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.state, State::Starting { .. })
    }

    pub fn is_running(&self) -> bool {
        self.state == State::Running
    }

    /// Whether its last records are still worth waiting for.
    pub fn is_stopping(&self, now: Time) -> bool {
        matches!(self.state, State::Stopping { since } if now - since < STOP_TIMEOUT)
    }

    /// It was told to stop, and has not said that it did.
    pub fn is_stuck(&self) -> bool {
        matches!(self.state, State::Stopping { .. })
    }

    pub fn saw_job_exit(&self) -> bool {
        self.saw_job_exit
    }

    /// Whether the agent has hung up, so that it reports no more ranges.
    pub fn has_gone(&self) -> bool {
        self.agent.as_ref().is_some_and(Agent::has_gone)
    }
}

/// An error's first line is its cause, and the rest its remedy.
fn unusable_because(error: &anyhow::Error) -> Notice {
    let text = format!("{error:#}");
    let (cause, remedy) = text
        .split_once('\n')
        .unwrap_or((&text, "Use --no-agent to trace the host side alone."));
    cann::unusable(cause, remedy)
}
