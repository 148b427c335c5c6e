//! One command, and the signal that hits it.

use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use harness::{Job, Random, RunningTracer, Stream, Trace, settings, wait_until};

use super::command::Command;
use super::kind::Kind;
use crate::safety::ambush::{ambush_tracer, signal_group, start_in_group};
use crate::safety::support::{is_held, status_field, wait_until_halted};

/// Where a tracer is in its life.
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
    /// The blow came too late.
    Ended,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Signal {
    Kill,
    Stop,
    Interrupt,
}

#[derive(Debug)]
pub struct Blow {
    pub signal: Signal,
    aim: Phase,
    /// When, after the start of that phase. In `Holding`, system calls are counted instead.
    delay: Duration,
    system_call: u32,
    /// Whether the child that holds a thread is hit too, as by Ctrl-Z.
    hits_group: bool,
    /// What a stopped tracer gets in the end.
    is_continued: bool,
    pub command: Command,
}

pub struct Landing {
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
    fn sign(self) -> Option<&'static str> {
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
        let is_shown = |phase: &Self| phase.sign().is_some_and(|sign| log.contains(sign));
        Self::ALL.into_iter().rfind(is_shown).unwrap_or(Self::Starting)
    }
}

impl Blow {
    pub fn choose(random: &mut Random, is_first_load: bool, kind: Kind) -> Self {
        use Phase::*;
        let command = Command::choose(random, kind);
        let aim = match is_first_load {
            _ if !command.has_phases() => Running,
            true => random.pick(&[
                Starting, Holding, Holding, Holding, Holding, Loading, Loading, Arming,
            ]),
            false => random.pick(&[
                Starting, Holding, Holding, Loading, Arming, Recording, Draining, Detaching,
            ]),
        };
        // Phases last from under a millisecond to tens of them, so the delay's scale is random too.
        let longest_us = random.pick(match aim {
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
            aim,
            delay: Duration::from_micros(random.below(longest_us).into()) * settings::time_scale(),
            system_call: random.below(if is_first_load { 25 } else { 16 }),
            hits_group: random.below(4) > 0,
            is_continued: random.below(2) > 0,
            command,
        }
    }

    /// Returns when the tracer has ended.
    pub fn strike(&self, job: &Job) -> Landing {
        let (tracer, log_when_hit) = if self.aim == Phase::Holding {
            let (tracer, sent) = ambush_tracer(self.command.tracer(job), job, self.system_call, |it| {
                self.send(it)
            });
            (tracer, sent.is_none().then(String::new))
        } else {
            let tracer = self.start(job);
            let log = tracer.process().text(Stream::Stderr);
            self.send(&tracer);
            (tracer, Some(log))
        };

        let was_stopped = self.signal == Signal::Stop && self.see_stop_through(&tracer, job);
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

        let has_landed = was_killed || was_stopped || (self.signal == Signal::Interrupt && code != Some(0));
        let phase = match log_when_hit {
            None => Phase::Holding,
            Some(_) if !has_landed => Phase::Ended,
            Some(_) if self.aim == Phase::Running => Phase::Running,
            Some(log) => Phase::shown_by(&log),
        };
        let files = outcome.files();
        let has_recorded = (Phase::Recording..=Phase::Detaching).contains(&phase);
        let partial = files
            .iter()
            .find(|file| has_recorded && file.extension().is_some_and(|it| it == "partial"));
        if let Some(partial) = partial {
            let trace = Trace::load(partial);
            assert!(
                trace.metadata.contains_key("npu-trace.format"),
                "the partial file does not say what it is"
            );
        }
        Landing {
            phase,
            opened_partial_file: partial.is_some(),
        }
    }

    /// Returns at the instant that is aimed at.
    pub fn start(&self, job: &Job) -> RunningTracer {
        let tracer = start_in_group(self.command.tracer(job));
        self.aim.sign().into_iter().for_each(|sign| tracer.wait_for(sign));
        thread::sleep(self.delay);
        tracer
    }

    fn send(&self, tracer: &RunningTracer) {
        let (pid, signal) = (
            tracer.process().pid(),
            [libc::SIGKILL, libc::SIGSTOP, libc::SIGINT][self.signal as usize],
        );
        if self.hits_group {
            signal_group(tracer, signal);
        }
        // It may not lead its group yet.
        // SAFETY: `kill` touches no memory, and the process has not been waited for.
        unsafe { libc::kill(pid as i32, signal) };
    }

    /// Asserts that the job does not wait for a stopped tracer. Returns false if the tracer had ended.
    fn see_stop_through(&self, tracer: &RunningTracer, job: &Job) -> bool {
        let pid = tracer.process().pid();
        wait_until_halted(pid);
        if !status_field(pid, "State").is_some_and(|state| state.starts_with('T')) {
            return false;
        }
        wait_until("the borrowed thread is released", || {
            (!is_held(job.pid())).then_some(())
        });
        job.wait_for_steps(2);
        let last = if self.is_continued {
            libc::SIGCONT
        } else {
            libc::SIGKILL
        };
        signal_group(tracer, last);
        tracer.signal(last);
        true
    }
}
