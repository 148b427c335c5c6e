//! The system call that a thread waits in, as `/proc` shows it without stopping the thread.

use std::fs;

use nix::time::ClockId;
use tracer_analysis::model::snapshot::{BlockedCall, WaitKind};
use tracer_analysis::model::{MICROSECOND, MILLISECOND, SECOND, Time};

use crate::os::clock;
use crate::target::{Memory, Process};

const MAX_PATH_BYTES: usize = 512;
/// Each half of a time-out that is read from the job is limited to this, to leave room for arithmetic.
const MAX_TIME_FIELD: u64 = 1 << 32;

/// The state of a thread that is not running: the line of `/proc/PID/task/TID/syscall`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SystemCall {
    /// `None` for a thread that is off its core outside any call, as in a page fault.
    pub number: Option<i64>,
    pub args: [u64; 6],
    pub sp: u64,
    pub pc: u64,
}

/// What a call's first argument is.
#[derive(Clone, Copy)]
enum FirstArgument {
    /// Nothing that names a file.
    None,
    Descriptor,
    /// A list of descriptors to poll.
    Descriptors,
    /// A directory, which a path follows.
    Path,
}

/// A system call that can be described by name.
struct KnownCall {
    number: i64,
    name: &'static str,
    kind: WaitKind,
    first_argument: FirstArgument,
}

const fn call(number: i64, name: &'static str, kind: WaitKind, first_argument: FirstArgument) -> KnownCall {
    KnownCall {
        number,
        name,
        kind,
        first_argument,
    }
}

const CALLS: &[KnownCall] = &[
    call(libc::SYS_futex, "futex", WaitKind::Lock, FirstArgument::None),
    call(
        libc::SYS_flock,
        "flock",
        WaitKind::Lock,
        FirstArgument::Descriptor,
    ),
    call(
        libc::SYS_fcntl,
        "fcntl",
        WaitKind::Lock,
        FirstArgument::Descriptor,
    ),
    call(libc::SYS_semop, "semop", WaitKind::Lock, FirstArgument::None),
    call(
        libc::SYS_semtimedop,
        "semtimedop",
        WaitKind::Lock,
        FirstArgument::None,
    ),
    call(
        libc::SYS_nanosleep,
        "nanosleep",
        WaitKind::Sleep,
        FirstArgument::None,
    ),
    call(
        libc::SYS_clock_nanosleep,
        "clock_nanosleep",
        WaitKind::Sleep,
        FirstArgument::None,
    ),
    call(
        libc::SYS_rt_sigsuspend,
        "sigsuspend",
        WaitKind::Sleep,
        FirstArgument::None,
    ),
    call(
        libc::SYS_rt_sigtimedwait,
        "sigtimedwait",
        WaitKind::Sleep,
        FirstArgument::None,
    ),
    call(
        libc::SYS_restart_syscall,
        "a timed wait",
        WaitKind::Sleep,
        FirstArgument::None,
    ),
    call(libc::SYS_wait4, "wait4", WaitKind::Child, FirstArgument::None),
    call(libc::SYS_waitid, "waitid", WaitKind::Child, FirstArgument::None),
    call(libc::SYS_read, "read", WaitKind::Io, FirstArgument::Descriptor),
    call(
        libc::SYS_pread64,
        "pread",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(libc::SYS_readv, "readv", WaitKind::Io, FirstArgument::Descriptor),
    call(libc::SYS_write, "write", WaitKind::Io, FirstArgument::Descriptor),
    call(
        libc::SYS_pwrite64,
        "pwrite",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(
        libc::SYS_writev,
        "writev",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(libc::SYS_fsync, "fsync", WaitKind::Io, FirstArgument::Descriptor),
    call(
        libc::SYS_fdatasync,
        "fdatasync",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(libc::SYS_close, "close", WaitKind::Io, FirstArgument::None),
    call(libc::SYS_fstat, "fstat", WaitKind::Io, FirstArgument::Descriptor),
    call(
        libc::SYS_getdents64,
        "getdents",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(
        libc::SYS_recvfrom,
        "recv",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(
        libc::SYS_recvmsg,
        "recvmsg",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(libc::SYS_sendto, "send", WaitKind::Io, FirstArgument::Descriptor),
    call(
        libc::SYS_sendmsg,
        "sendmsg",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(
        libc::SYS_connect,
        "connect",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(
        libc::SYS_accept,
        "accept",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(
        libc::SYS_accept4,
        "accept",
        WaitKind::Io,
        FirstArgument::Descriptor,
    ),
    call(libc::SYS_ioctl, "ioctl", WaitKind::Io, FirstArgument::Descriptor),
    call(libc::SYS_openat, "open", WaitKind::Io, FirstArgument::Path),
    call(libc::SYS_newfstatat, "stat", WaitKind::Io, FirstArgument::Path),
    call(libc::SYS_statx, "stat", WaitKind::Io, FirstArgument::Path),
    call(libc::SYS_ppoll, "poll", WaitKind::Io, FirstArgument::Descriptors),
    call(libc::SYS_pselect6, "select", WaitKind::Io, FirstArgument::None),
    call(
        libc::SYS_epoll_pwait,
        "epoll_wait",
        WaitKind::Io,
        FirstArgument::None,
    ),
    call(libc::SYS_mmap, "mmap", WaitKind::Other, FirstArgument::None),
    call(libc::SYS_munmap, "munmap", WaitKind::Other, FirstArgument::None),
    call(libc::SYS_clone, "clone", WaitKind::Other, FirstArgument::None),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_poll, "poll", WaitKind::Io, FirstArgument::Descriptors),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_select, "select", WaitKind::Io, FirstArgument::None),
    #[cfg(target_arch = "x86_64")]
    call(
        libc::SYS_epoll_wait,
        "epoll_wait",
        WaitKind::Io,
        FirstArgument::None,
    ),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_stat, "stat", WaitKind::Io, FirstArgument::None),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_pause, "pause", WaitKind::Sleep, FirstArgument::None),
];

impl SystemCall {
    /// Returns `None` while the thread runs, or if its state cannot be read.
    pub fn of(process: &Process, tid: u32) -> Option<Self> {
        Self::parse(&process.thread_text(tid, "syscall")?)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (number, rest) = text.split_once(' ')?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let words: Vec<u64> = rest.split_whitespace().map(hex).collect::<Option<_>>()?;
        let (args, &[sp, pc]) = words.split_last_chunk()?;
        let number = Some(number.parse().ok()?).filter(|number| *number >= 0);
        Some(Self {
            number,
            args: args.try_into().unwrap_or_default(),
            sp,
            pc,
        })
    }

    /// Says what the thread waits for, and for how long at most.
    pub fn describe(&self, process: &Process) -> BlockedCall {
        let Some(number) = self.number else {
            return BlockedCall {
                kind: WaitKind::Io,
                call: "the kernel, as in a page fault".into(),
                timeout: None,
            };
        };
        let Some(known) = CALLS.iter().find(|known| known.number == number) else {
            return BlockedCall {
                kind: WaitKind::Other,
                call: format!("system call {number}"),
                timeout: None,
            };
        };
        let name = known.name;
        let [first, second, ..] = self.args;
        // Python before 3.11 sleeps in a `select` of nothing, and aarch64 pauses in a `poll` of nothing.
        let is_sleep = (name == "select" && first == 0) || (name == "poll" && second == 0);
        let call = match self.file(known.first_argument, process) {
            Some(file) if !file.is_empty() => format!("{name} of {file}"),
            _ => name.into(),
        };
        BlockedCall {
            kind: if is_sleep { WaitKind::Sleep } else { known.kind },
            call,
            timeout: self.timeout(name, Memory::of(process)),
        }
    }

    /// The file, pipe or socket that the call is about, if there is exactly one.
    fn file(&self, first_argument: FirstArgument, process: &Process) -> Option<String> {
        let memory = Memory::of(process);
        let [first, second, ..] = self.args;
        let descriptor = match first_argument {
            FirstArgument::Descriptor => first as i32,
            FirstArgument::Descriptors if second == 1 => memory.word(first, 0)? as i32,
            FirstArgument::Descriptors | FirstArgument::None => return None,
            FirstArgument::Path => {
                let bytes = memory.up_to(second, MAX_PATH_BYTES).0;
                let path = bytes.split(|byte| *byte == 0).next()?;
                return Some(String::from_utf8_lossy(path).into());
            }
        };
        let target = fs::read_link(process.path(&format!("fd/{descriptor}"))).ok()?;
        Some(target.display().to_string())
    }

    fn timeout(&self, name: &str, memory: Memory) -> Option<Time> {
        let args = self.args;
        // Reads a `timespec` or a `timeval`, whose second field counts in `unit`.
        let span = |address: u64, unit: Time| {
            let field = |offset| Some(memory.word(address, offset)?.min(MAX_TIME_FIELD) as Time);
            Some(field(0)? * SECOND + field(8)? * unit)
        };
        let until = |address, clock| Some((span(address, 1)? - clock::read(clock)).max(0));
        let milliseconds = |arg: u64| Some(Time::from(arg as i32) * MILLISECOND).filter(|time| *time >= 0);
        let operation = args[1] as i32;
        match (self.number?, name) {
            (libc::SYS_nanosleep, _) => span(args[0], 1),
            (libc::SYS_clock_nanosleep, _) if operation & libc::TIMER_ABSTIME == 0 => span(args[2], 1),
            (libc::SYS_clock_nanosleep, _) => until(args[2], ClockId::from_raw(args[0] as i32)),
            (libc::SYS_futex, _) if operation & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT => span(args[3], 1),
            (libc::SYS_futex, _) if operation & libc::FUTEX_CLOCK_REALTIME != 0 => {
                until(args[3], ClockId::CLOCK_REALTIME)
            }
            (libc::SYS_futex, _) => until(args[3], ClockId::CLOCK_MONOTONIC),
            (libc::SYS_ppoll | libc::SYS_rt_sigtimedwait, _) => span(args[2], 1),
            (libc::SYS_pselect6, _) => span(args[4], 1),
            // The time left is not known, so the wait may end at any moment.
            (libc::SYS_restart_syscall, _) => Some(0),
            (_, "select") => span(args[4], MICROSECOND),
            (_, "poll") => milliseconds(args[2]),
            (_, "epoll_wait") => milliseconds(args[3]),
            _ => None,
        }
    }
}
