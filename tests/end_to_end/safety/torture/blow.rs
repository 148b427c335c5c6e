//! One attach, and the signal that hits it.

use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use harness::{Job, Random, RunningTracer, Stream, Trace, Tracer, settings, wait_until};

use crate::safety::ambush::{ambush, signal_group, start_in_group};
use crate::safety::support::{is_held, status_field, wait_until_halted};

const INSIDE: [&str; 5] = [
    "",
    "--with-flops --with-modules",
    "--profile-memory --record-shapes",
    "--step-marker py:Job.train",
    "--l2-cache",
];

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
    /// The blow came too late.
    Ended,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Signal {
    Kill,
    Stop,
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
    level: u32,
    /// Options that use the bridge to Python.
    inside: &'static str,
}

pub struct Landing {
    pub phase: Phase,
    pub opened_partial_file: bool,
}

impl Phase {
    pub const ALL: [Self; 8] = {
        use Phase::*;
        [Starting, Holding, Loading, Arming, Recording, Draining, Detaching, Ended]
    };

    /// What `attach -v` prints as the phase begins.
    fn sign(self) -> Option<&'static str> {
        match self {
            Self::Starting | Self::Holding | Self::Ended => None,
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
    pub fn choose(random: &mut Random, is_first_load: bool, has_python: bool) -> Self {
        use Phase::*;
        let aim = match is_first_load {
            true => random.pick(&[Starting, Holding, Holding, Holding, Holding, Loading, Loading, Arming]),
            false => {
                random.pick(&[Starting, Holding, Holding, Loading, Arming, Recording, Draining, Detaching])
            }
        };
        // Phases last from under a millisecond to tens of them, so the delay's scale is random too.
        let longest_us = random.pick(if aim == Loading { &[100, 1_000] } else { &[1_000, 10_000, 30_000] });
        Self {
            signal: random.pick(&[Signal::Kill, Signal::Kill, Signal::Stop]),
            aim,
            delay: Duration::from_micros(random.below(longest_us).into()) * settings::time_scale(),
            system_call: random.below(if is_first_load { 25 } else { 16 }),
            hits_group: random.below(4) > 0,
            is_continued: random.below(2) > 0,
            level: random.pick(&[0, 0, 1, 2]),
            inside: if has_python { random.pick(&INSIDE) } else { "" },
        }
    }

    /// Returns when the tracer has ended.
    pub fn strike(&self, job: &Job) -> Landing {
        let arguments = format!("-v --iterations 3 --level {} {}", self.level, self.inside);
        let (tracer, was_held) = if self.aim == Phase::Holding {
            let (tracer, sent) = ambush(job, &arguments, self.system_call, |tracer| self.send(tracer));
            (tracer, sent.is_some())
        } else {
            let tracer = start_in_group(Tracer::attach(job, &arguments));
            self.aim.sign().into_iter().for_each(|sign| tracer.wait_for(sign));
            thread::sleep(self.delay);
            self.send(&tracer);
            (tracer, false)
        };

        let log_when_stopped =
            (self.signal == Signal::Stop).then(|| self.see_stop_through(&tracer, job)).flatten();
        let outcome = tracer.wait();
        let was_killed = outcome.status.signal() == Some(libc::SIGKILL);
        assert!(was_killed || matches!(outcome.status.code(), Some(0 | 3)), "{}", outcome.status);

        let log = log_when_stopped.or(was_killed.then(|| outcome.stderr.clone()));
        let phase =
            if was_held { Phase::Holding } else { log.map_or(Phase::Ended, |log| Phase::shown_by(&log)) };
        let files = outcome.files();
        let partial =
            files.iter().find(|file| file.extension().unwrap() == "partial" && phase >= Phase::Recording);
        if let Some(partial) = partial {
            let trace = Trace::load(partial);
            assert!(
                trace.metadata.contains_key("npu-trace.format"),
                "the partial file does not say what it is"
            );
        }
        Landing { phase, opened_partial_file: partial.is_some() }
    }

    fn send(&self, tracer: &RunningTracer) {
        let (pid, signal) = (tracer.process().pid(), [libc::SIGKILL, libc::SIGSTOP][self.signal as usize]);
        if self.hits_group {
            signal_group(tracer, signal);
        }
        // It may not lead its group yet.
        // SAFETY: `kill` touches no memory, and the process has not been waited for.
        unsafe { libc::kill(pid as i32, signal) };
    }

    /// Asserts that the job does not wait for a stopped tracer. Returns the tracer's log, unless it had ended.
    fn see_stop_through(&self, tracer: &RunningTracer, job: &Job) -> Option<String> {
        let pid = tracer.process().pid();
        wait_until_halted(pid);
        status_field(pid, "State").filter(|state| state.starts_with('T'))?;
        wait_until("the borrowed thread is released", || (!is_held(job.pid())).then_some(()));
        job.wait_for_steps(2);
        let log = tracer.process().text(Stream::Stderr);
        let last = if self.is_continued { libc::SIGCONT } else { libc::SIGKILL };
        signal_group(tracer, last);
        tracer.signal(last);
        Some(log)
    }
}
