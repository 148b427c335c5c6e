//! Which thread may be borrowed.
//!
//! Its wait is issued again afterwards from its original arguments, so it must be one with no relative timeout and
//! no partial result. And it will call `pthread_create`, so it must not be inside the allocator or the loader.

use crate::sources::system_call::SystemCall;
use crate::target::{Maps, Process};

/// Room for the signal frame, `pthread_create`, and a signal handler on top of both.
const STACK_ROOM: u64 = 64 << 10;

/// Code that a running thread must not be stopped in.
const DELICATE_LIBRARIES: [&str; 11] = [
    "libc.",
    "libc-",
    "ld-",
    "libpthread",
    "libdl",
    "libtcmalloc",
    "libjemalloc",
    "libmimalloc",
    "libtbbmalloc",
    "libasan",
    "memfd:",
];

/// A system call that a thread is waiting in.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub number: u64,
    pub args: [u64; 6],
}

impl Wait {
    pub fn is_idle(self) -> bool {
        let [_, operation, expected, timeout, ..] = self.args;
        self.number == libc::SYS_futex as u64
            && match operation as i32 & libc::FUTEX_CMD_MASK {
                // Its deadline, if it has one, is absolute.
                libc::FUTEX_WAIT_BITSET => true,
                // 2 is the value of a contended lock, which may be malloc's.
                libc::FUTEX_WAIT => timeout == 0 && expected as u32 != 2,
                _ => false,
            }
    }

    /// Python's `time.sleep`, which may be all that a job with one thread waits in. It has an absolute deadline, or
    /// before 3.11 is a `select` of nothing, whose time left the kernel writes back.
    pub fn is_resumable_sleep(self) -> bool {
        let [first, flags, .., signal_mask] = self.args;
        match self.number as libc::c_long {
            libc::SYS_clock_nanosleep => flags as i32 == libc::TIMER_ABSTIME,
            libc::SYS_pselect6 => first as u32 == 0 && signal_mask == 0,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => first as u32 == 0,
            _ => false,
        }
    }
}

/// Threads to try, the best first. They are chosen before any is stopped, as a stop alone makes some calls fail.
pub fn candidates(process: &Process, may_be_running: bool) -> Vec<u32> {
    let rate = |tid: u32| {
        let is_main = tid == process.pid();
        let (is_busy, is_timed) = match activity(process, tid)? {
            Activity::Running => (true, false),
            Activity::Sleeping => (true, true),
            Activity::Idle { is_timed } => (false, is_timed),
        };
        // One that seldom wakes is the least likely to be in another call by the time that it is stopped.
        let wake_ups = process.thread_status(tid).ok()?.number("voluntary_ctxt_switches");
        (may_be_running || !is_busy).then_some((is_busy, is_main, is_timed, wake_ups, tid))
    };
    let mut rated: Vec<_> = process.threads().into_iter().filter_map(rate).collect();
    rated.sort_unstable();
    rated.into_iter().map(|(.., tid)| tid).collect()
}

/// To be asked again just before the stop.
pub fn may_be_stopped(process: &Process, tid: u32) -> bool {
    activity(process, tid).is_some()
}

enum Activity {
    Idle { is_timed: bool },
    Sleeping,
    Running,
}

/// `None` for a thread in a call that must not be interrupted.
fn activity(process: &Process, tid: u32) -> Option<Activity> {
    let text = process.thread_text(tid, "syscall")?;
    if text.starts_with("running") {
        return Some(Activity::Running);
    }
    let call = SystemCall::parse(&text)?;
    let wait = Wait {
        number: call.number? as u64,
        args: *call.args.first_chunk()?,
    };
    if wait.is_resumable_sleep() {
        return Some(Activity::Sleeping);
    }
    wait.is_idle().then_some(Activity::Idle {
        is_timed: wait.args[3] != 0,
    })
}

/// Whether a thread that was stopped at `pc`, outside any system call, is in ordinary code.
pub fn is_ordinary_code(maps: &Maps, pc: u64) -> bool {
    let is_delicate = |name: &str| DELICATE_LIBRARIES.iter().any(|prefix| name.starts_with(prefix));
    maps.mapping_at(pc)
        .is_some_and(|code| code.is_file() && !is_delicate(code.file_name()))
}

/// Whether `sp` is in a thread's real stack, with room below it. glibc keeps a thread's own data at the top of its
/// stack; a coroutine's stack, which has no guard page, lies elsewhere.
pub fn has_stack_room(maps: &Maps, sp: u64, thread_pointer: u64) -> bool {
    maps.mapping_at(sp).is_some_and(|stack| {
        let is_real = stack.file_name() == "[stack]" || (sp..stack.end).contains(&thread_pointer);
        is_real && sp - stack.start >= STACK_ROOM
    })
}
