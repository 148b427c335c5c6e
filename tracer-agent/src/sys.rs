//! The little that the agent needs of libc besides sockets: time, a lock and a well-behaved thread.

use core::cell::UnsafeCell;
use core::ffi::c_char;
use core::ops::{Deref, DerefMut};
use core::{mem, ptr, slice};

pub const MILLISECOND: u64 = 1_000_000;

fn read_clock(clock: libc::clockid_t) -> libc::timespec {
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

/// For measuring waits.
pub fn now() -> u64 {
    nanoseconds(libc::CLOCK_MONOTONIC)
}

/// For the tracer. It is MSPTI's clock, and unlike the monotonic one it is the same in every time namespace.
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

pub fn sleep_a_millisecond() {
    let pause = libc::timespec {
        tv_sec: 0,
        tv_nsec: MILLISECOND as _,
    };
    // SAFETY: `pause` is valid, and the remainder is not asked for.
    unsafe { libc::nanosleep(&raw const pause, ptr::null_mut()) };
}

/// Names this thread and sheds what it inherited from the borrowed one: a real-time policy, or a single core.
/// libmspti's threads inherit from this one in turn.
pub fn settle_thread() {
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

/// A mutex that can be a static.
pub struct Lock<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a `Guard`, of which the mutex allows one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
            value: UnsafeCell::new(value),
        }
    }

    /// For the agent's own threads.
    pub fn lock(&self) -> Guard<'_, T> {
        // SAFETY: the mutex is initialised, and `self` keeps it in place.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
        Guard(self)
    }

    /// For the job's threads, whose every wait has a bound.
    pub fn lock_within(&self, seconds: i64) -> Option<Guard<'_, T>> {
        let mut deadline = read_clock(libc::CLOCK_REALTIME);
        deadline.tv_sec += seconds;
        // SAFETY: as in `lock`; `deadline` is valid.
        let failed = unsafe { libc::pthread_mutex_timedlock(self.mutex.get(), &raw const deadline) };
        (failed == 0).then(|| Guard(self))
    }
}

pub struct Guard<'a, T>(&'a Lock<T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard holds the mutex.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the mutex.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this guard holds the mutex, and a guard never leaves the thread that locked it.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex.get()) };
    }
}
