//! x86-64: the registers, the signal frame and the bootstrap's code.

use std::arch::x86_64::__cpuid_count;
use std::fs::File;
use std::io;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::choice::Wait;
use super::tracee::Tracee;

/// How a seccomp filter sees this architecture.
pub const AUDIT_ARCH: u32 = 0xc000_003e;
/// `mov rax, 15; syscall`, in its two encodings.
pub const SIGRETURN_CODE: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];

const XSTATE_SET: u32 = 0x202;
/// The bytes below the stack pointer that a function may use without moving it.
const RED_ZONE: u64 = 128;
const TRAP_AND_DIRECTION_FLAGS: u64 = 0x500;
/// The return address, the `ucontext` and the `siginfo`, rounded up so that the vector state after them is aligned.
const FRAME_HEAD_BYTES: usize = 64 * 7 + 8;
/// The length of the `syscall` instruction.
const SYSCALL_BYTES: u64 = 2;
/// What an interrupted system call holds in `rax`, negated: `ERESTARTSYS`, `ERESTARTNOINTR`, `ERESTARTNOHAND` and
/// `ERESTART_RESTARTBLOCK`.
const RESTART_ERRORS: [i64; 4] = [-512, -513, -514, -516];

/// Whether a mapping with this name has [`SIGRETURN_CODE`].
pub fn holds_sigreturn(file_name: &str) -> bool {
    file_name.starts_with("libc.so") || file_name.starts_with("libc-2")
}

/// A stopped thread's general registers, as the kernel's `user_regs_struct`.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Registers {
    r15: u64,
    r14: u64,
    r13: u64,
    r12: u64,
    rbp: u64,
    rbx: u64,
    r11: u64,
    r10: u64,
    r9: u64,
    r8: u64,
    rax: u64,
    rcx: u64,
    rdx: u64,
    rsi: u64,
    rdi: u64,
    orig_rax: u64,
    rip: u64,
    cs: u64,
    flags: u64,
    rsp: u64,
    ss: u64,
    fs_base: u64,
    other_segments: [u64; 5],
}

impl Registers {
    pub fn read(tracee: &Tracee, _memory: &File) -> io::Result<Self> {
        let mut registers = Self::new_zeroed();
        tracee.registers(libc::NT_PRSTATUS as u32, registers.as_mut_bytes())?;
        Ok(registers)
    }

    pub fn pc(&self) -> u64 {
        self.rip
    }

    pub fn sp(&self) -> u64 {
        self.rsp
    }

    pub fn thread_pointer(&self) -> u64 {
        self.fs_base
    }

    pub fn result(&self) -> u64 {
        self.rax
    }

    /// The system call that the stop interrupted, which the kernel would now restart.
    pub fn wait(&self) -> Option<Wait> {
        let is_interrupted = self.orig_rax as i64 >= 0 && RESTART_ERRORS.contains(&(self.rax as i64));
        is_interrupted.then_some(Wait {
            number: self.orig_rax,
            args: [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9],
        })
    }

    /// The registers for a call of `function` that returns into the frame.
    pub fn calling(&self, function: u64, args: &[u64], frame: u64, _sigreturn: u64) -> Vec<u8> {
        let flags = self.flags & !TRAP_AND_DIRECTION_FLAGS;
        let mut call = Self {
            rip: function,
            rsp: frame,
            orig_rax: u64::MAX,
            flags,
            ..*self
        };
        let argument_registers = [
            &mut call.rdi,
            &mut call.rsi,
            &mut call.rdx,
            &mut call.rcx,
            &mut call.r8,
            &mut call.r9,
        ];
        for (register, arg) in argument_registers.into_iter().zip(args) {
            *register = *arg;
        }
        call.as_bytes().to_vec()
    }

    /// The address for a signal frame that restores the thread as it is now, and the frame's bytes.
    pub fn signal_frame(&self, tracee: &Tracee, sigreturn: u64) -> io::Result<(u64, Vec<u8>)> {
        let vectors = vector_state(tracee)?;
        let vectors_address = (self.rsp - RED_ZONE - vectors.len() as u64) & !63;
        // `rt_sigreturn` forgets the kernel's own restart, so the call is made again from its instruction.
        let mut rax = self.rax;
        let mut rip = self.rip;
        if self.wait().is_some() {
            rax = self.orig_rax;
            rip -= SYSCALL_BYTES;
        }
        let words = [
            &[sigreturn][..],
            // Flags that announce XSAVE and `ss`; no link; a zero `uc_stack`, which leaves the alternate stack alone.
            &[7, 0, 0, 0, 0],
            &[
                self.r8, self.r9, self.r10, self.r11, self.r12, self.r13, self.r14, self.r15,
            ],
            &[
                self.rdi, self.rsi, self.rbp, self.rbx, self.rdx, rax, self.rcx, self.rsp, rip, self.flags,
            ],
            &[self.cs | self.ss << 48, 0, 0, 0, 0, vectors_address],
            &[0; 8],
            &[tracee.signal_mask()?],
        ];
        let mut frame = words.concat().as_bytes().to_vec();
        frame.resize(FRAME_HEAD_BYTES, 0);
        frame.extend(vectors);
        Ok((vectors_address - FRAME_HEAD_BYTES as u64, frame))
    }
}

/// The XSAVE area, with the magic numbers without which `rt_sigreturn` silently restores only the SSE registers.
fn vector_state(tracee: &Tracee) -> io::Result<Vec<u8>> {
    const FIRST_MAGIC: u32 = 0x4650_5853;
    const SECOND_MAGIC: u32 = 0x4650_5845;
    /// The offset of the bytes that XSAVE leaves to software: the kernel's `_fpx_sw_bytes`.
    const SOFTWARE_BYTES_OFFSET: usize = 464;
    const HEADER_OFFSET: usize = 512;
    const MIN_AREA_BYTES: usize = 576;
    /// The CPUID leaf that gives each component's size and offset.
    const XSAVE_LEAF: u32 = 13;
    /// The bits of the first two components, which every area has.
    const X87_AND_SSE: u64 = 3;

    let mut state = tracee.registers(XSTATE_SET, &mut [0; 32 << 10])?.to_vec();
    let full_size = state.len();
    let header = state
        .get(HEADER_OFFSET..MIN_AREA_BYTES)
        .ok_or(io::ErrorKind::InvalidData)?;
    let in_use = u64::read_from_prefix(header).map_or(0, |(bits, _)| bits);
    let end_of = |component: u32| {
        let layout = __cpuid_count(XSAVE_LEAF, component);
        (layout.ebx + layout.eax) as usize
    };
    // The whole register set can be larger than the thread's own limit, as on processors with AMX.
    let size = (2..63)
        .filter(|component| in_use >> component & 1 == 1)
        .map(end_of)
        .max()
        .unwrap_or(MIN_AREA_BYTES);
    if size > full_size {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let features = in_use | X87_AND_SSE;
    let description = [
        FIRST_MAGIC,
        size as u32 + 4,
        features as u32,
        (features >> 32) as u32,
        size as u32,
    ];
    let software_bytes = &mut state[SOFTWARE_BYTES_OFFSET..HEADER_OFFSET];
    software_bytes.fill(0);
    software_bytes[..size_of_val(&description)].copy_from_slice(description.as_bytes());

    // Some kernels look for the second magic number at the thread's limit, whatever size the description states. That
    // limit is the end of some later component. None of those is in use, so the number can fill them all.
    state.truncate(size);
    state.extend(
        SECOND_MAGIC
            .to_ne_bytes()
            .iter()
            .cycle()
            .take(full_size + 4 - size),
    );
    Ok(state)
}

super::bootstrap::assemble!(
    "
    // On the borrowed thread, with the parameters in rdi. The frame restores every register.
    mov rbx, rdi
    sub rsp, 24
    call [rbx + {errno_location}]
    mov rbp, rax
    mov r12d, [rax]
    mov rdi, rsp
    xor esi, esi
    lea rdx, [rip + .Lnpu_trace_thread]
    mov rcx, rbx
    call [rbx + {pthread_create}]
    mov [rbp], r12d
    add rsp, 24
    ret

.Lnpu_trace_thread:
    push rbx                            // the parameters
    push r12                            // the socket
    push r13                            // the library's handle
    mov rbx, rdi
    call [rbx + {pthread_self}]
    mov rdi, rax
    call [rbx + {pthread_detach}]

    mov rdi, rbx
    mov esi, {PAGE}
    mov edx, {READ_WRITE}
    mov eax, {SYS_mprotect}
    syscall
    test rax, rax
    jnz .Lnpu_trace_done

    mov edi, {AF_UNIX}
    mov esi, {SOCKET_TYPE}
    xor edx, edx
    mov eax, {SYS_socket}
    syscall
    mov r12, rax
    test rax, rax
    js .Lnpu_trace_done

    mov edi, r12d
    lea rsi, [rbx + {address}]
    mov edx, {ADDRESS_BYTES}
    mov eax, {SYS_connect}
    syscall
    test rax, rax
    jnz .Lnpu_trace_close_socket

    mov edi, r12d
    lea rsi, [rbx + {message}]
    mov edx, {MSG_CMSG_CLOEXEC}
    mov eax, {SYS_recvmsg}
    syscall
    mov eax, [rbx + {descriptor}]
    test eax, eax
    js .Lnpu_trace_close_socket
    xor r13d, r13d
    mov rdx, [rbx + {secret}]
    cmp rdx, [rbx + {proof}]
    jne .Lnpu_trace_close_file

    lea rdi, [rbx + {PATH_DIGITS_END}]
    mov ecx, 10
.Lnpu_trace_digit:
    xor edx, edx
    div ecx
    add edx, 48
    dec rdi
    mov [rdi], dl
    test eax, eax
    jnz .Lnpu_trace_digit

    mov dword ptr [rbx + {is_loading}], 1
    lea rdi, [rip + .Lnpu_trace_before_fork]
    xor esi, esi
    lea rdx, [rip + .Lnpu_trace_in_child]
    xor ecx, ecx
    call [rbx + {register_atfork}]
    lea rdi, [rbx + {path}]
    mov esi, {RTLD_NOW}
    call [rbx + {dlopen}]
    mov dword ptr [rbx + {is_loading}], 0
    mov r13, rax
    test rax, rax
    jnz .Lnpu_trace_close_file

    // The tracer cuts the loader's message at its NUL.
    call [rbx + {dlerror}]
    mov edi, r12d
    mov rsi, rax
    mov edx, 512
    mov r10d, {MSG_NOSIGNAL}
    xor r8d, r8d
    xor r9d, r9d
    mov eax, {SYS_sendto}
    syscall

.Lnpu_trace_close_file:
    mov edi, [rbx + {descriptor}]
    mov eax, {SYS_close}
    syscall
    test r13, r13
    jz .Lnpu_trace_close_socket
    mov rdi, r13
    lea rsi, [rbx + {entry_name}]
    call [rbx + {dlsym}]
    test rax, rax
    jz .Lnpu_trace_close_socket
    mov edi, r12d
    call rax
    jmp .Lnpu_trace_done

.Lnpu_trace_close_socket:
    mov edi, r12d
    mov eax, {SYS_close}
    syscall
.Lnpu_trace_done:
    pop r13
    pop r12
    pop rbx
    xor eax, eax
    ret

.Lnpu_trace_before_fork:
    lea r8, [rip + .Lnpu_trace_start]
    mov r9d, {FORK_HOLD_MS}
.Lnpu_trace_hold:
    cmp dword ptr [r8 + {PAGE} + {is_loading}], 0
    je .Lnpu_trace_release
    lea rdi, [r8 + {PAGE} + {millisecond}]
    xor esi, esi
    mov eax, {SYS_nanosleep}
    syscall
    dec r9d
    jnz .Lnpu_trace_hold
.Lnpu_trace_release:
    ret

.Lnpu_trace_in_child:
    lea rax, [rip + .Lnpu_trace_start]
    mov dword ptr [rax + {PAGE} + {is_loading}], 0
    ret
    "
);
