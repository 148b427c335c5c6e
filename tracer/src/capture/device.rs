//! The life of the device's source within a capture. Whatever goes wrong with it becomes a notice,
//! and the host side carries on.

use super::{Job, Options};
use crate::sources::Clock;
use crate::sources::agent::{Agent, News};
use crate::target::cann::{self, Mspti};
use crate::timeline::assemble::Assembler;
use crate::timeline::event::Event;
use crate::timeline::{Notice, SECOND, Time};

/// A device may take ten seconds to answer the driver, and MSPTI asks it more than once.
const ANSWER_TIMEOUT: Time = 30 * SECOND;
const STOP_TIMEOUT: Time = 15 * SECOND;

pub struct Device {
    link: Option<(Agent, Mspti)>,
    state: State,
    saw_job_exit: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Starting { since: Time },
    Running,
    Stopping { since: Time },
    Over,
}

impl Device {
    /// Loads the agent, if it is wanted and there is a usable MSPTI for it to drive.
    pub fn connect(job: &Job, options: &Options, notices: &mut Vec<Notice>) -> Self {
        let link = (!options.no_agent)
            .then(|| Self::link(job).map_err(|notice| notices.push(notice)).ok())
            .flatten();
        Self { state: if link.is_some() { State::Idle } else { State::Over }, link, saw_job_exit: false }
    }

    fn link(job: &Job) -> Result<(Agent, Mspti), Notice> {
        let Some(install) = &job.install else {
            let advice =
                job.point_elsewhere(false).unwrap_or_else(|| "Use --no-agent if that is as expected.".into());
            return Err(cann::unusable("this process has not loaded CANN", advice));
        };
        let mspti = install.mspti(&job.process, &job.maps, &job.environment)?;
        if mspti.is_old_generation {
            return Err(cann::unusable(
                "this MSPTI is too old: it is from before CANN 9",
                "Upgrade CANN, or use --no-agent.",
            ));
        }
        match Agent::connect(&job.process, &job.maps) {
            Ok(agent) => Ok((agent, mspti)),
            Err(error) => Err(unusable_because(&error)),
        }
    }

    pub fn start(&mut self, now: Time, notices: &mut Vec<Notice>) {
        if let (State::Idle, Some((agent, mspti))) = (self.state, &mut self.link) {
            self.state = State::Starting { since: now };
            if let Err(error) = agent.start(mspti, now) {
                notices.push(unusable_because(&error));
                self.state = State::Over;
            }
        }
    }

    pub fn stop(&mut self, now: Time) {
        if let (State::Starting { .. } | State::Running, Some((agent, _))) = (self.state, &mut self.link) {
            agent.stop();
            self.state = State::Stopping { since: now };
        }
    }

    /// Acts on what the agent has said.
    pub fn listen(&mut self, clock: &Clock, assembler: &mut Assembler, notices: &mut Vec<Notice>) {
        let Some((agent, _)) = self.link.as_mut().filter(|_| self.state != State::Over) else { return };
        let now = clock.now();
        let failure = match (agent.news(), self.state) {
            (None, State::Starting { since }) if now - since > ANSWER_TIMEOUT => {
                agent.stop();
                cann::unusable("MSPTI did not start within 30 s", "The device or its driver may be stuck.")
            }
            (None, _) | (Some(News::Started { .. }), State::Stopping { .. }) => return,
            (Some(News::Started { last_stale_id, has_collectives }), _) => {
                if !has_collectives {
                    notices.push(Notice::missing(
                        "no_collectives",
                        "this MSPTI does not report collectives on the device",
                    ));
                }
                assembler.device_started(now, last_stale_id);
                return self.state = State::Running;
            }
            (Some(News::Stopped), state) => {
                self.saw_job_exit = !matches!(state, State::Stopping { .. });
                return self.state = State::Over;
            }
            (Some(News::Gone), _) => {
                Notice::missing("no_device_data", "the job ended without handing over MSPTI's last records")
            }
            (Some(News::Failed(notice)), _) => notice,
        };
        // An agent that went before it was started has cost nothing that the job's end does not explain.
        if self.state != State::Idle {
            notices.push(failure);
        }
        assembler.device_stopped(agent.watermark());
        agent.stop();
        self.state = State::Over;
    }

    pub fn fetch(&mut self, clock: &Clock) -> Option<Event> {
        self.link.as_mut().filter(|_| self.state != State::Idle)?.0.fetch(clock)
    }

    pub fn decode(&mut self, clock: &Clock, emit: impl FnMut(Event)) {
        if let Some((agent, _)) = &mut self.link {
            agent.decode(clock, emit);
        }
    }

    /// Nothing is waited for from a source that is not running.
    pub fn watermark(&self) -> Time {
        self.link.as_ref().filter(|_| self.is_running()).map_or(Time::MAX, |(agent, _)| agent.watermark())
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
}

/// An error's first line is its cause, and the rest its remedy.
fn unusable_because(error: &anyhow::Error) -> Notice {
    let text = format!("{error:#}");
    let (cause, remedy) =
        text.split_once('\n').unwrap_or((&text, "Use --no-agent to trace the host side alone."));
    cann::unusable(cause, remedy)
}
