//! One seized thread. Every request here leaves it able to carry on if this process dies straight after.

use std::ffi::c_void;
use std::{io, mem, ptr};

use nix::errno::Errno;

const GET_SIGNAL_MASK: u32 = 0x420a;
const SET_SIGNAL_MASK: u32 = 0x420b;
const GET_SECCOMP_FILTER: u32 = 0x420c;
/// A stop of `PTRACE_INTERRUPT`, as `waitid` reports it.
pub const INTERRUPT_STOP: i32 = libc::PTRACE_EVENT_STOP << 8 | libc::SIGTRAP;
/// The bit that `PTRACE_O_TRACESYSGOOD` adds to the signal of a system call's stop. Every real signal is below it.
const SYSCALL_BIT: i32 = 0x80;
/// A stop at the entry or the exit of a system call.
pub const SYSCALL_STOP: i32 = libc::SIGTRAP | SYSCALL_BIT;

/// A thread of the job that we have attached to with ptrace. Dropping it detaches.
pub struct Tracee {
    tid: libc::pid_t,
    /// While the thread is at a stop that we have seen: the signal that it was about to take there, or 0.
    pending_signal: Option<i32>,
}

/// # Safety
/// `address` and `data` are what `request` expects, and any pointer among them is valid for it.
unsafe fn ptrace(request: u32, tid: libc::pid_t, address: usize, data: *mut c_void) -> io::Result<usize> {
    // SAFETY: the caller guarantees it.
    Ok(Errno::result(unsafe {
        libc::syscall(libc::SYS_ptrace, request as usize, tid as usize, address, data)
    })? as usize)
}

impl Tracee {
    /// Seizing sends no signal, and the kernel detaches if we die. Without `TRACESYSGOOD`, our death at
    /// a system call's stop would leave the thread a fatal SIGTRAP.
    pub fn seize(tid: u32) -> io::Result<Self> {
        let tid = tid as libc::pid_t;
        // SAFETY: the options are a number.
        unsafe {
            ptrace(
                libc::PTRACE_SEIZE,
                tid,
                0,
                libc::PTRACE_O_TRACESYSGOOD as usize as _,
            )
        }?;
        Ok(Self {
            tid,
            pending_signal: None,
        })
    }

    /// Stops the thread. Returns the kind of stop, which may differ from [`INTERRUPT_STOP`].
    pub fn interrupt(&mut self) -> io::Result<i32> {
        self.resume_and_wait(libc::PTRACE_INTERRUPT)
    }

    /// Lets the thread run to the next entry or exit of a system call. Returns the kind of stop.
    pub fn run_to_syscall(&mut self) -> io::Result<i32> {
        self.resume_and_wait(libc::PTRACE_SYSCALL)
    }

    fn resume_and_wait(&mut self, request: u32) -> io::Result<i32> {
        self.pending_signal = None;
        // SAFETY: neither request takes a pointer, and `info` is valid as zeros and filled in by the wait.
        let info = unsafe {
            ptrace(request, self.tid, 0, ptr::null_mut())?;
            let mut info: libc::siginfo_t = mem::zeroed();
            // `WNOWAIT` leaves the stop unconsumed, so that a signal in it survives our death.
            let flags = libc::WSTOPPED | libc::WEXITED | libc::__WALL | libc::WNOWAIT;
            Errno::result(libc::waitid(libc::P_PID, self.tid as _, &raw mut info, flags))?;
            info
        };
        if info.si_code != libc::CLD_TRAPPED {
            return Err(Errno::ESRCH.into());
        }
        // SAFETY: the wait has filled in the status.
        let status = unsafe { info.si_status() };
        self.pending_signal = Some(if status < SYSCALL_BIT { status } else { 0 });
        Ok(status)
    }

    /// Reads a register set into `bytes`, and returns the part that was filled.
    pub fn registers<'a>(&self, set: u32, bytes: &'a mut [u8]) -> io::Result<&'a mut [u8]> {
        let mut buffer = libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: bytes.len(),
        };
        // SAFETY: `buffer` describes `bytes`.
        unsafe {
            ptrace(
                libc::PTRACE_GETREGSET,
                self.tid,
                set as usize,
                (&raw mut buffer).cast(),
            )
        }?;
        Ok(&mut bytes[..buffer.iov_len])
    }

    /// Sets all the general registers in one request, so that none is ever set without the others.
    pub fn set_general_registers(&self, bytes: &[u8]) -> io::Result<()> {
        let mut buffer = libc::iovec {
            iov_base: bytes.as_ptr().cast_mut().cast(),
            iov_len: bytes.len(),
        };
        // SAFETY: `buffer` describes `bytes`, which the kernel only reads.
        unsafe {
            ptrace(
                libc::PTRACE_SETREGSET,
                self.tid,
                libc::NT_PRSTATUS as usize,
                (&raw mut buffer).cast(),
            )
        }
        .map(drop)
    }

    pub fn signal_mask(&self) -> io::Result<u64> {
        let mut mask = 0u64;
        // SAFETY: `mask` has the stated size.
        unsafe { ptrace(GET_SIGNAL_MASK, self.tid, 8, (&raw mut mask).cast()) }.map(|_| mask)
    }

    pub fn set_signal_mask(&self, mut mask: u64) -> io::Result<()> {
        // SAFETY: `mask` has the stated size.
        unsafe { ptrace(SET_SIGNAL_MASK, self.tid, 8, (&raw mut mask).cast()) }.map(drop)
    }

    /// Writes even to read-only memory, where `/proc/PID/mem` may be set to refuse that.
    pub fn poke(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        for (chunk, address) in bytes.chunks(8).zip((address as usize..).step_by(8)) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            // SAFETY: the address is in the other process, and the data is a number.
            unsafe {
                ptrace(
                    libc::PTRACE_POKETEXT,
                    self.tid,
                    address,
                    usize::from_ne_bytes(word) as _,
                )
            }?;
        }
        Ok(())
    }

    /// The thread's seccomp filters, each as its BPF instructions.
    pub fn seccomp_filters(&self) -> io::Result<Vec<Vec<libc::sock_filter>>> {
        let mut filters = Vec::new();
        loop {
            let mut filter = vec![
                libc::sock_filter {
                    code: 0,
                    jt: 0,
                    jf: 0,
                    k: 0
                };
                libc::BPF_MAXINSNS as usize
            ];
            // SAFETY: no filter is longer than the buffer.
            match unsafe {
                ptrace(
                    GET_SECCOMP_FILTER,
                    self.tid,
                    filters.len(),
                    filter.as_mut_ptr().cast(),
                )
            } {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(filters),
                length => filter.truncate(length?),
            }
            filters.push(filter);
        }
    }
}

impl Drop for Tracee {
    /// If this fails, the thread is not stopped, and is released when this process exits.
    fn drop(&mut self) {
        // Detaching from a stop that we have not seen would swallow its signal. Our exit detaches without that.
        let Some(signal) = self.pending_signal else { return };
        // SAFETY: the signal is a number.
        let _ = unsafe { ptrace(libc::PTRACE_DETACH, self.tid, 0, signal as usize as _) };
    }
}
