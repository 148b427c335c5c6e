//! x86-64 instructions, as far as probing needs them.

use iced_x86::{Decoder, DecoderOptions, EncodingKind, FlowControl, Mnemonic};

use super::{Flow, Instruction};

pub fn decode(code: &[u8], offset: u64) -> Option<Instruction> {
    let bytes = code.get(usize::try_from(offset).ok()?..)?;
    let decoded = Decoder::with_ip(64, bytes, offset, DecoderOptions::NONE).decode();
    if decoded.is_invalid() {
        return None;
    }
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
