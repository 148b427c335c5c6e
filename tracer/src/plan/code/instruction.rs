//! What probing needs to know of an instruction, on any architecture.

/// A decoded instruction.
#[derive(Clone, Copy, Debug)]
pub(super) struct Instruction {
    pub length: u64,
    pub flow: Flow,
    /// The kernel is known to run this instruction correctly under a probe.
    pub is_safe: bool,
    /// The instruction only marks the target of indirect branches, so a probe can go on the next one.
    pub is_landing_pad: bool,
    pub stack: StackEffect,
}

/// What an instruction does to the stack pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum StackEffect {
    Stays,
    Grows,
    MayShrink,
    Calls,
}

/// Where control goes after an instruction. Targets are offsets from the function's start, and wrap below it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flow {
    Next,
    Branch(u64),
    Jump(u64),
    /// To an address in a register or in memory: a tail call, or a jump table's.
    Indirect,
    Return,
    Unknown,
}

/// One architecture's decoder.
pub(super) type Decode = fn(code: &[u8], offset: u64) -> Option<Instruction>;
