//! A thread's registers and the top of its stack, at one instant.
//!
//! For a thread that waits, `/proc` gives two registers, and its stack does not change. A thread that runs is
//! sampled by the kernel's timer interrupt, as `perf record` would do it.

use std::os::fd::{AsFd, AsRawFd};

use memmap2::MmapOptions;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::os::perf_events;
use crate::sources::system_call::SystemCall;
use crate::target::{Bytes, Memory, Process};

/// Less than perf's limit of 64 KiB for a record.
const MAX_SAMPLED_BYTES: usize = 60 << 10;
/// Room in a perf record for everything but the stack.
const RECORD_HEAD_BYTES: usize = 128;
/// The thread is sampled once it has run for this long.
const SAMPLE_PERIOD_NS: u64 = 20_000;
/// The frame pointer, on aarch64 the link register, the stack pointer and the program counter.
const SAMPLED_REGISTERS: u64 = if cfg!(target_arch = "aarch64") {
    0xf << 29
} else {
    7 << 6
};

/// The registers that unwinding needs.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    /// The frame pointer, if it is known.
    pub fp: Option<u64>,
    /// aarch64's link register, if it is known.
    pub link: Option<u64>,
}

/// A thread's registers and the top of its stack, at one instant.
pub struct StackSnapshot {
    pub registers: Registers,
    /// From the stack pointer up.
    pub stack: Bytes,
    /// The system call that the thread was waiting in, or `None` if it was running.
    pub call: Option<SystemCall>,
}

impl StackSnapshot {
    /// Copies up to `bytes` of the stack. A thread that is ready to run is given the timeout to get a core.
    pub fn take(process: &Process, tid: u32, bytes: usize, timeout_ms: u8) -> Option<Self> {
        Self::of_waiting(process, tid, bytes)
            .or_else(|| Self::of_running(tid, bytes.min(MAX_SAMPLED_BYTES), timeout_ms))
            .or_else(|| Self::of_waiting(process, tid, bytes))
    }

    /// The word at an address of the process, if the copy of the stack has it.
    pub(super) fn word_at(&self, address: u64) -> Option<u64> {
        self.stack.word(address.checked_sub(self.registers.sp)? as usize)
    }

    fn of_waiting(process: &Process, tid: u32, bytes: usize) -> Option<Self> {
        let call = SystemCall::of(process, tid)?;
        let stack = Memory::of(process).up_to(call.sp, bytes);
        let registers = Registers {
            pc: call.pc,
            sp: call.sp,
            fp: None,
            link: None,
        };
        // The copy is good only if the thread is still in the same call.
        (SystemCall::of(process, tid)? == call).then_some(Self {
            registers,
            stack,
            call: Some(call),
        })
    }

    fn of_running(tid: u32, bytes: usize, timeout_ms: u8) -> Option<Self> {
        const SOFTWARE: u32 = 1;
        const REGISTERS_AND_STACK: u64 = 3 << 12;
        const REFRESH: libc::Ioctl = 0x2402;
        // With no further setting, a software event is the CPU clock.
        let mut request = perf_events::disabled_event(SOFTWARE);
        request.sample_type = REGISTERS_AND_STACK;
        request.sample_regs_user = SAMPLED_REGISTERS;
        request.sample_stack_user = bytes as u32;
        request.__bindgen_anon_1.sample_period = SAMPLE_PERIOD_NS;
        request.__bindgen_anon_2.wakeup_events = 1;
        let event = perf_events::open(&request, tid).ok()?;
        let page = procfs::page_size() as usize;
        let length = page + (bytes + RECORD_HEAD_BYTES).next_power_of_two().max(page);
        // SAFETY: the kernel writes one record and then disables the event, and the ring is read only after that.
        let ring = unsafe {
            let ring = MmapOptions::new().len(length).map_mut(&event).ok()?;
            libc::ioctl(event.as_raw_fd(), REFRESH, 1);
            ring
        };
        let mut ready = [PollFd::new(event.as_fd(), PollFlags::POLLIN)];
        poll(&mut ready, PollTimeout::from(timeout_ms))
            .ok()
            .filter(|count| *count > 0)?;
        Self::parse(Bytes(ring[page..].to_vec()))
    }

    /// A sample record holds a header, the ABI, the registers, the size of the room for the stack, the stack, and how
    /// much of that room is filled.
    fn parse(record: Bytes) -> Option<Self> {
        const SAMPLE: i32 = 9;
        const ABI_OFFSET: usize = 8;
        const REGISTERS_OFFSET: usize = 16;
        // A sample that has no user registers has the ABI 0.
        if record.int(0)? != SAMPLE || record.word(ABI_OFFSET)? == 0 {
            return None;
        }
        let count = SAMPLED_REGISTERS.count_ones() as usize;
        let register = |index: usize| record.word(REGISTERS_OFFSET + 8 * index);
        let room_offset = REGISTERS_OFFSET + 8 * count;
        let start = room_offset + 8;
        let room = record.word(room_offset)? as usize;
        let length = record.word(start + room)? as usize;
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
