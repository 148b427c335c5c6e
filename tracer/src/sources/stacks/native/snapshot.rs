//! A thread's registers and the top of its stack, at one instant.
//!
//! For a thread that waits, `/proc` gives two registers and its stack stands still. One that runs is sampled by the
//! kernel's timer interrupt, as `perf record` would.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};

use aya_obj::generated::perf_event_attr;
use memmap2::MmapOptions;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::sources::system_call::SystemCall;
use crate::target::{Bytes, Memory, Process};

/// Less than perf's limit of 64 KiB for a record.
const MAX_SAMPLED_BYTES: usize = 60 << 10;
/// The frame pointer, on aarch64 the link register, the stack pointer and the program counter.
const SAMPLED_REGISTERS: u64 = if cfg!(target_arch = "aarch64") {
    0xf << 29
} else {
    7 << 6
};

#[derive(Clone, Copy, Debug)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: Option<u64>,
    pub link: Option<u64>,
}

pub struct Snapshot {
    pub registers: Registers,
    /// From the stack pointer up.
    pub stack: Bytes,
    /// `None` if it was running.
    pub call: Option<SystemCall>,
}

impl Snapshot {
    /// Waits this many milliseconds for a thread that is ready to run to be given a core.
    pub fn take(process: &Process, tid: u32, bytes: usize, patience: u8) -> Option<Self> {
        let waiting = || {
            let call = SystemCall::of(process, tid)?;
            let (stack, registers) = (
                Memory::of(process).up_to(call.sp, bytes),
                Registers {
                    pc: call.pc,
                    sp: call.sp,
                    fp: None,
                    link: None,
                },
            );
            (SystemCall::of(process, tid)? == call).then_some(Self {
                registers,
                stack,
                call: Some(call),
            })
        };
        waiting()
            .or_else(|| Self::of_running(tid, bytes.min(MAX_SAMPLED_BYTES), patience))
            .or_else(waiting)
    }

    fn of_running(tid: u32, bytes: usize, patience: u8) -> Option<Self> {
        const SOFTWARE: u32 = 1;
        const REGISTERS_AND_STACK: u64 = 3 << 12;
        const CLOSE_ON_EXEC: u64 = 8;
        const REFRESH: libc::Ioctl = 0x2402;
        // SAFETY: the structure holds only integers, and the zeros ask for the CPU clock.
        let mut request: perf_event_attr = unsafe { std::mem::zeroed() };
        (request.type_, request.size) = (SOFTWARE, size_of::<perf_event_attr>() as u32);
        (request.sample_type, request.sample_regs_user) = (REGISTERS_AND_STACK, SAMPLED_REGISTERS);
        request.sample_stack_user = bytes as u32;
        request.__bindgen_anon_1.sample_period = 20_000;
        request.__bindgen_anon_2.wakeup_events = 1;
        request.set_disabled(1);
        // SAFETY: the kernel only reads the request, and a descriptor that it returns is ours alone.
        let event = unsafe {
            let fd = libc::syscall(
                libc::SYS_perf_event_open,
                &raw const request,
                tid,
                -1,
                -1,
                CLOSE_ON_EXEC,
            );
            File::from_raw_fd(i32::try_from(fd).ok().filter(|fd| *fd >= 0)?)
        };
        let page = procfs::page_size() as usize;
        let length = page + (bytes + 128).next_power_of_two().max(page);
        // SAFETY: the kernel writes one record and then disables the event, and the ring is read only after that.
        let ring = unsafe {
            let ring = MmapOptions::new().len(length).map_mut(&event).ok()?;
            libc::ioctl(event.as_raw_fd(), REFRESH, 1);
            ring
        };
        let mut ready = [PollFd::new(event.as_fd(), PollFlags::POLLIN)];
        poll(&mut ready, PollTimeout::from(patience))
            .ok()
            .filter(|count| *count > 0)?;
        Self::parse(Bytes(ring[page..].to_vec()))
    }

    /// A header, the ABI, the registers, the room for the stack, the stack, and how much of it is there.
    fn parse(record: Bytes) -> Option<Self> {
        const SAMPLE: i32 = 9;
        let count = SAMPLED_REGISTERS.count_ones() as usize;
        let (register, start) = (|nth: usize| record.word(16 + 8 * nth), 24 + 8 * count);
        (record.int(0)? == SAMPLE && record.word(8)? != 0).then_some(())?;
        let length = record.word(start + record.word(start - 8)? as usize)? as usize;
        let link = register(1).filter(|_| cfg!(target_arch = "aarch64"));
        Some(Self {
            registers: Registers {
                pc: register(count - 1)?,
                sp: register(count - 2)?,
                fp: register(0),
                link,
            },
            stack: Bytes(record.0.get(start..start + length)?.to_vec()),
            call: None,
        })
    }
}
