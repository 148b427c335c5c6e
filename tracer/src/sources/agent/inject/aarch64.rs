//! aarch64: the registers, the signal frame and the bootstrap's code.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::choice::Wait;
use super::tracee::Tracee;

/// How a seccomp filter sees this architecture.
pub const AUDIT_ARCH: u32 = 0xc000_00b7;
/// `mov x8, 139; svc 0`.
pub const SIGRETURN_CODE: [&[u8]; 1] = [b"\x68\x11\x80\xd2\x01\x00\x00\xd4"];

const SVC: [u8; 4] = 0xd400_0001u32.to_le_bytes();
/// The bits of `pstate` that say which kind of indirect branch was just taken.
const BRANCH_TYPE: u64 = 3 << 10;
const TLS_SET: u32 = 0x401;
const SVE_SET: u32 = 0x405;
const STREAMING_SVE_SET: u32 = 0x40b;
const ZA_SET: u32 = 0x40c;
/// The room that a frame has for its records of vector state.
const RECORDS_BYTES: usize = 4096;

/// Whether a mapping with this name has [`SIGRETURN_CODE`].
pub fn holds_sigreturn(file_name: &str) -> bool {
    file_name == "[vdso]"
}

/// The kernel's `user_pt_regs`, which is also how a signal frame holds the general registers.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct GeneralRegisters {
    x: [u64; 31],
    sp: u64,
    pc: u64,
    pstate: u64,
}

/// The head of the SVE and SME register sets.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct VectorHeader {
    size: u32,
    max_size: u32,
    vector_bytes: u16,
    max_vector_bytes: u16,
    /// Bit 0 says that the scalable registers are live.
    flags: u16,
    reserved: u16,
}

/// A stopped thread's registers.
pub struct Registers {
    general: GeneralRegisters,
    thread_pointer: u64,
    is_at_syscall: bool,
}

impl Registers {
    pub fn read(tracee: &Tracee, memory: &File) -> io::Result<Self> {
        let mut general = GeneralRegisters::new_zeroed();
        let mut thread_pointer = 0u64;
        let mut instruction = [0; 4];
        tracee.registers(libc::NT_PRSTATUS as u32, general.as_mut_bytes())?;
        tracee.registers(TLS_SET, thread_pointer.as_mut_bytes())?;
        memory.read_exact_at(&mut instruction, general.pc)?;
        Ok(Self {
            general,
            thread_pointer,
            is_at_syscall: instruction == SVC,
        })
    }

    pub fn pc(&self) -> u64 {
        self.general.pc
    }

    pub fn sp(&self) -> u64 {
        self.general.sp
    }

    pub fn thread_pointer(&self) -> u64 {
        self.thread_pointer
    }

    pub fn result(&self) -> u64 {
        self.general.x[0]
    }

    /// The system call that the stop interrupted. The kernel has already moved `pc` back to it, and restored `x0`.
    pub fn wait(&self) -> Option<Wait> {
        let x = &self.general.x;
        self.is_at_syscall.then_some(Wait {
            number: x[8],
            args: [x[0], x[1], x[2], x[3], x[4], x[5]],
        })
    }

    /// The registers for a call of `function` that returns into the frame.
    pub fn calling(&self, function: u64, args: &[u64], frame: u64, sigreturn: u64) -> Vec<u8> {
        let mut call = GeneralRegisters {
            pc: function,
            sp: frame,
            pstate: self.general.pstate & !BRANCH_TYPE,
            ..self.general
        };
        call.x[..args.len()].copy_from_slice(args);
        call.x[30] = sigreturn;
        call.as_bytes().to_vec()
    }

    /// The address for a signal frame that restores the thread as it is now, and the frame's bytes.
    pub fn signal_frame(&self, tracee: &Tracee, _sigreturn: u64) -> io::Result<(u64, Vec<u8>)> {
        const SIGINFO_BYTES: usize = 128;
        /// The offsets of `uc_sigmask` and `uc_mcontext` in the `ucontext` that follows the `siginfo`.
        const MASK_OFFSET: usize = 40;
        const CONTEXT_OFFSET: usize = 176;
        const FAULT_ADDRESS_BYTES: usize = 8;
        /// This much is left untouched below the stack pointer.
        const STACK_GAP: u64 = 128;

        // `siginfo`, flags, link, and a zero `uc_stack`, which leaves the alternate stack alone.
        let mut frame = vec![0; SIGINFO_BYTES + MASK_OFFSET];
        frame.extend(tracee.signal_mask()?.as_bytes());
        // Padding, then the fault address.
        frame.resize(SIGINFO_BYTES + CONTEXT_OFFSET + FAULT_ADDRESS_BYTES, 0);
        frame.extend(self.general.as_bytes());
        frame.resize(frame.len().next_multiple_of(16), 0);
        frame.extend(vector_records(tracee)?);
        Ok(((self.general.sp - STACK_GAP - frame.len() as u64) & !15, frame))
    }
}

/// The frame's records of the floating-point and vector registers.
fn vector_records(tracee: &Tracee) -> io::Result<Vec<u8>> {
    const FPSIMD_MAGIC: u32 = 0x4650_8001;
    const SVE_MAGIC: u32 = 0x5356_4501;
    let header_of = |set| {
        let mut header = VectorHeader::new_zeroed();
        tracee
            .registers(set, header.as_mut_bytes())
            .is_ok()
            .then_some(header)
    };
    let is_live = |header: &VectorHeader| header.flags & 1 == 1;
    let has_matrix = header_of(ZA_SET).is_some_and(|header| header.size as usize > size_of::<VectorHeader>());
    if has_matrix || header_of(STREAMING_SVE_SET).is_some_and(|header| is_live(&header) && header.size > 16) {
        return Err(io::Error::other("its threads have live SME state"));
    }

    // The two status words come first in a frame, and last in the register set.
    let mut fpsimd = [0; 528];
    tracee.registers(libc::NT_PRFPREG as u32, &mut fpsimd)?;
    let mut records = [[FPSIMD_MAGIC, 528].as_bytes(), &fpsimd[512..520], &fpsimd[..512]].concat();

    if let Some(header) = header_of(SVE_SET).filter(is_live) {
        // 32 vector registers, then 16 predicates and the first-fault register, at a bit for each byte.
        let vector_bytes = usize::from(header.vector_bytes);
        let size =
            (size_of::<VectorHeader>() + 32 * vector_bytes + 17 * vector_bytes / 8).next_multiple_of(16);
        let mut record = vec![0; size];
        tracee.registers(SVE_SET, &mut record)?;
        record[..16].copy_from_slice([SVE_MAGIC, size as u32, header.vector_bytes.into(), 0].as_bytes());
        records.extend(record);
    }
    // A zero record ends the list.
    if records.len() + 16 > RECORDS_BYTES {
        return Err(io::Error::other(
            "its vector registers do not fit a basic signal frame",
        ));
    }
    records.resize(RECORDS_BYTES, 0);
    Ok(records)
}

super::bootstrap::assemble!(
    "
    // On the borrowed thread, with the parameters in x0. The frame restores every register.
    mov x19, x0
    mov x22, x30
    sub sp, sp, 16
    ldr x9, [x19, {errno_location}]
    blr x9
    mov x20, x0
    ldr w21, [x0]
    mov x0, sp
    mov x1, 0
    adr x2, .Lnpu_trace_thread
    mov x3, x19
    ldr x9, [x19, {pthread_create}]
    blr x9
    str w21, [x20]
    add sp, sp, 16
    ret x22

.Lnpu_trace_thread:
    stp x19, x20, [sp, -32]!            // the parameters, the socket
    stp x21, x30, [sp, 16]              // the library's handle
    mov x19, x0
    ldr x9, [x19, {pthread_self}]
    blr x9
    ldr x9, [x19, {pthread_detach}]
    blr x9

    mov x0, x19
    mov x1, {PAGE}
    mov x2, {READ_WRITE}
    mov x8, {SYS_mprotect}
    svc 0
    cbnz x0, .Lnpu_trace_done

    mov x0, {AF_UNIX}
    mov x1, {SOCKET_TYPE} & 0xffff
    movk x1, {SOCKET_TYPE} >> 16, lsl 16
    mov x2, 0
    mov x8, {SYS_socket}
    svc 0
    mov x20, x0
    tbnz x0, 63, .Lnpu_trace_done

    add x1, x19, {address}
    mov x2, {ADDRESS_BYTES}
    mov x8, {SYS_connect}
    svc 0
    cbnz x0, .Lnpu_trace_close_socket

    mov x0, x20
    add x1, x19, {message}
    mov x2, {MSG_CMSG_CLOEXEC}
    mov x8, {SYS_recvmsg}
    svc 0
    ldr w0, [x19, {descriptor}]
    tbnz w0, 31, .Lnpu_trace_close_socket
    mov x21, 0
    ldr x1, [x19, {secret}]
    ldr x2, [x19, {proof}]
    cmp x1, x2
    b.ne .Lnpu_trace_close_file

    add x1, x19, {PATH_DIGITS_END}
    mov w2, 10
.Lnpu_trace_digit:
    udiv w3, w0, w2
    msub w4, w3, w2, w0
    add w4, w4, 48
    strb w4, [x1, -1]!
    mov w0, w3
    cbnz w0, .Lnpu_trace_digit

    mov w0, 1
    str w0, [x19, {is_loading}]
    adr x0, .Lnpu_trace_before_fork
    mov x1, 0
    adr x2, .Lnpu_trace_in_child
    mov x3, 0
    ldr x9, [x19, {register_atfork}]
    blr x9
    add x0, x19, {path}
    mov x1, {RTLD_NOW}
    ldr x9, [x19, {dlopen}]
    blr x9
    str wzr, [x19, {is_loading}]
    mov x21, x0
    cbnz x0, .Lnpu_trace_close_file

    // The tracer cuts the loader's message at its NUL.
    ldr x9, [x19, {dlerror}]
    blr x9
    mov x1, x0
    mov x0, x20
    mov x2, 512
    mov x3, {MSG_NOSIGNAL}
    mov x4, 0
    mov x5, 0
    mov x8, {SYS_sendto}
    svc 0

.Lnpu_trace_close_file:
    ldr w0, [x19, {descriptor}]
    mov x8, {SYS_close}
    svc 0
    cbz x21, .Lnpu_trace_close_socket
    mov x0, x21
    add x1, x19, {entry_name}
    ldr x9, [x19, {dlsym}]
    blr x9
    cbz x0, .Lnpu_trace_close_socket
    mov x9, x0
    mov x0, x20
    blr x9
    b .Lnpu_trace_done

.Lnpu_trace_close_socket:
    mov x0, x20
    mov x8, {SYS_close}
    svc 0
.Lnpu_trace_done:
    ldp x21, x30, [sp, 16]
    ldp x19, x20, [sp], 32
    mov x0, 0
    ret

.Lnpu_trace_before_fork:
    adr x9, .Lnpu_trace_start
    add x9, x9, {PAGE}
    mov w10, {FORK_HOLD_MS}
.Lnpu_trace_hold:
    ldr w0, [x9, {is_loading}]
    cbz w0, .Lnpu_trace_release
    add x0, x9, {millisecond}
    mov x1, 0
    mov x8, {SYS_nanosleep}
    svc 0
    subs w10, w10, 1
    b.ne .Lnpu_trace_hold
.Lnpu_trace_release:
    ret

.Lnpu_trace_in_child:
    adr x9, .Lnpu_trace_start
    add x9, x9, {PAGE}
    str wzr, [x9, {is_loading}]
    ret
    "
);
