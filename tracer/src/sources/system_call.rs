//! The system call that a thread waits in, as `/proc` shows it without stopping the thread.

use std::fs;

use nix::time::ClockId;
use tracer_analysis::model::snapshot::{BlockedCall, WaitKind};
use tracer_analysis::model::{MICROSECOND, MILLISECOND, SECOND, Time};

use crate::os::clock;
use crate::target::{Memory, Process};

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
enum Object {
    None,
    Descriptor,
    /// A list of descriptors to poll.
    Descriptors,
    /// A directory, which a path follows.
    Path,
}

const CALLS: &[(i64, &str, WaitKind, Object)] = &[
    (libc::SYS_futex, "futex", WaitKind::Lock, Object::None),
    (libc::SYS_flock, "flock", WaitKind::Lock, Object::Descriptor),
    (libc::SYS_fcntl, "fcntl", WaitKind::Lock, Object::Descriptor),
    (libc::SYS_semop, "semop", WaitKind::Lock, Object::None),
    (libc::SYS_semtimedop, "semtimedop", WaitKind::Lock, Object::None),
    (libc::SYS_nanosleep, "nanosleep", WaitKind::Sleep, Object::None),
    (
        libc::SYS_clock_nanosleep,
        "clock_nanosleep",
        WaitKind::Sleep,
        Object::None,
    ),
    (
        libc::SYS_rt_sigsuspend,
        "sigsuspend",
        WaitKind::Sleep,
        Object::None,
    ),
    (
        libc::SYS_rt_sigtimedwait,
        "sigtimedwait",
        WaitKind::Sleep,
        Object::None,
    ),
    (
        libc::SYS_restart_syscall,
        "a timed wait",
        WaitKind::Sleep,
        Object::None,
    ),
    (libc::SYS_wait4, "wait4", WaitKind::Child, Object::None),
    (libc::SYS_waitid, "waitid", WaitKind::Child, Object::None),
    (libc::SYS_read, "read", WaitKind::Io, Object::Descriptor),
    (libc::SYS_pread64, "pread", WaitKind::Io, Object::Descriptor),
    (libc::SYS_readv, "readv", WaitKind::Io, Object::Descriptor),
    (libc::SYS_write, "write", WaitKind::Io, Object::Descriptor),
    (libc::SYS_pwrite64, "pwrite", WaitKind::Io, Object::Descriptor),
    (libc::SYS_writev, "writev", WaitKind::Io, Object::Descriptor),
    (libc::SYS_fsync, "fsync", WaitKind::Io, Object::Descriptor),
    (libc::SYS_fdatasync, "fdatasync", WaitKind::Io, Object::Descriptor),
    (libc::SYS_close, "close", WaitKind::Io, Object::None),
    (libc::SYS_fstat, "fstat", WaitKind::Io, Object::Descriptor),
    (libc::SYS_getdents64, "getdents", WaitKind::Io, Object::Descriptor),
    (libc::SYS_recvfrom, "recv", WaitKind::Io, Object::Descriptor),
    (libc::SYS_recvmsg, "recvmsg", WaitKind::Io, Object::Descriptor),
    (libc::SYS_sendto, "send", WaitKind::Io, Object::Descriptor),
    (libc::SYS_sendmsg, "sendmsg", WaitKind::Io, Object::Descriptor),
    (libc::SYS_connect, "connect", WaitKind::Io, Object::Descriptor),
    (libc::SYS_accept, "accept", WaitKind::Io, Object::Descriptor),
    (libc::SYS_accept4, "accept", WaitKind::Io, Object::Descriptor),
    (libc::SYS_ioctl, "ioctl", WaitKind::Io, Object::Descriptor),
    (libc::SYS_openat, "open", WaitKind::Io, Object::Path),
    (libc::SYS_newfstatat, "stat", WaitKind::Io, Object::Path),
    (libc::SYS_statx, "stat", WaitKind::Io, Object::Path),
    (libc::SYS_ppoll, "poll", WaitKind::Io, Object::Descriptors),
    (libc::SYS_pselect6, "select", WaitKind::Io, Object::None),
    (libc::SYS_epoll_pwait, "epoll_wait", WaitKind::Io, Object::None),
    (libc::SYS_mmap, "mmap", WaitKind::Other, Object::None),
    (libc::SYS_munmap, "munmap", WaitKind::Other, Object::None),
    (libc::SYS_clone, "clone", WaitKind::Other, Object::None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_poll, "poll", WaitKind::Io, Object::Descriptors),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_select, "select", WaitKind::Io, Object::None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_epoll_wait, "epoll_wait", WaitKind::Io, Object::None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_stat, "stat", WaitKind::Io, Object::None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_pause, "pause", WaitKind::Sleep, Object::None),
];

impl SystemCall {
    /// `None` while the thread runs, or if it cannot be told.
    pub fn of(process: &Process, tid: u32) -> Option<Self> {
        Self::parse(&process.thread_text(tid, "syscall")?)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (number, rest) = text.split_once(' ')?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let words: Vec<u64> = rest.split_whitespace().map(hex).collect::<Option<_>>()?;
        let (args, &[sp, pc]) = words.split_last_chunk()?;
        let number = Some(number.parse().ok()?).filter(|it| *it >= 0);
        Some(Self {
            number,
            args: args.try_into().unwrap_or_default(),
            sp,
            pc,
        })
    }

    pub fn describe(&self, process: &Process) -> BlockedCall {
        let Some(&(_, name, mut kind, object)) = CALLS.iter().find(|it| Some(it.0) == self.number) else {
            let call = self.number.map_or("the kernel, as in a page fault".into(), |it| {
                format!("system call {it}")
            });
            return BlockedCall {
                kind: if self.number.is_some() {
                    WaitKind::Other
                } else {
                    WaitKind::Io
                },
                call,
                timeout: None,
            };
        };
        let (memory, [first, second, ..]) = (Memory::of(process), self.args);
        // Python sleeps that way before 3.11, and aarch64 pauses so.
        if (name == "select" && first == 0) || (name == "poll" && second == 0) {
            kind = WaitKind::Sleep;
        }
        let file = |fd: i32| {
            Some(
                fs::read_link(process.path(&format!("fd/{fd}")))
                    .ok()?
                    .display()
                    .to_string(),
            )
        };
        let object = match object {
            Object::None => None,
            Object::Descriptor => file(first as i32),
            Object::Descriptors => memory
                .word(first, 0)
                .filter(|_| second == 1)
                .and_then(|it| file(it as i32)),
            Object::Path => {
                let bytes = memory.up_to(second, 512).0;
                bytes
                    .split(|byte| *byte == 0)
                    .next()
                    .map(|path| String::from_utf8_lossy(path).into())
            }
        };
        let call = object
            .filter(|it| !it.is_empty())
            .map_or(name.into(), |it| format!("{name} of {it}"));
        BlockedCall {
            kind,
            call,
            timeout: self.timeout(name, memory),
        }
    }

    fn timeout(&self, name: &str, memory: Memory) -> Option<Time> {
        let args = self.args;
        let span = |address: u64, unit: Time| {
            let [seconds, rest] =
                [0, 8].map(|offset| memory.word(address, offset).map(|it| it.min(1 << 32) as Time));
            Some(seconds? * SECOND + rest? * unit)
        };
        let until = |address, clock| Some((span(address, 1)? - clock::read(clock)).max(0));
        let milliseconds = |arg: u64| Some(Time::from(arg as i32) * MILLISECOND).filter(|it| *it >= 0);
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
            // How long is not known, so it may end at any time.
            (libc::SYS_restart_syscall, _) => Some(0),
            (_, "select") => span(args[4], MICROSECOND),
            (_, "poll") => milliseconds(args[2]),
            (_, "epoll_wait") => milliseconds(args[3]),
            _ => None,
        }
    }
}
