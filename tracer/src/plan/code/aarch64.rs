//! aarch64 instructions, as far as probing needs them.
//!
//! Only listed kinds are safe. Above all a load from a literal is not: many kernels in use emulate it with an
//! unprotected access that panics the host (CVE-2024-50099), and their version numbers do not tell.

use super::instruction::{Flow, Instruction, StackEffect};
use super::sites::{self, FunctionSites};

/// A class of instructions, as a mask and the value that an instruction has under that mask.
type Pattern = (u32, u32);

const LANDING_PAD: Pattern = (0xffff_ff3f, 0xd503_241f);
const JUMP: Pattern = (0xfc00_0000, 0x1400_0000);
const CALL: Pattern = (0xfc00_0000, 0x9400_0000);
const CONDITIONAL: Pattern = (0xff00_0010, 0x5400_0000);
const COMPARE_AND_BRANCH: Pattern = (0x7e00_0000, 0x3400_0000);
const TEST_AND_BRANCH: Pattern = (0x7e00_0000, 0x3600_0000);
const RETURN: Pattern = (0xffff_ffff, 0xd65f_03c0);
const JUMP_TO_REGISTER: Pattern = (0xffff_fc1f, 0xd61f_0000);
const INDIRECT: Pattern = (0xfe00_0000, 0xd600_0000);
const INDIRECT_CALL: Pattern = (0xfee0_0000, 0xd620_0000);
const TRAP: Pattern = (0xffe0_001f, 0xd420_0000);
const UNDEFINED: Pattern = (0xffff_0000, 0);

const SAFE: [Pattern; 14] = [
    LANDING_PAD,
    JUMP,
    JUMP_TO_REGISTER,
    COMPARE_AND_BRANCH,
    TEST_AND_BRANCH,
    RETURN,
    (0xffff_ffff, 0xd503_201f), // nop
    (0xffff_ffbf, 0xd503_233f), // paciasp, pacibsp
    (0x1c00_0000, 0x1000_0000), // arithmetic, logic and moves with an immediate; adr, adrp
    (0x1e00_0000, 0x0a00_0000), // arithmetic and logic on registers, with mov and cmp
    (0x7e00_0000, 0x2800_0000), // ldp, stp of integer registers
    (0xfe00_0000, 0x6c00_0000), // ldp, stp of 64-bit floating-point registers
    (0x3f00_0000, 0x3900_0000), // ldr, str of an integer register at an unsigned offset
    (0x3f20_0000, 0x3800_0000), // the same, unscaled or indexed
];

const GROW_THE_STACK: [Pattern; 4] = [
    (0xff80_03ff, 0xd100_03ff), // sub sp, sp, N
    (0xffe0_03ff, 0xcb20_03ff), // sub sp, sp, xN
    (0x3be0_03e0, 0x29a0_03e0), // stp ..., [sp, -N]!
    (0x3bf0_0fe0, 0x3810_0fe0), // str ..., [sp, -N]!
];

const SET_THE_STACK_POINTER: [Pattern; 5] = [
    (0x3f80_001f, 0x1100_001f), // add, sub or mov to sp, with an immediate
    (0x3fe0_001f, 0x0b20_001f), // the same with a register
    (0xffa0_f81f, 0x0420_501f), // addvl, addpl
    (0x3a80_03e0, 0x2880_03e0), // ldp, stp that write sp back
    (0x3b20_07e0, 0x3800_07e0), // ldr, str that write sp back
];

/// Chooses where to probe a function. `is_whole` says that `code` is the function and nothing else.
pub fn choose_sites(code: &[u8], is_whole: bool) -> Result<FunctionSites, &'static str> {
    sites::choose_with(decode, code, is_whole)
}

/// Whether the kernel runs the instruction inside a probe's trap, which saves a second one.
pub fn is_emulated(code: &[u8], offset: u64) -> bool {
    decode(code, offset).is_some_and(|instruction| !matches!(instruction.flow, Flow::Next | Flow::Unknown))
}

pub(super) fn decode(code: &[u8], offset: u64) -> Option<Instruction> {
    let word = word_at(code, offset)?;
    let is = |(mask, value): Pattern| word & mask == value;
    // A signed number of instructions, `bits` wide from bit `low`.
    let target = |low: u32, bits: u32| {
        offset.wrapping_add_signed(4 * i64::from((word << (32 - low - bits)) as i32 >> (32 - bits)))
    };
    let flow = if is(JUMP) {
        Flow::Jump(target(0, 26))
    } else if is(CONDITIONAL) || is(COMPARE_AND_BRANCH) {
        Flow::Branch(target(5, 19))
    } else if is(TEST_AND_BRANCH) {
        Flow::Branch(target(5, 14))
    } else if is(RETURN) {
        Flow::Return
    } else if is(JUMP_TO_REGISTER) {
        Flow::Indirect
    } else if (is(INDIRECT) && !is(INDIRECT_CALL)) || is(TRAP) || is(UNDEFINED) {
        Flow::Unknown
    } else {
        Flow::Next
    };
    let stack = if GROW_THE_STACK.into_iter().any(is) {
        StackEffect::Grows
    } else if SET_THE_STACK_POINTER.into_iter().any(is) {
        StackEffect::MayShrink
    } else if is(CALL) || is(INDIRECT_CALL) {
        StackEffect::Calls
    } else {
        StackEffect::Stays
    };
    let is_safe = SAFE.into_iter().any(is);
    Some(Instruction {
        length: 4,
        flow,
        is_safe,
        is_landing_pad: is(LANDING_PAD),
        stack,
    })
}

/// The offset of an integer that is loaded from the first argument.
pub fn loaded_member(code: &[u8], offset: u64) -> Option<usize> {
    // `ldr` of an integer register, from x0 at an unsigned offset.
    let word = word_at(code, offset).filter(|word| word & 0x3fc0_03e0 == 0x3940_0000)?;
    let scaled_offset = word as usize >> 10 & 0xfff;
    let size_shift = word >> 30;
    Some(scaled_offset << size_shift)
}

fn word_at(code: &[u8], offset: u64) -> Option<u32> {
    Some(u32::from_le_bytes(
        *code.get(usize::try_from(offset).ok()?..)?.first_chunk()?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_word(word: u32) -> Instruction {
        decode(&word.to_le_bytes(), 0).unwrap()
    }

    #[test]
    fn a_jump_to_a_register_is_emulated_and_an_authenticated_one_is_not_probed() {
        let br_x16 = 0xd61f_0200;
        assert_eq!(decode_word(br_x16).flow, Flow::Indirect);
        assert!(decode_word(br_x16).is_safe);
        assert!(is_emulated(&br_x16.to_le_bytes(), 0));

        let braaz_x16 = decode_word(0xd61f_0a1f);
        assert_eq!(braaz_x16.flow, Flow::Unknown);
        assert!(!braaz_x16.is_safe);
    }

    #[test]
    fn a_members_offset_is_scaled_by_its_size() {
        let member = |word: u32| loaded_member(&word.to_le_bytes(), 0);
        assert_eq!(member(0xf942_5c00), Some(1208)); // ldr x0, [x0, 1208]
        assert_eq!(member(0x3941_f000), Some(124)); // ldrb w0, [x0, 124]
        assert_eq!(member(0xf940_0420), None); // ldr x0, [x1, 8]
    }

    #[test]
    fn no_load_from_a_literal_is_safe() {
        // The top byte says what is loaded, and the rest is an offset and a register.
        for kind in [0x18, 0x58, 0x98, 0xd8, 0x1c, 0x5c, 0x9c] {
            for rest in (0..1 << 24).step_by(4099) {
                let word = kind << 24 | rest;
                assert!(!decode_word(word).is_safe, "{word:08x}");
            }
        }
    }
}
