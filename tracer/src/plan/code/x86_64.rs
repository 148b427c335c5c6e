//! x86-64 instructions, as far as probing needs them.

use iced_x86::{
    Decoder, DecoderOptions, EncodingKind, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, Register,
};

use super::{Flow, Instruction};

/// What an entry's hit reads.
const KEPT: [Register; 7] =
    [Register::RSP, Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

fn instruction_at(code: &[u8], offset: u64) -> Option<iced_x86::Instruction> {
    let bytes = code.get(usize::try_from(offset).ok()?..)?;
    Some(Decoder::with_ip(64, bytes, offset, DecoderOptions::NONE).decode())
        .filter(|decoded| !decoded.is_invalid())
}

/// Every kernel with a ring buffer emulates these: relative branches and calls, and `push` of a register.
pub fn is_emulated(code: &[u8], offset: u64) -> bool {
    instruction_at(code, offset).is_some_and(|it| {
        it.is_jcc_short_or_near()
            || it.is_jmp_short_or_near()
            || it.is_call_near()
            || it.code() == iced_x86::Code::Push_r64
    })
}

/// The first emulated instruction, if those before it leave the arguments, the stack and memory as they were.
pub fn first_cheap_instruction(code: &[u8]) -> Option<u64> {
    let (mut offset, mut factory) = (0, InstructionInfoFactory::new());
    while !is_emulated(code, offset) {
        let instruction = instruction_at(code, offset)
            .filter(|it| it.flow_control() == FlowControl::Next && offset < 32)?;
        let info = factory.info(&instruction);
        let only_reads =
            |access| matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let mut written = info.used_registers().iter().filter(|used| !only_reads(used.access()));
        if written.any(|used| KEPT.contains(&used.register().full_register()))
            || !info.used_memory().iter().all(|used| only_reads(used.access()))
        {
            return None;
        }
        offset = instruction.next_ip();
    }
    Some(offset)
}

pub fn decode(code: &[u8], offset: u64) -> Option<Instruction> {
    let decoded = instruction_at(code, offset)?;
    let flow = match decoded.flow_control() {
        FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => Flow::Next,
        FlowControl::ConditionalBranch => Flow::Branch(decoded.near_branch_target()),
        FlowControl::UnconditionalBranch => Flow::Jump(decoded.near_branch_target()),
        FlowControl::IndirectBranch if decoded.is_ip_rel_memory_operand() => Flow::JumpAway,
        FlowControl::Return => Flow::Return,
        _ => Flow::Unknown,
    };
    // Kernels have taken vector instructions for the jumps and nops whose opcodes they share.
    let is_safe = decoded.encoding() == EncodingKind::Legacy
        && flow != Flow::Unknown
        && !decoded.has_lock_prefix()
        && !decoded.is_privileged()
        && decoded.mnemonic() != Mnemonic::Syscall;
    Some(Instruction {
        length: decoded.len() as u64,
        flow,
        is_safe,
        is_landing_pad: decoded.mnemonic() == Mnemonic::Endbr64,
    })
}

/// The offset of what is loaded from the first argument.
pub fn loaded_member(code: &[u8], offset: u64) -> Option<usize> {
    let found = Decoder::new(64, code.get(offset as usize..)?, DecoderOptions::NONE).decode();
    let is_member = found.memory_base() == Register::RDI && found.memory_index() == Register::None;
    is_member.then(|| found.memory_displacement64() as usize)
}
