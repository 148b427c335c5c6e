//! x86-64 instructions, as far as probing needs them.

use iced_x86::{
    Code, Decoder, DecoderOptions, EncodingKind, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess,
    Register,
};

use super::instruction::{Flow, Instruction, StackEffect};
use super::last_branches::move_returns;
use super::sites::{self, FunctionSites};

/// How far into a function its entry site may move.
const MAX_ENTRY_OFFSET: u64 = 32;

/// The registers that an entry probe reads.
const ENTRY_REGISTERS: [Register; 7] = [
    Register::RSP,
    Register::RDI,
    Register::RSI,
    Register::RDX,
    Register::RCX,
    Register::R8,
    Register::R9,
];

/// Chooses where to probe a function. `is_whole` says that `code` is the function and nothing else.
pub fn choose_sites(code: &[u8], is_whole: bool) -> Result<FunctionSites, &'static str> {
    let mut sites = match first_emulated_instruction(code).filter(|_| is_whole) {
        Some(entry) => sites::walk(decode, code, entry),
        None => sites::choose_with(decode, code, is_whole),
    }?;
    if !sites.returns.is_empty() {
        move_returns(code, &mut sites);
    }
    Ok(sites)
}

fn instruction_at(code: &[u8], offset: u64) -> Option<iced_x86::Instruction> {
    let bytes = code.get(usize::try_from(offset).ok()?..)?;
    Some(Decoder::with_ip(64, bytes, offset, DecoderOptions::NONE).decode())
        .filter(|decoded| !decoded.is_invalid())
}

/// Whether the kernel runs the instruction inside a probe's trap, which saves a second one.
/// Every kernel with a ring buffer does so for relative branches and calls, and `push` of a register.
pub fn is_emulated(code: &[u8], offset: u64) -> bool {
    instruction_at(code, offset).is_some_and(|decoded| {
        decoded.is_jcc_short_or_near()
            || decoded.is_jmp_short_or_near()
            || decoded.is_call_near()
            || decoded.code() == Code::Push_r64
    })
}

/// The first emulated instruction, if those before it leave the arguments, the stack and memory as they were.
pub fn first_emulated_instruction(code: &[u8]) -> Option<u64> {
    let mut offset = 0;
    let mut factory = InstructionInfoFactory::new();
    while !is_emulated(code, offset) {
        let instruction = instruction_at(code, offset)
            .filter(|decoded| decoded.flow_control() == FlowControl::Next && offset < MAX_ENTRY_OFFSET)?;
        let info = factory.info(&instruction);
        let only_reads = |access| {
            matches!(
                access,
                OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
            )
        };
        let mut written = info
            .used_registers()
            .iter()
            .filter(|used| !only_reads(used.access()));
        if written.any(|used| ENTRY_REGISTERS.contains(&used.register().full_register()))
            || !info.used_memory().iter().all(|used| only_reads(used.access()))
        {
            return None;
        }
        offset = instruction.next_ip();
    }
    Some(offset)
}

pub(super) fn decode(code: &[u8], offset: u64) -> Option<Instruction> {
    let decoded = instruction_at(code, offset)?;
    let flow = match decoded.flow_control() {
        FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => Flow::Next,
        FlowControl::ConditionalBranch => Flow::Branch(decoded.near_branch_target()),
        FlowControl::UnconditionalBranch => Flow::Jump(decoded.near_branch_target()),
        FlowControl::IndirectBranch if decoded.code() == Code::Jmp_rm64 => Flow::Indirect,
        FlowControl::Return => Flow::Return,
        _ => Flow::Unknown,
    };
    // Some kernels mistake vector instructions for the jumps and nops whose opcodes they share.
    // Kernels refuse the prefixes of these segments, and `notrack` is one of them.
    let is_safe = decoded.encoding() == EncodingKind::Legacy
        && flow != Flow::Unknown
        && !decoded.has_lock_prefix()
        && ![Register::ES, Register::CS, Register::SS, Register::DS].contains(&decoded.segment_prefix())
        && !decoded.is_privileged()
        && decoded.mnemonic() != Mnemonic::Syscall;
    Some(Instruction {
        length: decoded.len() as u64,
        flow,
        is_safe,
        is_landing_pad: decoded.mnemonic() == Mnemonic::Endbr64,
        stack: stack_change(&decoded),
    })
}

fn stack_change(decoded: &iced_x86::Instruction) -> StackEffect {
    let sets_pointer = decoded.op0_register() == Register::RSP;
    let has_positive_operand = decoded.try_immediate(1).is_ok_and(|bytes| bytes as i64 > 0);
    match decoded.mnemonic() {
        Mnemonic::Call => StackEffect::Calls,
        Mnemonic::Push => StackEffect::Grows,
        Mnemonic::Sub if sets_pointer && has_positive_operand => StackEffect::Grows,
        Mnemonic::Pop | Mnemonic::Leave => StackEffect::MayShrink,
        _ if sets_pointer => StackEffect::MayShrink,
        _ => StackEffect::Stays,
    }
}

/// The offset of what is loaded from the first argument.
pub fn loaded_member(code: &[u8], offset: u64) -> Option<usize> {
    let found = Decoder::new(64, code.get(offset as usize..)?, DecoderOptions::NONE).decode();
    let is_member = found.memory_base() == Register::RDI && found.memory_index() == Register::None;
    is_member.then(|| found.memory_displacement64() as usize)
}
