//! Starts the job and the tracer, passes signals on to the job, and waits for both.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid, getsid, setpgid};
use tracer_analysis::model::Diagnostic;

use super::gate::Gate;
use super::pipe::{self, ParentSignals, SignalSender};
use super::sweeper;
use crate::os::signals::is_hang_up_ignored;
use crate::os::{Caller, threads};

const FORWARDED_SIGNALS: [Signal; 6] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

// Exit statuses, as a shell gives them.
const FAILED: u8 = 1;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// The number of the signal is added to this.
const KILLED_BY_SIGNAL: u8 = 128;

/// A job's helpers, such as Python's resource tracker, outlive it by a moment. They are checked for this many times.
const MAX_HELPER_CHECKS: usize = 30;
const HELPER_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// How the job's command and the tracer exited, as a shell would give it.
pub struct ExitStatuses {
    pub job: u8,
    pub tracer: u8,
}

/// Why the job or the tracer could not be started or waited for.
pub struct LaunchFailure {
    /// The exit status that a shell would give.
    pub status: u8,
    pub error: anyhow::Error,
}

/// A child that has ended.
struct EndedChild {
    pid: Pid,
    status: u8,
}

/// Who sent a signal to the parent.
#[derive(Clone, Copy, PartialEq)]
enum SignalOrigin {
    /// The terminal, which has sent it to the job as well.
    Terminal,
    Job,
    Other,
}

/// What the parent does about a signal.
#[derive(Debug, PartialEq)]
enum SignalAction {
    Ignore,
    ForwardToJob,
    StopTracer,
}

/// Runs the command, which is a program and its arguments, and returns when it and the tracer have exited.
///
/// `trace` is called in a forked child, and returns that child's exit status. It is dropped in this process, and it
/// is never called if the job cannot be started. This process must have only one thread.
pub fn launch(
    words: &[OsString],
    trace: impl FnOnce(Gate, ParentSignals) -> u8,
) -> Result<ExitStatuses, LaunchFailure> {
    let program = &words[0];
    let gate = Gate::create()?;
    let gate_directory = gate.directory().to_owned();
    let caller = Caller::find();
    let _sweeper_hold = sweeper::start(&gate_directory);
    let mut command = caller.command(program);
    command.args(&words[1..]);
    gate.preload_into(&mut command, caller.variable("LD_PRELOAD"));

    // Ranks that a launcher leaves running in the background become our children, so that we can still find them.
    let _ = set_child_subreaper(true);
    let blocked = block_signals_except_in(&mut command);
    let result = match command.spawn() {
        Ok(job) => {
            let job = Pid::from_raw(job.id() as i32);
            supervise(job, &blocked, |parent| trace(gate, parent)).map_err(LaunchFailure::from)
        }
        Err(error) => Err(LaunchFailure::of_spawn(program, &error)),
    };
    // A process that lives on would print an error, at each exec, about a preloaded library that has gone.
    if have_all_children_ended() {
        let _ = Gate::remove(&gate_directory);
    }
    result
}

impl LaunchFailure {
    fn of_spawn(program: &OsStr, error: &io::Error) -> Self {
        let program = program.display();
        if error.kind() == ErrorKind::NotFound {
            let diagnostic = Diagnostic::new(format!("there is no program {program}"))
                .with_advice("The command to run comes after --.");
            Self {
                status: NOT_FOUND,
                error: diagnostic.into(),
            }
        } else {
            Self {
                status: CANNOT_EXECUTE,
                error: anyhow!("cannot run {program}: {error}"),
            }
        }
    }
}

impl From<anyhow::Error> for LaunchFailure {
    fn from(error: anyhow::Error) -> Self {
        Self {
            status: FAILED,
            error,
        }
    }
}

/// Blocks the signals that the parent will read, and returns them. The job starts with the mask that we had before.
fn block_signals_except_in(job: &mut Command) -> SigSet {
    let blocked: SigSet = FORWARDED_SIGNALS.into_iter().chain([Signal::SIGCHLD]).collect();
    let original_mask = blocked
        .thread_swap_mask(SigmaskHow::SIG_BLOCK)
        .unwrap_or(SigSet::empty());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { job.pre_exec(move || Ok(original_mask.thread_set_mask()?)) };
    // If SIGCHLD was ignored, the kernel would discard the job's exit status.
    // SAFETY: the default action runs no code of ours.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
    blocked
}

fn supervise(job: Pid, blocked: &SigSet, trace: impl FnOnce(ParentSignals) -> u8) -> Result<ExitStatuses> {
    let (to_tracer, from_parent) = pipe::open()?;
    // SAFETY: this process has one thread, so the child can use everything that the parent could.
    let tracer = match unsafe { fork() }.context("cannot start the tracer")? {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            drop(to_tracer);
            // Outside the foreground process group, the tracer gets none of the terminal's signals. The signals
            // that the parent blocked stay blocked.
            let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
            let _ = SigSet::from(Signal::SIGTTOU).thread_block();
            std::process::exit(exit_status_of(|| trace(from_parent)).into())
        }
    };
    // This closes our copy of the gate's socket. If the tracer dies, no process of the job then waits there.
    drop(trace);
    wait_for_both(job, tracer, to_tracer, blocked)
}

/// A panic must not unwind out of the tracer's work: the code around it belongs to the parent.
fn exit_status_of(trace: impl FnOnce() -> u8) -> u8 {
    threads::catch_panic(|| Ok(trace())).unwrap_or(FAILED)
}

fn wait_for_both(
    job: Pid,
    tracer: Pid,
    mut to_tracer: SignalSender,
    blocked: &SigSet,
) -> Result<ExitStatuses> {
    let signals = SignalFd::with_flags(blocked, SfdFlags::SFD_CLOEXEC)?;
    let mut job_status = None;
    let mut tracer_status = None;
    loop {
        while let Some(child) = reap() {
            if child.pid == job {
                job_status = Some(child.status);
                to_tracer.send_command_ended();
            } else if child.pid == tracer {
                tracer_status = Some(child.status);
            }
        }
        if let Some((job, tracer)) = job_status.zip(tracer_status) {
            return Ok(ExitStatuses { job, tracer });
        }

        let Ok(Some(info)) = signals.read_signal() else {
            continue;
        };
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        let action = match job_status {
            None => action_while_job_runs(signal, origin_of(&info, signal, job)),
            Some(_) => action_after_job(signal, is_hang_up_ignored()),
        };
        match action {
            SignalAction::Ignore => {}
            SignalAction::ForwardToJob => {
                let _ = kill(job, signal);
            }
            SignalAction::StopTracer => to_tracer.send_stop(),
        }
    }
}

fn origin_of(info: &siginfo, signal: Signal, job: Pid) -> SignalOrigin {
    // A terminal sends its hang-up only to the leader of the session. If we are that, the job has not got it.
    let is_only_for_us = signal == Signal::SIGHUP && getsid(None) == Ok(getpid());
    if info.ssi_code == libc::SI_KERNEL && !is_only_for_us {
        SignalOrigin::Terminal
    } else if info.ssi_pid as i32 == job.as_raw() {
        SignalOrigin::Job
    } else {
        SignalOrigin::Other
    }
}

fn action_while_job_runs(signal: Signal, origin: SignalOrigin) -> SignalAction {
    if signal != Signal::SIGCHLD && origin == SignalOrigin::Other {
        SignalAction::ForwardToJob
    } else {
        SignalAction::Ignore
    }
}

fn action_after_job(signal: Signal, is_hang_up_ignored: bool) -> SignalAction {
    match signal {
        Signal::SIGINT | Signal::SIGTERM => SignalAction::StopTracer,
        Signal::SIGHUP if !is_hang_up_ignored => SignalAction::StopTracer,
        _ => SignalAction::Ignore,
    }
}

/// Waits a moment for the job's helpers, and says whether no child is left.
fn have_all_children_ended() -> bool {
    for _ in 0..MAX_HELPER_CHECKS {
        while reap().is_some() {}
        if waitpid(None, Some(WaitPidFlag::WNOHANG)) == Err(Errno::ECHILD) {
            return true;
        }
        thread::sleep(HELPER_CHECK_INTERVAL);
    }
    false
}

/// Collects one child that has ended, if there is one.
fn reap() -> Option<EndedChild> {
    match waitpid(None, Some(WaitPidFlag::WNOHANG)).ok()? {
        WaitStatus::Exited(pid, code) => Some(EndedChild {
            pid,
            status: code as u8,
        }),
        WaitStatus::Signaled(pid, signal, _) => Some(EndedChild {
            pid,
            status: KILLED_BY_SIGNAL + signal as u8,
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::SignalAction::{ForwardToJob, Ignore, StopTracer};
    use super::*;

    #[test]
    fn a_panic_in_the_tracer_is_exit_status_1() {
        assert_eq!(exit_status_of(|| panic!("a fault in the tracer")), 1);
        assert_eq!(exit_status_of(|| 3), 3);
    }

    #[test]
    fn the_job_gets_each_signal_once() {
        assert_eq!(
            action_while_job_runs(Signal::SIGTERM, SignalOrigin::Other),
            ForwardToJob
        );
        assert_eq!(
            action_while_job_runs(Signal::SIGINT, SignalOrigin::Terminal),
            Ignore
        );
        assert_eq!(action_while_job_runs(Signal::SIGUSR1, SignalOrigin::Job), Ignore);
        assert_eq!(
            action_while_job_runs(Signal::SIGCHLD, SignalOrigin::Other),
            Ignore
        );
    }

    #[test]
    fn after_the_job_a_signal_stops_the_tracer_unless_nohup_ignores_it() {
        assert_eq!(action_after_job(Signal::SIGINT, true), StopTracer);
        assert_eq!(action_after_job(Signal::SIGHUP, false), StopTracer);
        assert_eq!(action_after_job(Signal::SIGHUP, true), Ignore);
        assert_eq!(action_after_job(Signal::SIGUSR1, false), Ignore);
    }

    #[test]
    fn a_program_that_cannot_start_gives_the_status_that_a_shell_would() {
        let status = |kind: ErrorKind| LaunchFailure::of_spawn("train".as_ref(), &kind.into()).status;
        assert_eq!(status(ErrorKind::NotFound), 127);
        assert_eq!(status(ErrorKind::PermissionDenied), 126);
    }
}
