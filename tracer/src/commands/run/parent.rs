//! Starts the job and the tracer, passes signals on to the job, and waits for both.

use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid, getsid, pipe2, setpgid};
use tracer_analysis::model::Diagnostic;

use super::{Gate, sweeper};
use crate::os::Caller;
use crate::os::signals::is_hang_up_ignored;

const PASSED_ON: [Signal; 6] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
const JOB_ENDED: u8 = b'e';
const STOP: u8 = b's';

/// What the tracer hears from the parent.
pub struct ParentSignals {
    pipe: File,
    pub parent: u32,
    pub has_job_ended: bool,
    pub stops: usize,
}

impl ParentSignals {
    pub fn listen(&mut self) {
        let mut byte = [0];
        match self.pipe.read(&mut byte) {
            Ok(0) => self.stops = self.stops.max(1),
            Ok(_) if byte == [JOB_ENDED] => self.has_job_ended = true,
            Ok(_) => self.stops += 1,
            Err(_) => {}
        }
    }
}

/// Returns the job's exit status as a shell gives it, and the tracer's. This process must have one thread.
///
/// `trace` is called in a child. It is dropped in this process, and if the job cannot be started, never called.
pub fn run(
    words: &[OsString],
    trace: impl FnOnce(Gate, ParentSignals) -> u8,
) -> Result<(u8, u8), (u8, anyhow::Error)> {
    let gate = Gate::create().map_err(|error| (1, error))?;
    let (directory, caller) = (gate.directory.clone(), Caller::find());
    let _leash = sweeper::start(&directory);
    let mut command = caller.command(&words[0]);
    gate.put_before(command.args(&words[1..]), caller.variable("LD_PRELOAD"));

    // Ranks that a launcher leaves running in the background stay ours to find.
    let _ = set_child_subreaper(true);
    let signals: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
    let before = signals
        .thread_swap_mask(SigmaskHow::SIG_BLOCK)
        .unwrap_or(SigSet::empty());
    // SAFETY: the closure makes one system call, and the handler that is set is none.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, move || Ok(before.thread_set_mask()?));
        let _ = signal(Signal::SIGCHLD, SigHandler::SigDfl);
    }
    let outcome = match command.spawn() {
        Ok(job) => supervise(Pid::from_raw(job.id() as i32), &signals, |news| trace(gate, news))
            .map_err(|error| (1, error)),
        Err(error) if error.kind() == ErrorKind::NotFound => Err((
            127,
            anyhow!(
                Diagnostic::new(format!("there is no program {}", words[0].display()))
                    .with_advice("The command to run comes after --.")
            ),
        )),
        Err(error) => Err((126, anyhow!("cannot run {}: {error}", words[0].display()))),
    };
    // Whatever lives on would complain, at each exec, of a preloaded library that has gone.
    if are_all_gone() {
        let _ = Gate::remove(&directory);
    }
    outcome
}

fn supervise(job: Pid, signals: &SigSet, trace: impl FnOnce(ParentSignals) -> u8) -> Result<(u8, u8)> {
    let (reader, writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let news = ParentSignals {
        pipe: reader.into(),
        parent: std::process::id(),
        has_job_ended: false,
        stops: 0,
    };
    // SAFETY: this process has one thread, and the handler that the child sets is none.
    let tracer = match unsafe { fork() }.context("cannot start the tracer")? {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            drop(writer);
            // Out of the foreground, it gets none of the terminal's signals. The others stay blocked.
            let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
            let _ = SigSet::from(Signal::SIGTTOU).thread_block();
            std::process::exit(trace(news).into())
        }
    };
    drop(trace);

    let (mut to_tracer, signals) = (
        File::from(writer),
        SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC)?,
    );
    let (mut job_status, mut tracer_status) = (None, None);
    loop {
        while let Some((pid, status)) = reap() {
            if pid == job {
                job_status = Some(status);
                let _ = to_tracer.write(&[JOB_ENDED]);
            } else if pid == tracer {
                tracer_status = Some(status);
            }
        }
        if let Some(statuses) = job_status.zip(tracer_status) {
            return Ok(statuses);
        }
        let Ok(Some(info)) = signals.read_signal() else {
            continue;
        };
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        // The terminal has sent it to the job as well, but for a hang-up, which only a session's leader gets.
        let is_from_terminal =
            info.ssi_code == libc::SI_KERNEL && !(signal == Signal::SIGHUP && getsid(None) == Ok(getpid()));
        match signal {
            Signal::SIGCHLD => {}
            Signal::SIGHUP if job_status.is_some() && is_hang_up_ignored() => {}
            Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP if job_status.is_some() => {
                _ = to_tracer.write(&[STOP])
            }
            _ if job_status.is_none() && !is_from_terminal && info.ssi_pid as i32 != job.as_raw() => {
                _ = kill(job, signal)
            }
            _ => {}
        }
    }
}

/// A job's helpers, such as Python's resource tracker, outlive it by a moment.
fn are_all_gone() -> bool {
    (0..30).any(|_| {
        while reap().is_some() {}
        let are_gone = waitpid(None, Some(WaitPidFlag::WNOHANG)) == Err(Errno::ECHILD);
        thread::sleep(Duration::from_millis(if are_gone { 0 } else { 10 }));
        are_gone
    })
}

fn reap() -> Option<(Pid, u8)> {
    match waitpid(None, Some(WaitPidFlag::WNOHANG)).ok()? {
        WaitStatus::Exited(pid, code) => Some((pid, code as u8)),
        WaitStatus::Signaled(pid, signal, _) => Some((pid, 128 + signal as u8)),
        _ => None,
    }
}
