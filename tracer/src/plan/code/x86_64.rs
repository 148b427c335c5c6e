//! x86-64 instructions, as far as probing needs them.

use iced_x86::{
    Code, Decoder, DecoderOptions, EncodingKind, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess,
    Register,
};

use super::{Flow, Instruction, Sites, Stack};

/// What an entry's hit reads.
const KEPT: [Register; 7] = [
    Register::RSP,
    Register::RDI,
    Register::RSI,
    Register::RDX,
    Register::RCX,
    Register::R8,
    Register::R9,
];

pub fn choose_sites(code: &[u8], is_whole: bool) -> Result<Sites, &'static str> {
    match first_cheap_instruction(code).filter(|_| is_whole) {
        Some(entry) => super::walk(decode, code, entry),
        None => super::choose_with(decode, code, is_whole),
    }
}

fn instruction_at(code: &[u8], offset: u64) -> Option<iced_x86::Instruction> {
    let bytes = code.get(usize::try_from(offset).ok()?..)?;
    Some(Decoder::with_ip(64, bytes, offset, DecoderOptions::NONE).decode())
        .filter(|decoded| !decoded.is_invalid())
}

/// Whether the kernel runs the instruction inside a probe's trap, which saves a second one.
/// Every kernel with a ring buffer does so for relative branches and calls, and `push` of a register.
pub fn is_emulated(code: &[u8], offset: u64) -> bool {
    instruction_at(code, offset).is_some_and(|it| {
        it.is_jcc_short_or_near()
            || it.is_jmp_short_or_near()
            || it.is_call_near()
            || it.code() == Code::Push_r64
    })
}

/// The first emulated instruction, if those before it leave the arguments, the stack and memory as they were.
pub fn first_cheap_instruction(code: &[u8]) -> Option<u64> {
    let (mut offset, mut factory) = (0, InstructionInfoFactory::new());
    while !is_emulated(code, offset) {
        let instruction = instruction_at(code, offset)
            .filter(|it| it.flow_control() == FlowControl::Next && offset < 32)?;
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
        if written.any(|used| KEPT.contains(&used.register().full_register()))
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
    // Kernels have taken vector instructions for the jumps and nops whose opcodes they share.
    // They refuse these segments' prefixes, of which `notrack` is one.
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

fn stack_change(decoded: &iced_x86::Instruction) -> Stack {
    let sets_pointer = decoded.op0_register() == Register::RSP;
    let has_positive_operand = decoded.try_immediate(1).is_ok_and(|bytes| bytes as i64 > 0);
    match decoded.mnemonic() {
        Mnemonic::Call => Stack::Calls,
        Mnemonic::Push => Stack::Grows,
        Mnemonic::Sub if sets_pointer && has_positive_operand => Stack::Grows,
        Mnemonic::Pop | Mnemonic::Leave => Stack::MayShrink,
        _ if sets_pointer => Stack::MayShrink,
        _ => Stack::Stays,
    }
}

/// The offset of what is loaded from the first argument.
pub fn loaded_member(code: &[u8], offset: u64) -> Option<usize> {
    let found = Decoder::new(64, code.get(offset as usize..)?, DecoderOptions::NONE).decode();
    let is_member = found.memory_base() == Register::RDI && found.memory_index() == Register::None;
    is_member.then(|| found.memory_displacement64() as usize)
}
