//! Whether a thread's seccomp filters could kill the job for a call that the agent makes.
//!
//! A filter that only returns errors makes the load fail cleanly. The filters are run here with the call's number
//! known and its arguments not, following both ways wherever they branch on an argument.

use std::fs;
use std::path::Path;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_X,
    sock_filter,
};
use tracer_analysis::model::Diagnostic;

use super::arch::AUDIT_ARCH;
use super::tracee::Tracee;
use crate::target::{Process, Status};

/// The parts of a BPF instruction's code.
const CLASS_MASK: u32 = 0x07;
const OPERATION_MASK: u32 = 0xf0;
/// The offsets of the call's number and its architecture in the kernel's `seccomp_data`.
const NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;

macro_rules! calls {
    ($($name:ident)*) => { &[$((stringify!($name), libc::$name)),*] };
}

/// What the bootstrap, the loader, the agent and libmspti's threads call.
const CALLS: &[(&str, libc::c_long)] = calls!(
    SYS_mmap SYS_munmap SYS_mprotect SYS_madvise SYS_brk SYS_clone SYS_clone3 SYS_exit SYS_futex SYS_rseq
    SYS_set_robust_list SYS_rt_sigprocmask SYS_rt_sigaction SYS_socket SYS_connect SYS_recvmsg SYS_sendto SYS_close
    SYS_openat SYS_read SYS_pread64 SYS_fstat SYS_newfstatat SYS_readlinkat SYS_faccessat SYS_getcwd SYS_lseek SYS_fcntl
    SYS_ioctl SYS_ppoll SYS_prctl SYS_nanosleep SYS_clock_nanosleep SYS_clock_gettime SYS_getpid SYS_gettid
    SYS_sched_getaffinity SYS_sched_setaffinity SYS_sched_setscheduler SYS_sched_yield
);
#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[(&str, libc::c_long)] =
    calls!(SYS_poll SYS_open SYS_stat SYS_lstat SYS_access SYS_readlink);
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[(&str, libc::c_long)] = &[];

/// Whether a thread has filters that could kill it, so that they must be read.
///
/// A tracer in the job's container cannot read filters, because it is under one itself. But if the job, the tracer
/// and the container's first process have as many filters each, the job has only the container's, and the tracer
/// runs under those too.
pub fn needs_reading(process: &Process, thread: &Status) -> bool {
    let count = |status: &Status| status.number("Seccomp_filters");
    let count_of = |directory: &str| Status::read(Path::new(directory)).ok().as_ref().and_then(count);
    let shares = |namespace| {
        fs::read_link(process.path(namespace)).ok()
            == fs::read_link(Path::new("/proc/self").join(namespace)).ok()
    };
    let has_only_container_filters = count(thread).is_some()
        && ["/proc/self", "/proc/1"]
            .into_iter()
            .all(|other| count_of(other) == count(thread))
        && ["ns/pid", "ns/mnt"].into_iter().all(shares);
    thread.number("Seccomp").is_some_and(|mode| mode != 0) && !has_only_container_filters
}

/// Why the thread must not be borrowed, if there is a reason.
pub fn refusal_reason(tracee: &Tracee) -> Option<Diagnostic> {
    let Ok(filters) = tracee.seccomp_filters() else {
        let text = "the job has a seccomp filter that cannot be read, so it might kill the job for the agent's calls";
        let advice = "Run npu-trace on the host, with CAP_SYS_ADMIN and under no seccomp filter of its own.";
        return Some(Diagnostic::new(text).with_advice(advice));
    };
    let name = filters.iter().find_map(|filter| fatal_call(filter))?;
    Some(Diagnostic::new(format!(
        "the job's seccomp filter could kill it for calling {}",
        name.trim_start_matches("SYS_")
    )))
}

/// The first of our system calls for which the filter could kill the job.
fn fatal_call(filter: &[sock_filter]) -> Option<&'static str> {
    let is_allowed = |action| matches!(action, libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG);
    if !every_action(filter, libc::SYS_rt_sigreturn as u32, is_allowed) {
        return Some("rt_sigreturn");
    }
    // With no tracer asking for such events, `TRACE` is an error too.
    let is_harmless =
        |action| is_allowed(action) || matches!(action, libc::SECCOMP_RET_ERRNO | libc::SECCOMP_RET_TRACE);
    let mut calls = CALLS.iter().chain(OLDER_CALLS);
    calls
        .find(|(_, number)| !every_action(filter, *number as u32, is_harmless))
        .map(|(name, _)| *name)
}

/// Whether a conditional jump is taken. Returns `None` if that depends on something that is not known.
fn is_jump_taken(code: u32, constant: u32, accumulator: Option<u32>) -> Option<bool> {
    let compares_with_constant = code & BPF_X == 0;
    let value = accumulator.filter(|_| compares_with_constant)?;
    match code & OPERATION_MASK {
        BPF_JEQ => Some(value == constant),
        BPF_JGT => Some(value > constant),
        BPF_JGE => Some(value >= constant),
        BPF_JSET => Some(value & constant != 0),
        _ => None,
    }
}

/// Whether every action that the filter can return for the system call `number` is good.
///
/// Filters jump only forwards, so one pass is enough. Paths that meet are merged.
fn every_action(filter: &[sock_filter], number: u32, is_good: impl Fn(u32) -> bool) -> bool {
    // Per instruction: whether it is reached, and if so the accumulator, where that is known.
    let mut states: Vec<Option<Option<u32>>> = vec![None; filter.len() + 1];
    states[0] = Some(None);
    for (index, &sock_filter { code, jt, jf, k }) in filter.iter().enumerate() {
        let Some(accumulator) = states[index] else {
            continue;
        };
        let mut reach = |skipped: usize, value: Option<u32>| {
            let state = &mut states[(index + 1).saturating_add(skipped).min(filter.len())];
            *state = Some(value.filter(|_| state.is_none_or(|earlier| earlier == value)));
        };
        let code = u32::from(code);
        match code & CLASS_MASK {
            BPF_RET if code == BPF_RET && is_good(k & libc::SECCOMP_RET_ACTION_FULL) => {}
            BPF_RET => return false,
            BPF_JMP if code & OPERATION_MASK == BPF_JA => reach(k as usize, accumulator),
            BPF_JMP => {
                let is_taken = is_jump_taken(code, k, accumulator);
                if is_taken != Some(false) {
                    reach(jt.into(), accumulator);
                }
                if is_taken != Some(true) {
                    reach(jf.into(), accumulator);
                }
            }
            _ if code == BPF_LD | BPF_ABS => {
                let loaded = match k {
                    NUMBER_OFFSET => Some(number),
                    ARCH_OFFSET => Some(AUDIT_ARCH),
                    _ => None,
                };
                reach(0, loaded);
            }
            _ if code == BPF_ALU | BPF_AND => reach(0, accumulator.map(|value| value & k)),
            _ => reach(0, None),
        }
    }
    // No path may run past the last instruction.
    states[filter.len()].is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Kills for another architecture, takes `action` for `number` if its first argument is 1, and allows the rest.
    fn filter(number: libc::c_long, action: u32) -> Vec<sock_filter> {
        let instruction = |code: u32, jt, jf, k| sock_filter {
            code: code as u16,
            jt,
            jf,
            k,
        };
        vec![
            instruction(BPF_LD | BPF_ABS, 0, 0, 4),
            instruction(BPF_JMP | BPF_JEQ, 1, 0, AUDIT_ARCH),
            instruction(BPF_RET, 0, 0, libc::SECCOMP_RET_KILL_PROCESS),
            instruction(BPF_LD | BPF_ABS, 0, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, 0, 3, number as u32),
            instruction(BPF_LD | BPF_ABS, 0, 0, 16),
            instruction(BPF_JMP | BPF_JEQ, 0, 1, 1),
            instruction(BPF_RET, 0, 0, action),
            instruction(BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
        ]
    }

    #[test]
    fn only_a_call_of_ours_that_can_kill_or_trap_is_fatal() {
        assert_eq!(
            fatal_call(&filter(libc::SYS_socket, libc::SECCOMP_RET_KILL_PROCESS)),
            Some("SYS_socket")
        );
        assert_eq!(
            fatal_call(&filter(libc::SYS_connect, libc::SECCOMP_RET_TRAP)),
            Some("SYS_connect")
        );
        assert_eq!(
            fatal_call(&filter(libc::SYS_socket, libc::SECCOMP_RET_ERRNO | 1)),
            None
        );
        assert_eq!(
            fatal_call(&filter(libc::SYS_reboot, libc::SECCOMP_RET_KILL_PROCESS)),
            None
        );
    }

    #[test]
    fn even_an_error_from_sigreturn_is_fatal() {
        assert_eq!(
            fatal_call(&filter(libc::SYS_rt_sigreturn, libc::SECCOMP_RET_ERRNO | 1)),
            Some("rt_sigreturn")
        );
    }
}
