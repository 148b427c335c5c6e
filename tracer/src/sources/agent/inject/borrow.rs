//! Borrows one thread. The comment at each step says what happens if we die right after it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::arch::Registers;
use super::bootstrap::{self, Bootstrap};
use super::tracee::{INTERRUPT_STOP, SYSCALL_STOP, Tracee};
use super::{choice, seccomp};
use crate::os::child;
use crate::target::{Maps, Process};

/// A tracer that is stopped would hold the thread for good, so it is killed after this long, which is safe.
const LONGEST_HOLD: Duration = Duration::from_millis(100);

pub enum RemoteCall {
    /// Maps the bootstrap and runs it.
    Load(Bootstrap),
    /// Calls the resident agent.
    Call { function: u64, args: [u64; 2] },
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Outcome {
    Done {
        held: Duration,
        was_idle: bool,
    },
    /// Another thread, or another moment, may do.
    Retry(String),
    Refused(String),
}

pub fn borrow(
    process: &Process,
    maps: &Maps,
    tid: u32,
    errand: &RemoteCall,
    sigreturn: u64,
) -> Result<Outcome> {
    let Ok(status) = process.thread_status(tid) else {
        return Ok(retry("it ended"));
    };
    if let Some(debugger) = status.number("TracerPid").filter(|pid| *pid != 0) {
        return Ok(Outcome::Retry(format!(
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
    let job = Job {
        process,
        maps,
        memory,
        sigreturn,
        has_seccomp: seccomp::needs_reading(process, &status),
    };

    let (_, answer) = child::run(|| {
        let outcome = arm_own_death()
            .and_then(|()| job.lend(tid, errand))
            .unwrap_or_else(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => {
                    retry("ptrace is not permitted, which takes CAP_SYS_PTRACE")
                }
                _ => Outcome::Retry(error.to_string()),
            });
        serde_json::to_vec(&outcome).unwrap_or_default()
    })?;
    Ok(serde_json::from_slice(&answer).unwrap_or_else(|_| retry("it did not stop in time")))
}

fn retry(reason: &str) -> Outcome {
    Outcome::Retry(reason.into())
}

/// The timer runs until this process has gone, as a thread that was seized but never stopped is released only then.
fn arm_own_death() -> io::Result<()> {
    // Ctrl-C and Ctrl-Z go to the whole process group, and are not for this child.
    SigSet::all().thread_block()?;
    let kill = SigEvent::new(SigevNotify::SigevSignal {
        signal: Signal::SIGKILL,
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, kill)?;
    timer.set(
        Expiration::OneShot(LONGEST_HOLD.into()),
        TimerSetTimeFlags::empty(),
    )?;
    std::mem::forget(timer);
    Ok(())
}

/// Everything but the signals that report faults, and glibc's two, without which the job's `setuid` would hang.
fn blocked_signals() -> u64 {
    let open = [
        libc::SIGSEGV,
        libc::SIGBUS,
        libc::SIGILL,
        libc::SIGFPE,
        libc::SIGTRAP,
        libc::SIGSYS,
        32,
        33,
    ];
    !open.iter().map(|signal| 1u64 << (signal - 1)).sum::<u64>()
}

struct Job<'a> {
    process: &'a Process,
    maps: &'a Maps,
    memory: File,
    sigreturn: u64,
    has_seccomp: bool,
}

impl Job<'_> {
    fn lend(&self, tid: u32, errand: &RemoteCall) -> io::Result<Outcome> {
        // The kernel detaches, and the thread's wait resumes. So it is until its registers are set.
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
        if let Some(reason) = self.has_seccomp.then(|| seccomp::danger(&tracee)).flatten() {
            return Ok(Outcome::Refused(reason));
        }

        // Unused stack holds some bytes.
        let (frame_address, frame) = registers.signal_frame(&tracee, self.sigreturn)?;
        self.memory.write_all_at(&frame, frame_address)?;
        let call = |tracee: &Tracee, function, args: &[u64]| {
            tracee.set_general_registers(&registers.calling(function, args, frame_address, self.sigreturn))
        };

        // The function runs and returns into the frame. The mask is changed only once the frame will restore it.
        match errand {
            RemoteCall::Call { function, args } => call(&tracee, *function, args)?,
            RemoteCall::Load(bootstrap) => call(&tracee, bootstrap.mmap, &bootstrap::MMAP_ARGS)?,
        }
        tracee.set_signal_mask(blocked_signals())?;

        if let RemoteCall::Load(bootstrap) = errand {
            // `mmap` returns into the frame, and one mapping is left unused.
            if tracee.run_to_syscall()? != SYSCALL_STOP || tracee.run_to_syscall()? != SYSCALL_STOP {
                return Ok(retry("it keeps being signalled or stopped"));
            }
            let base = Registers::read(&tracee, &self.memory)?.result();
            if let -4095..=0 = base as i64 {
                let error = io::Error::from_raw_os_error(-(base as i32));
                return Ok(Outcome::Refused(format!("the job may not map code: {error}")));
            }
            for (address, bytes) in bootstrap.image(base) {
                self.memory
                    .write_all_at(&bytes, address)
                    .or_else(|_| tracee.poke(address, &bytes))?;
            }
            // The bootstrap runs and returns into the same frame.
            call(&tracee, base, &[base + bootstrap::PAGE])?;
        }
        drop(tracee);
        Ok(Outcome::Done {
            held: stopped_at.elapsed(),
            was_idle: registers.wait().is_some(),
        })
    }
}
