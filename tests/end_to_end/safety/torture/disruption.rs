//! One command, and the signal that disrupts it.

use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use harness::{Job, Random, RunningTracer, Stream, Trace, settings, wait_until};

use super::command::TracerCommand;
use super::job_kind::JobKind;
use crate::safety::intercept::{intercept_tracer, signal_group, start_in_group};
use crate::safety::support::{is_ptraced, status_field, wait_until_halted};

/// The phase of its work that a tracer is in.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Phase {
    Starting,
    /// A thread of the job is under ptrace.
    Holding,
    /// The job is connecting, and loading the agent.
    Loading,
    /// MSPTI is started, probes are placed, and the first step is waited for.
    Arming,
    Recording,
    /// The last records are waited for, and MSPTI is stopped.
    Draining,
    /// The file is finished, and the probes are removed.
    Detaching,
    /// Any instant of a command that does not print its phases.
    Running,
    /// The signal came too late.
    Ended,
}

/// The signal that a tracer gets.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Signal {
    Kill,
    Stop,
    Interrupt,
}

/// A command to run, and when and how to disrupt it with a signal.
#[derive(Debug)]
pub struct Disruption {
    pub signal: Signal,
    target_phase: Phase,
    /// The time from the start of that phase to the signal. In `Holding`, system calls are counted instead.
    delay: Duration,
    system_call: u32,
    /// Whether the child that holds a thread is hit too, as by Ctrl-Z.
    hits_group: bool,
    /// Whether a stopped tracer gets SIGCONT in the end. Otherwise it gets SIGKILL.
    is_continued: bool,
    pub command: TracerCommand,
}

/// The phase in which the signal really arrived, and whether a partial trace was left and checked.
pub struct DisruptionResult {
    pub phase: Phase,
    pub opened_partial_file: bool,
}

impl Phase {
    pub const ALL: [Self; 9] = {
        use Phase::*;
        [
            Starting, Holding, Loading, Arming, Recording, Draining, Detaching, Running, Ended,
        ]
    };

    /// What `attach -v` prints as the phase begins.
    fn log_line(self) -> Option<&'static str> {
        match self {
            Self::Starting | Self::Holding | Self::Running | Self::Ended => None,
            Self::Loading => Some("borrowed "),
            Self::Arming => Some("Attached to pid"),
            Self::Recording => Some("recording step"),
            Self::Draining => Some("waiting for the last records"),
            Self::Detaching => Some("writing"),
        }
    }

    fn shown_by(log: &str) -> Self {
        let is_shown = |phase: &Self| phase.log_line().is_some_and(|log_line| log.contains(log_line));
        Self::ALL.into_iter().rfind(is_shown).unwrap_or(Self::Starting)
    }
}

impl Disruption {
    /// Chooses a random disruption. `is_first_load` says that the job has no agent yet.
    pub fn choose(random: &mut Random, is_first_load: bool, kind: JobKind) -> Self {
        use Phase::*;
        let command = TracerCommand::choose(random, kind);
        let target_phase = if !command.has_phases() {
            Running
        } else if is_first_load {
            random.pick(&[
                Starting, Holding, Holding, Holding, Holding, Loading, Loading, Arming,
            ])
        } else {
            random.pick(&[
                Starting, Holding, Holding, Loading, Arming, Recording, Draining, Detaching,
            ])
        };
        // Phases last from under a millisecond to tens of them, so the delay's scale is random too.
        let max_delay_us = random.pick(match target_phase {
            Loading => &[100, 1_000],
            Running => &[100_000, 600_000],
            _ => &[1_000, 10_000, 30_000],
        });
        Self {
            signal: random.pick(&[
                Signal::Kill,
                Signal::Kill,
                Signal::Kill,
                Signal::Stop,
                Signal::Stop,
                Signal::Interrupt,
            ]),
            target_phase,
            delay: Duration::from_micros(random.below(max_delay_us).into()) * settings::time_scale(),
            system_call: random.below(if is_first_load { 25 } else { 16 }),
            hits_group: random.below(4) > 0,
            is_continued: random.below(2) > 0,
            command,
        }
    }

    /// Starts the command, sends the signal, and returns when the tracer has ended.
    pub fn run(&self, job: &Job) -> DisruptionResult {
        let (tracer, log_when_hit) = if self.target_phase == Phase::Holding {
            let (tracer, sent) =
                intercept_tracer(self.command.tracer(job), job, self.system_call, |tracer| {
                    self.send(tracer)
                });
            (tracer, sent.is_none().then(String::new))
        } else {
            let tracer = self.start(job);
            let log = tracer.process().text(Stream::Stderr);
            self.send(&tracer);
            (tracer, Some(log))
        };

        let was_stopped = self.signal == Signal::Stop && self.resolve_stop(&tracer, job);
        let outcome = tracer.wait();
        let was_killed = matches!(outcome.status.signal(), Some(libc::SIGKILL | libc::SIGINT));
        // A tracer that is told to stop before it has recorded anything fails, and so may one that was stopped.
        let may_fail = self.command.may_fail()
            || self.signal == Signal::Interrupt
            || (was_stopped && !self.command.has_phases());
        let code = outcome.status.code();
        assert!(
            was_killed || matches!(code, Some(0 | 3)) || (may_fail && code == Some(1)),
            "{}",
            outcome.status
        );

        let has_taken_effect =
            was_killed || was_stopped || (self.signal == Signal::Interrupt && code != Some(0));
        let phase = match log_when_hit {
            None => Phase::Holding,
            Some(_) if !has_taken_effect => Phase::Ended,
            Some(_) if self.target_phase == Phase::Running => Phase::Running,
            Some(log) => Phase::shown_by(&log),
        };
        let files = outcome.files();
        let has_recorded = (Phase::Recording..=Phase::Detaching).contains(&phase);
        let partial = files
            .iter()
            .find(|file| has_recorded && file.extension().is_some_and(|extension| extension == "partial"));
        if let Some(partial) = partial {
            let trace = Trace::load(partial);
            assert!(
                trace.metadata.contains_key("npu-trace.format"),
                "the partial file does not say what it is"
            );
        }
        DisruptionResult {
            phase,
            opened_partial_file: partial.is_some(),
        }
    }

    /// Starts the command, and returns at the moment for the signal.
    pub fn start(&self, job: &Job) -> RunningTracer {
        let tracer = start_in_group(self.command.tracer(job));
        if let Some(log_line) = self.target_phase.log_line() {
            tracer.wait_for(log_line);
        }
        thread::sleep(self.delay);
        tracer
    }

    fn send(&self, tracer: &RunningTracer) {
        let pid = tracer.process().pid();
        let signal = match self.signal {
            Signal::Kill => libc::SIGKILL,
            Signal::Stop => libc::SIGSTOP,
            Signal::Interrupt => libc::SIGINT,
        };
        if self.hits_group {
            signal_group(tracer, signal);
        }
        // It may not lead its group yet.
        // SAFETY: `kill` touches no memory, and the process has not been waited for.
        unsafe { libc::kill(pid as i32, signal) };
    }

    /// Asserts that the job does not wait for a stopped tracer. Returns false if the tracer had ended.
    fn resolve_stop(&self, tracer: &RunningTracer, job: &Job) -> bool {
        let pid = tracer.process().pid();
        wait_until_halted(pid);
        if !status_field(pid, "State").is_some_and(|state| state.starts_with('T')) {
            return false;
        }
        wait_until("the borrowed thread is released", || {
            (!is_ptraced(job.pid())).then_some(())
        });
        job.wait_for_steps(2);
        let final_signal = if self.is_continued {
            libc::SIGCONT
        } else {
            libc::SIGKILL
        };
        signal_group(tracer, final_signal);
        tracer.signal(final_signal);
        true
    }
}
