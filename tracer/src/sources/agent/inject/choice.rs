//! Which thread may be borrowed.
//!
//! The thread's wait is started again afterwards with its original arguments, so that wait must have no relative
//! timeout and no partial result. The thread will call `pthread_create`, so it must not be inside the allocator or
//! the loader.

use crate::sources::system_call::SystemCall;
use crate::target::{Maps, Process};

/// Room for the signal frame, `pthread_create`, and a signal handler on top of both.
const STACK_ROOM: u64 = 64 << 10;

/// The value of one of glibc's locks while threads wait for it.
const CONTENDED_LOCK: u32 = 2;

/// Code that a running thread must not be stopped in.
const UNSAFE_LIBRARIES: [&str; 11] = [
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
    /// Whether this is a futex wait that can be started again, and that is not for a lock.
    pub fn is_idle(self) -> bool {
        let [_, operation, expected, timeout, ..] = self.args;
        self.number == libc::SYS_futex as u64
            && match operation as i32 & libc::FUTEX_CMD_MASK {
                // Its deadline, if it has one, is absolute.
                libc::FUTEX_WAIT_BITSET => true,
                // A contended lock may be malloc's.
                libc::FUTEX_WAIT => timeout == 0 && expected as u32 != CONTENDED_LOCK,
                _ => false,
            }
    }

    /// Whether this is Python's `time.sleep`, which may be the only wait of a job with one thread. That sleep has an
    /// absolute deadline. Before Python 3.11 it is a `select` of nothing, and the kernel writes back the time left.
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

/// How unsuitable a thread is for borrowing. The fields are compared in order, and the least is tried first.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Rating {
    is_busy: bool,
    is_main: bool,
    has_deadline: bool,
    /// A thread that seldom wakes is the least likely to be in another call by the time that it is stopped.
    wake_ups: Option<u32>,
    tid: u32,
}

/// The threads to try, the best first. They are chosen before any is stopped, because a stop alone makes some calls
/// fail.
pub fn candidates(process: &Process, may_be_running: bool) -> Vec<u32> {
    let rate = |tid: u32| {
        let activity = activity(process, tid)?;
        let rating = Rating {
            is_busy: matches!(activity, Activity::Running | Activity::Sleeping),
            is_main: tid == process.pid(),
            has_deadline: matches!(
                activity,
                Activity::Sleeping | Activity::Idle { has_deadline: true }
            ),
            wake_ups: process.thread_status(tid).ok()?.number("voluntary_ctxt_switches"),
            tid,
        };
        (may_be_running || !rating.is_busy).then_some(rating)
    };
    let mut ratings: Vec<Rating> = process.threads().into_iter().filter_map(rate).collect();
    ratings.sort_unstable();
    ratings.into_iter().map(|rating| rating.tid).collect()
}

/// Whether a stop would do the thread no harm. This is asked again just before the stop.
pub fn may_be_stopped(process: &Process, tid: u32) -> bool {
    activity(process, tid).is_some()
}

/// What a thread that may be stopped is doing.
enum Activity {
    Idle { has_deadline: bool },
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
        has_deadline: wait.args[3] != 0,
    })
}

/// Whether a thread that was stopped at `pc`, outside any system call, is in ordinary code.
pub fn is_ordinary_code(maps: &Maps, pc: u64) -> bool {
    let is_unsafe = |name: &str| UNSAFE_LIBRARIES.iter().any(|prefix| name.starts_with(prefix));
    maps.mapping_at(pc)
        .is_some_and(|code| code.is_file() && !is_unsafe(code.file_name()))
}

/// Whether `sp` is in a thread's real stack, with room below it. glibc keeps a thread's own data at the top of its
/// stack; a coroutine's stack, which has no guard page, lies elsewhere.
pub fn has_stack_room(maps: &Maps, sp: u64, thread_pointer: u64) -> bool {
    maps.mapping_at(sp).is_some_and(|stack| {
        let is_real = stack.file_name() == "[stack]" || (sp..stack.end).contains(&thread_pointer);
        is_real && sp - stack.start >= STACK_ROOM
    })
}
