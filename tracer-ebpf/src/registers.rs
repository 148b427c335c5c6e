//! Where each architecture keeps arguments, results and the stack, as word indices into `pt_regs`.

use aya_ebpf::EbpfContext;

#[cfg(bpf_target_arch = "x86_64")]
mod layout {
    /// rdi, rsi, rdx, rcx, r8, r9.
    pub const ARGUMENTS: [usize; 6] = [14, 13, 12, 11, 9, 8];
    pub const RESULT: usize = 10;
    pub const INSTRUCTION: usize = 16;
    pub const STACK: usize = 19;
    /// What a call pushes: it lies between the stack pointer and the stack arguments, and is gone on return.
    pub const RETURN_ADDRESS_BYTES: u64 = 8;
    pub const FLAGS: usize = 18;
    /// rax, rbx, rbp, r12, r13, r14, r15.
    pub const AT_BRANCH: [usize; 7] = [10, 5, 4, 3, 2, 1, 0];
}

#[cfg(bpf_target_arch = "aarch64")]
mod layout {
    pub const ARGUMENTS: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
    pub const RESULT: usize = 0;
    pub const INSTRUCTION: usize = 32;
    pub const STACK: usize = 31;
    pub const RETURN_ADDRESS_BYTES: u64 = 0;
}

pub use layout::*;

/// Volatile, so that the compiler keeps the constant offset that the verifier demands of a context access.
#[inline(always)]
pub fn read(context: &impl EbpfContext, index: usize) -> u64 {
    // SAFETY: a uprobe's context is the thread's `pt_regs`, and every index above lies inside it.
    unsafe { context.as_ptr().cast::<u64>().add(index).read_volatile() }
}
