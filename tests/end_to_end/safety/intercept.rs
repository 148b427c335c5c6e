//! Stops the tracer at a chosen system call of the child in which it borrows a thread.
//!
//! A thread is held for about a millisecond, which no timer or watcher hits reliably on a busy machine.
//! So the test runs the tracer under ptrace itself, and counts.

use std::{fs, io, mem};

use harness::{Job, RunningTracer, Tracer};

use super::support::{is_ptraced, wait_until_halted};

const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
const THREAD_STOP: i32 = libc::PTRACE_EVENT_CLONE << 8 | libc::SIGTRAP;
const FORK_STOP: i32 = libc::PTRACE_EVENT_FORK << 8 | libc::SIGTRAP;

/// Starts the tracer as the leader of a process group, which [`signal_group`] then reaches.
pub fn start_in_group(tracer: Tracer) -> RunningTracer {
    tracer.under(&["setsid"]).start()
}

/// The tracer must not have been waited for, so that its id is still its own.
pub fn signal_group(tracer: &RunningTracer, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(-(tracer.process().pid() as i32), signal) };
}

/// Attaches from a group of its own, and calls `action` while the tracer's child holds a thread and stands at the exit
/// of its `nth` system call, the seizing being the 0th. Gives `None` if the tracer ends with no such moment.
pub fn intercept<T>(
    job: &Job,
    arguments: &str,
    nth: u32,
    action: impl FnOnce(&RunningTracer) -> T,
) -> (RunningTracer, Option<T>) {
    intercept_tracer(Tracer::attach(job, arguments), job, nth, action)
}

pub fn intercept_tracer<T>(
    tracer: Tracer,
    job: &Job,
    nth: u32,
    action: impl FnOnce(&RunningTracer) -> T,
) -> (RunningTracer, Option<T>) {
    let tracer = start_in_group(tracer.under(&["sh", "-c", r#"kill -STOP $$; exec "$@""#, "sh"]));
    let pid = tracer.process().pid() as i32;
    wait_until_halted(pid as u32);
    request(
        libc::PTRACE_SEIZE,
        pid,
        libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACESYSGOOD,
    )
    .unwrap();
    signal_group(&tracer, libc::SIGCONT);
    let Some(thread) = capturing_thread(pid) else {
        return (tracer, None);
    };
    request(
        libc::PTRACE_SETOPTIONS,
        thread,
        libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACESYSGOOD,
    )
    .unwrap();

    while let Some(stop) = next_stop(thread) {
        if stop == FORK_STOP {
            let child = forked_child(thread);
            if run_to_call(child, nth) && is_ptraced(job.pid()) {
                let result = action(&tracer);
                release(child);
                release(thread);
                return (tracer, Some(result));
            }
            release(child);
        }
        request(libc::PTRACE_CONT, thread, signal_in(stop)).unwrap();
    }
    release(thread);
    (tracer, None)
}

/// Runs the tracer until it starts the thread of a rank, and lets go of all but that one, which is left stopped.
fn capturing_thread(pid: i32) -> Option<i32> {
    let name = |thread: i32| fs::read_to_string(format!("/proc/{pid}/task/{thread}/comm")).unwrap();
    while let Some(stop) = next_stop(pid) {
        if stop == THREAD_STOP {
            let thread = forked_child(pid);
            while next_stop(thread).is_some() && name(thread) == name(pid) {
                request(libc::PTRACE_SYSCALL, thread, 0).unwrap();
            }
            if name(thread).starts_with("rank") {
                release(pid);
                return Some(thread);
            }
            // The worker's thread for the capture starts the threads of the ranks.
            if name(thread).trim_end() == "capture" {
                release(pid);
                return capturing_thread(thread);
            }
            release(thread);
        }
        request(libc::PTRACE_CONT, pid, signal_in(stop)).unwrap();
    }
    None
}

/// Returns false if the child ends first, or is another kind of child, which waits to read from its parent.
fn run_to_call(child: i32, nth: u32) -> bool {
    let current_call = || {
        let text = fs::read_to_string(format!("/proc/{child}/syscall")).ok()?;
        text.split(' ').next()?.parse().ok()
    };
    let mut stops = 0;
    while let Some(stop) = next_stop(child) {
        match (stop, stops) {
            (SYSCALL_STOP, 0) => match current_call() {
                Some(libc::SYS_ptrace) => stops = 1,
                Some(libc::SYS_read) => return false,
                _ => {}
            },
            (SYSCALL_STOP, _) => stops += 1,
            _ => {}
        }
        // Each call stops twice: at its entry and at its exit.
        if stops == 2 * (nth + 1) {
            return true;
        }
        let _ = request(libc::PTRACE_SYSCALL, child, signal_in(stop));
    }
    false
}

/// The signal that a stop was about to deliver, or 0.
fn signal_in(stop: i32) -> i32 {
    if stop < 0x80 { stop } else { 0 }
}

/// `None` when the process has ended, which is left for its parent to collect.
fn next_stop(pid: i32) -> Option<i32> {
    let flags = libc::WSTOPPED | libc::WEXITED | libc::__WALL | libc::WNOWAIT;
    // SAFETY: `info` is valid as zeros, and the wait fills it in.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        assert_eq!(libc::waitid(libc::P_PID, pid as _, &raw mut info, flags), 0);
        (info.si_code == libc::CLD_TRAPPED).then(|| info.si_status())
    }
}

fn forked_child(pid: i32) -> i32 {
    let mut child: libc::c_ulong = 0;
    // SAFETY: this request writes one `unsigned long`.
    let result = unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, pid, 0usize, &raw mut child) };
    assert_eq!(result, 0);
    child as i32
}

/// A tracee that has ended goes back to its parent only once we have waited for it.
fn release(child: i32) {
    if request(libc::PTRACE_DETACH, child, 0).is_err() {
        // SAFETY: the status may be null.
        unsafe { libc::waitpid(child, std::ptr::null_mut(), libc::__WALL) };
    }
}

/// For the requests whose argument is a number.
fn request(request: libc::c_uint, pid: i32, number: i32) -> io::Result<()> {
    // SAFETY: no such request reads or writes our memory.
    match unsafe { libc::ptrace(request, pid, 0usize, number as usize) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
