//! Loads the agent, and starts and stops MSPTI through it.
//!
//! MSPTI runs at most once in a capture. It is stopped early if the job starts a profiler of its own, or if
//! the device is silent. Whatever goes wrong becomes a notice, and the host side of the capture goes on.

use anyhow::Result;
use tracer_analysis::model::event::Event;
use tracer_analysis::model::{Diagnostic, MILLISECOND, Notice, NoticeKind, SECOND, Time};

use super::silence::SilenceDetector;
use crate::capture::context::CaptureContext;
use crate::capture::deferral::PacedAssembler;
use crate::capture::notices::SILENT_DEVICE_ADVICE;
use crate::capture::options::CaptureOptions;
use crate::capture::process::TracedProcess;
use crate::os::Clock;
use crate::sources::agent::{Activities, Agent, AgentEvent, CHECK_INSTALL, RawRecord, Records};
use crate::sources::vendor_profiler_is_running;
use crate::target::cann::{self, Mspti};

/// A device may take ten seconds to answer the driver, and MSPTI asks it more than once.
const START_TIMEOUT: Time = 30 * SECOND;
const STOP_TIMEOUT: Time = 15 * SECOND;
/// How often the job is checked for a profiler of its own.
const PROFILER_CHECK_INTERVAL: Time = SECOND / 2;
/// That check reads every thread's name, so a monitor makes it less often.
const MONITOR_PROFILER_CHECK_INTERVAL: Time = 3 * SECOND;
/// How often the agent makes MSPTI hand over its records, in milliseconds.
const FLUSH_INTERVAL_MS: u32 = 20;
const MONITOR_FLUSH_INTERVAL_MS: u32 = 50;
/// Records cost less in large batches. So a monitor lets them wait for this long, unless they reach this size first.
const MONITOR_BATCH_TIME: Time = 250 * MILLISECOND;
const MONITOR_BATCH_BYTES: usize = 256 << 10;

/// The source of a capture's kernels and collectives. Without BPF, it is also the source of torch's ranges.
pub struct DeviceSource {
    agent: Option<Agent>,
    mspti: Option<Mspti>,
    activities: Activities,
    state: MsptiState,
    silence: SilenceDetector,
    /// The time of a step. The device may stand still for this long while it waits for other ranks, and then
    /// go on.
    step_time: Time,
    saw_job_exit: bool,
    profiler_checked_at: Time,
    profiler_check_interval: Time,
    /// Whether records may wait until there is a batch of them.
    fetches_in_batches: bool,
    fetched_at: Time,
    /// The last poll has fetched records, and has not left them waiting.
    has_fetched: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum MsptiState {
    NotStarted,
    Starting {
        since: Time,
    },
    Running,
    Stopping {
        since: Time,
    },
    /// MSPTI has stopped, or will never run in this capture.
    Finished,
}

impl DeviceSource {
    /// Loads the agent if there is a usable MSPTI for it to drive, or if it must report the steps.
    ///
    /// A failure to load it is an error only if it must report the steps.
    pub fn connect(
        job: &TracedProcess,
        options: &CaptureOptions,
        reports_steps: bool,
        notices: &mut Vec<Notice>,
    ) -> Result<Self> {
        let is_monitor = options.monitored_kinds.is_some();
        let mut mspti = None;
        if !options.no_agent && options.python.profiler.is_none() {
            match job.usable_mspti(options.allow_old_mspti) {
                Ok(usable) => mspti = Some(usable),
                Err(notice) => notices.push(notice),
            }
        }
        let mut agent = None;
        if mspti.is_some() || reports_steps {
            let flush_interval = if is_monitor {
                MONITOR_FLUSH_INTERVAL_MS
            } else {
                FLUSH_INTERVAL_MS
            };
            match Agent::connect(&job.process, &job.maps, reports_steps, flush_interval) {
                Ok(connected) => agent = Some(connected),
                Err(error) if reports_steps => return Err(error),
                Err(error) => {
                    notices.push(unusable_because(&error));
                    mspti = None;
                }
            }
        }
        Ok(Self {
            agent,
            state: if mspti.is_some() {
                MsptiState::NotStarted
            } else {
                MsptiState::Finished
            },
            mspti,
            activities: options.activities(),
            silence: SilenceDetector::default(),
            step_time: 0,
            saw_job_exit: false,
            profiler_checked_at: 0,
            profiler_check_interval: if is_monitor {
                MONITOR_PROFILER_CHECK_INTERVAL
            } else {
                PROFILER_CHECK_INTERVAL
            },
            fetches_in_batches: is_monitor && !reports_steps,
            fetched_at: 0,
            has_fetched: false,
        })
    }

    pub fn has_mspti(&self) -> bool {
        self.mspti.is_some()
    }

    /// Whether MSPTI is from before CANN 9. Launches must then be found by probes, and paired with kernels by
    /// order.
    pub fn is_old_generation(&self) -> bool {
        self.mspti.as_ref().is_some_and(|mspti| mspti.is_old_generation)
    }

    /// Asks the agent to start MSPTI. Its answer comes through [`Self::check_agent`].
    pub fn start(&mut self, context: &mut CaptureContext, now: Time) {
        let (MsptiState::NotStarted, Some(agent), Some(mspti)) = (self.state, &mut self.agent, &self.mspti)
        else {
            return;
        };
        let process = &context.job.process;
        let requested = if vendor_profiler_is_running(process) {
            Err(cann::unusable(
                "the job's own profiler is recording",
                "Attach again when it has finished.",
            ))
        } else {
            agent
                .start(process, mspti, self.activities, now)
                .map_err(|error| unusable_because(&error))
        };
        match requested {
            Ok(()) => self.state = MsptiState::Starting { since: now },
            Err(notice) => {
                self.state = MsptiState::Finished;
                context.notices.push(notice);
            }
        }
    }

    /// Asks the agent to stop MSPTI once the device has reported what has been launched.
    pub fn stop(&mut self, now: Time) {
        let stall_timeout = self.step_time.max(SECOND);
        self.stop_with(now, |agent| agent.stop(stall_timeout));
    }

    /// Stops MSPTI without waiting for the device.
    fn abandon(&mut self, assembler: &mut PacedAssembler, unanswered_launches: u64, now: Time) {
        let known_until = self.mspti_watermark();
        assembler.change(move |assembler| assembler.device_stopped(known_until));
        self.stop_with(now, |agent| agent.abandon(unanswered_launches));
    }

    fn stop_with(&mut self, now: Time, send_command: impl FnOnce(&mut Agent)) {
        if let (MsptiState::Starting { .. } | MsptiState::Running, Some(agent)) =
            (self.state, &mut self.agent)
        {
            send_command(agent);
            self.state = MsptiState::Stopping { since: now };
        }
    }

    /// Stops MSPTI if the job has started a profiler of its own. `was_seen_by_probe` says that this is
    /// already known.
    pub fn yield_to_other_profiler(
        &mut self,
        context: &mut CaptureContext,
        was_seen_by_probe: bool,
        now: Time,
    ) {
        let is_check_due = now - self.profiler_checked_at > self.profiler_check_interval;
        if !self.is_running() || !(was_seen_by_probe || is_check_due) {
            return;
        }
        self.profiler_checked_at = now;
        if was_seen_by_probe || vendor_profiler_is_running(&context.job.process) {
            self.abandon(&mut context.assembler, 0, now);
            context.notices.push(cann::stopped_for_other_profiler());
        }
    }

    /// Stops MSPTI if the device is silent, and otherwise acts on the agent's next event.
    pub fn check_agent(&mut self, context: &mut CaptureContext) {
        let assembler = &mut context.assembler;
        self.step_time = assembler.position().step_time.unwrap_or(0);
        let now = context.clock.now();
        let notice = match self.silence.unanswered_if_silent(now) {
            Some(launches) if self.is_running() => {
                self.abandon(assembler, launches, now);
                let reason = format!(
                    "the device answered none of {launches} launches, \
                     so MSPTI was stopped to spare the job's memory"
                );
                Some(cann::unusable(reason, SILENT_DEVICE_ADVICE))
            }
            _ => self.handle_agent_event(assembler, now),
        };
        context.notices.extend(notice);
    }

    fn handle_agent_event(&mut self, assembler: &mut PacedAssembler, now: Time) -> Option<Notice> {
        let Some(event) = self.agent.as_mut()?.next_event() else {
            return self.check_start_timeout(assembler, now);
        };
        match event {
            AgentEvent::Started {
                last_stale_id,
                has_kernels,
                has_collectives,
            } => {
                if matches!(self.state, MsptiState::Stopping { .. } | MsptiState::Finished) {
                    return None;
                }
                if !self.activities.device_work {
                    self.state = MsptiState::Running;
                    return None;
                }
                if !has_kernels {
                    self.on_failure(assembler);
                    return Some(cann::unusable("MSPTI refused to record kernels", CHECK_INSTALL));
                }
                assembler.change(move |assembler| assembler.device_started(now, last_stale_id));
                self.state = MsptiState::Running;
                (!has_collectives).then(no_collectives)
            }
            AgentEvent::JobExiting => {
                self.saw_job_exit = true;
                self.state = MsptiState::Finished;
                None
            }
            AgentEvent::Stopped => {
                self.state = MsptiState::Finished;
                None
            }
            AgentEvent::Gone => {
                // If MSPTI was not running, nothing is lost that the job's end does not explain.
                let are_records_lost = !matches!(self.state, MsptiState::NotStarted | MsptiState::Finished);
                self.on_failure(assembler);
                let text = "the job ended without handing over MSPTI's last records";
                are_records_lost.then(|| Notice::warning(NoticeKind::NoDeviceData, text))
            }
            AgentEvent::Failed(notice) => {
                self.on_failure(assembler);
                Some(notice)
            }
        }
    }

    fn check_start_timeout(&mut self, assembler: &mut PacedAssembler, now: Time) -> Option<Notice> {
        let has_timed_out =
            matches!(self.state, MsptiState::Starting { since } if now - since > START_TIMEOUT);
        if !has_timed_out {
            return None;
        }
        self.on_failure(assembler);
        let reason = format!("MSPTI did not start within {} s", START_TIMEOUT / SECOND);
        Some(cann::unusable(reason, "The device or its driver may be stuck."))
    }

    /// Gives up on MSPTI for the rest of the capture.
    fn on_failure(&mut self, assembler: &mut PacedAssembler) {
        if self.state != MsptiState::Finished
            && let Some(agent) = &mut self.agent
        {
            let known_until = agent.watermark();
            assembler.change(move |assembler| assembler.device_stopped(known_until));
            agent.abandon(0);
        }
        self.state = MsptiState::Finished;
    }

    /// Copies the agent's new records out of the job. Returns the loss, if the agent has dropped some.
    pub fn fetch(&mut self, clock: &Clock) -> Option<Event> {
        let now = clock.now();
        let may_wait =
            self.fetches_in_batches && self.is_running() && now - self.fetched_at < MONITOR_BATCH_TIME;
        let agent = self.agent.as_mut()?;
        self.has_fetched = !may_wait || agent.waiting_bytes() >= MONITOR_BATCH_BYTES;
        if !self.has_fetched {
            return None;
        }
        self.fetched_at = now;
        agent.fetch(clock)
    }

    /// Returns the fetched records, and shows each to `visit`.
    pub fn skim(&mut self, clock: &Clock, mut visit: impl FnMut(&RawRecord)) -> Records<'_> {
        let Some(agent) = self.agent.as_ref().filter(|_| self.has_fetched) else {
            return Records::default();
        };
        Records::skim(agent.fetched(), |record| {
            self.silence.on_record(record, clock);
            visit(record);
        })
    }

    /// Before CANN 9, MSPTI has no record of most launches, and the probes count them as tasks instead.
    pub fn count_tasks(&mut self, tasks: u64, now: Time) {
        if tasks > 0 {
            self.silence.count_launches(tasks, now);
        }
    }

    /// How far MSPTI's host records have come. While it is not running, nothing needs to wait for it.
    pub fn mspti_watermark(&self) -> Time {
        if self.is_running() {
            self.agent_watermark()
        } else {
            Time::MAX
        }
    }

    /// How far the agent's records have come, including torch's ranges where it reports them.
    pub fn agent_watermark(&self) -> Time {
        self.agent.as_ref().map_or(Time::MAX, Agent::watermark)
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.state, MsptiState::Starting { .. })
    }

    pub fn is_running(&self) -> bool {
        self.state == MsptiState::Running
    }

    /// Whether MSPTI is stopping, and its last records are still worth waiting for.
    pub fn is_stopping(&self, now: Time) -> bool {
        matches!(self.state, MsptiState::Stopping { since } if now - since < STOP_TIMEOUT)
    }

    /// Whether MSPTI was asked to stop, and has not confirmed that it did.
    pub fn is_stuck(&self) -> bool {
        matches!(self.state, MsptiState::Stopping { .. })
    }

    pub fn saw_job_exit(&self) -> bool {
        self.saw_job_exit
    }

    /// Whether the agent has closed its connection, so that it reports no more ranges.
    pub fn has_agent_gone(&self) -> bool {
        self.agent.as_ref().is_some_and(Agent::has_gone)
    }
}

fn no_collectives() -> Notice {
    let text = "this MSPTI does not report collectives, so their time on the device shows as idle";
    Notice::warning(NoticeKind::NoCollectives, text).with_advice("CANN 8.2 and later do.")
}

/// The notice that there is no device data because of `error`.
fn unusable_because(error: &anyhow::Error) -> Notice {
    let Diagnostic { text, advice } = Diagnostic::of(error);
    let advice = advice.unwrap_or_else(|| "Use --no-agent to trace the host side alone.".into());
    cann::unusable(text, advice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_that_cannot_be_loaded_keeps_the_advice_of_its_error() {
        let cause = Diagnostic::new("a debugger is attached").with_advice("Detach it.");
        let notice = unusable_because(&anyhow::Error::from(cause).context("cannot load the agent"));

        let text = "no device data: cannot load the agent: a debugger is attached";
        assert_eq!(notice.diagnostic, Diagnostic::new(text).with_advice("Detach it."));
    }
}
