//! The little that the agent needs of libc besides sockets: time, ids, `errno` and the settings of a thread.

use core::ffi::c_char;
use core::{mem, ptr, slice};

/// In nanoseconds, like every time here.
pub const MILLISECOND: u64 = 1_000_000;

pub fn read_clock(clock: libc::clockid_t) -> libc::timespec {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for the write.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    time
}

fn nanoseconds(clock: libc::clockid_t) -> u64 {
    let time = read_clock(clock);
    time.tv_sec as u64 * 1000 * MILLISECOND + time.tv_nsec as u64
}

/// The time by which waits are measured.
pub fn now() -> u64 {
    nanoseconds(libc::CLOCK_MONOTONIC)
}

/// The time that the tracer is sent. This is MSPTI's clock, and unlike the monotonic one it is the same in every time
/// namespace.
pub fn wall_time() -> u64 {
    nanoseconds(libc::CLOCK_REALTIME)
}

pub fn process_id() -> i32 {
    // SAFETY: the call takes no arguments and cannot fail.
    unsafe { libc::syscall(libc::SYS_getpid) as i32 }
}

pub fn thread_id() -> u32 {
    // SAFETY: the call takes no arguments and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// Sleeps a millisecond at a time, so a signal shortens the sleep by no more than that.
pub fn sleep_ms(milliseconds: u32) {
    let pause = libc::timespec {
        tv_sec: 0,
        tv_nsec: MILLISECOND as _,
    };
    for _ in 0..milliseconds {
        // SAFETY: `pause` is valid, and the remainder is not asked for.
        unsafe { libc::nanosleep(&raw const pause, ptr::null_mut()) };
    }
}

/// Runs `work` on a thread of the job, which must find its `errno` as it left it.
pub fn preserving_errno(work: impl FnOnce()) {
    // SAFETY: `errno` is this thread's own.
    let saved = unsafe { *libc::__errno_location() };
    work();
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = saved };
}

/// Names this thread and undoes what it inherited from the borrowed one: a real-time policy, or a single core.
/// libmspti's threads inherit from this one in turn.
pub fn set_up_thread() {
    // SAFETY: every call concerns the calling thread alone, and each pointer is to a local of the stated size.
    unsafe {
        libc::prctl(libc::PR_SET_NAME, c"npu-trace".as_ptr());
        let priority: libc::sched_param = mem::zeroed();
        libc::sched_setscheduler(0, libc::SCHED_OTHER, &raw const priority);

        let mut cores = [0u64; 16];
        let size = size_of_val(&cores);
        if libc::syscall(libc::SYS_sched_getaffinity, 0, size, cores.as_mut_ptr()) > 0
            && cores.iter().map(|word| word.count_ones()).sum::<u32>() == 1
        {
            // Any other core that the cpuset allows. The call fails, and changes nothing, if there is none.
            let others = cores.map(|word| !word);
            libc::syscall(libc::SYS_sched_setaffinity, 0, size, others.as_ptr());
        }
    }
}

/// The bytes of a C string that may be null, cut at `limit`.
///
/// # Safety
/// `text` is null, or points to a NUL-terminated string that outlives the result.
pub unsafe fn text_bytes<'a>(text: *const c_char, limit: usize) -> &'a [u8] {
    if text.is_null() {
        return &[];
    }
    // SAFETY: `strnlen` stops at the NUL that the caller promises.
    unsafe { slice::from_raw_parts(text.cast(), libc::strnlen(text, limit)) }
}
