//! Borrows one thread of the job. The comment at each step says what happens if we die right after it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::Diagnostic;

use super::arch::Registers;
use super::bootstrap::{self, Bootstrap, Patch};
use super::tracee::{INTERRUPT_STOP, SYSCALL_STOP, Tracee};
use super::{choice, seccomp};
use crate::os::child;
use crate::target::{Maps, Process};

/// A stopped tracer would hold the thread for ever. So the child that holds it is killed after this long, which is
/// safe.
const MAX_HOLD_TIME: Duration = Duration::from_millis(100);
/// The two signals that glibc uses itself, to cancel a thread and to make `setuid` apply to all threads.
const SIGCANCEL: i32 = 32;
const SIGSETXID: i32 = 33;
/// A system call returns an error as a number from -1 down to minus this.
const MAX_ERRNO: i64 = 4095;

/// What a borrowed thread is made to do.
pub enum RemoteCall {
    /// Maps the bootstrap and runs it.
    Load(Bootstrap),
    /// Calls the resident agent.
    Call { function: u64, args: [u64; 2] },
}

/// The result of one attempt to borrow a thread.
#[derive(Debug, Deserialize, Serialize)]
pub enum BorrowOutcome {
    /// The thread is making the call, and has been released.
    Done { held: Duration, was_idle: bool },
    /// The attempt failed for this reason. Another thread, or a later attempt, may succeed.
    Retry(String),
    /// No thread of this job can be borrowed.
    Refused(Diagnostic),
}

/// Makes the thread `tid` run a remote call. The work with ptrace is done in a forked child that kills itself if it
/// is slow.
pub fn borrow(
    process: &Process,
    maps: &Maps,
    tid: u32,
    remote_call: &RemoteCall,
    sigreturn: u64,
) -> Result<BorrowOutcome> {
    let Ok(status) = process.thread_status(tid) else {
        return Ok(retry("it ended"));
    };
    if let Some(debugger) = status.number("TracerPid").filter(|pid| *pid != 0) {
        return Ok(BorrowOutcome::Retry(format!(
            "process {debugger}, a debugger or tracer, is attached to the job"
        )));
    }
    if !matches!(status.state(), 'R' | 'S') {
        return Ok(retry("the job is stopped or frozen"));
    }
    let memory = File::options()
        .read(true)
        .write(true)
        .open(process.path("mem"))
        .context("cannot open the job's memory")?;
    let context = BorrowContext {
        process,
        maps,
        memory,
        sigreturn,
        has_seccomp: seccomp::needs_reading(process, &status),
    };

    let (_, answer) = child::run(|| {
        let outcome = arm_kill_timer()
            .and_then(|()| context.borrow_thread(tid, remote_call))
            .unwrap_or_else(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => {
                    retry("ptrace is not permitted, which takes CAP_SYS_PTRACE")
                }
                _ => BorrowOutcome::Retry(error.to_string()),
            });
        serde_json::to_vec(&outcome).unwrap_or_default()
    })?;
    Ok(serde_json::from_slice(&answer).unwrap_or_else(|_| retry("it did not stop in time")))
}

fn retry(reason: &str) -> BorrowOutcome {
    BorrowOutcome::Retry(reason.into())
}

/// Starts a timer that kills this process.
///
/// The timer runs until the process has gone, because a thread that was seized but never stopped is released only then.
fn arm_kill_timer() -> io::Result<()> {
    // Ctrl-C and Ctrl-Z go to the whole process group, and are not for this child.
    SigSet::all().thread_block()?;
    let kill = SigEvent::new(SigevNotify::SigevSignal {
        signal: Signal::SIGKILL,
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, kill)?;
    timer.set(
        Expiration::OneShot(MAX_HOLD_TIME.into()),
        TimerSetTimeFlags::empty(),
    )?;
    std::mem::forget(timer);
    Ok(())
}

/// The mask of all signals but those that report faults, and glibc's own, without which the job's `setuid` would hang.
fn blocked_signals() -> u64 {
    let unblocked = [
        libc::SIGSEGV,
        libc::SIGBUS,
        libc::SIGILL,
        libc::SIGFPE,
        libc::SIGTRAP,
        libc::SIGSYS,
        SIGCANCEL,
        SIGSETXID,
    ];
    !unblocked.iter().map(|signal| 1u64 << (signal - 1)).sum::<u64>()
}

/// What the child needs to know of the job. It is all read before the fork.
struct BorrowContext<'a> {
    process: &'a Process,
    maps: &'a Maps,
    memory: File,
    /// The address of code that calls `rt_sigreturn`.
    sigreturn: u64,
    has_seccomp: bool,
}

impl BorrowContext<'_> {
    fn borrow_thread(&self, tid: u32, remote_call: &RemoteCall) -> io::Result<BorrowOutcome> {
        // If we die here, the kernel detaches and the thread's wait resumes. That holds until its registers are set.
        let mut tracee = Tracee::seize(tid)?;
        if !choice::may_be_stopped(self.process, tid) {
            return Ok(retry("none is idle, or running outside the C library"));
        }
        let stopped_at = Instant::now();
        if tracee.interrupt()? != INTERRUPT_STOP {
            return Ok(retry("it keeps being signalled or stopped"));
        }
        let registers = Registers::read(&tracee, &self.memory)?;
        let is_safe = match registers.wait() {
            Some(wait) => wait.is_idle() || wait.is_resumable_sleep(),
            None => choice::is_ordinary_code(self.maps, registers.pc()),
        };
        if !is_safe {
            return Ok(retry("none is idle, or running outside the C library"));
        }
        if !choice::has_stack_room(self.maps, registers.sp(), registers.thread_pointer()) {
            return Ok(retry("none has room on its stack"));
        }
        if self.has_seccomp
            && let Some(reason) = seccomp::refusal_reason(&tracee)
        {
            return Ok(BorrowOutcome::Refused(reason));
        }

        // If we die here, some bytes are left in the unused part of the thread's stack.
        let (frame_address, frame) = registers.signal_frame(&tracee, self.sigreturn)?;
        self.memory.write_all_at(&frame, frame_address)?;
        let call = |tracee: &Tracee, function, args: &[u64]| {
            tracee.set_general_registers(&registers.calling(function, args, frame_address, self.sigreturn))
        };

        // If we die here, the function runs and returns into the frame.
        // The signal mask is changed only after this, when the frame is sure to restore it.
        match remote_call {
            RemoteCall::Call { function, args } => call(&tracee, *function, args)?,
            RemoteCall::Load(bootstrap) => call(&tracee, bootstrap.mmap, &bootstrap::MMAP_ARGS)?,
        }
        tracee.set_signal_mask(blocked_signals())?;

        if let RemoteCall::Load(bootstrap) = remote_call {
            // If we die here, `mmap` returns into the frame, and one mapping is left unused.
            if tracee.run_to_syscall()? != SYSCALL_STOP || tracee.run_to_syscall()? != SYSCALL_STOP {
                return Ok(retry("it keeps being signalled or stopped"));
            }
            let base = Registers::read(&tracee, &self.memory)?.result();
            if (-MAX_ERRNO..=0).contains(&(base as i64)) {
                let error = io::Error::from_raw_os_error(-(base as i32));
                return Ok(BorrowOutcome::Refused(
                    format!("the job may not map code: {error}").into(),
                ));
            }
            for Patch { address, bytes } in bootstrap.image(base) {
                self.memory
                    .write_all_at(&bytes, address)
                    .or_else(|_| tracee.poke(address, &bytes))?;
            }
            // If we die here, the bootstrap runs and returns into the same frame.
            call(&tracee, base, &[base + bootstrap::PAGE])?;
        }
        drop(tracee);
        Ok(BorrowOutcome::Done {
            held: stopped_at.elapsed(),
            was_idle: registers.wait().is_some(),
        })
    }
}
