//! aarch64 instructions, as far as probing needs them.
//!
//! Only listed kinds are safe. Above all a load from a literal is not: many kernels in use emulate it with an
//! unprotected access that panics the host (CVE-2024-50099), and their version numbers do not tell.

use super::{Flow, Instruction};

/// Mask and value.
type Pattern = (u32, u32);

const LANDING_PAD: Pattern = (0xffff_ff3f, 0xd503_241f);
const JUMP: Pattern = (0xfc00_0000, 0x1400_0000);
const CONDITIONAL: Pattern = (0xff00_0010, 0x5400_0000);
const COMPARE_AND_BRANCH: Pattern = (0x7e00_0000, 0x3400_0000);
const TEST_AND_BRANCH: Pattern = (0x7e00_0000, 0x3600_0000);
const RETURN: Pattern = (0xffff_ffff, 0xd65f_03c0);
const INDIRECT: Pattern = (0xfe00_0000, 0xd600_0000);
const INDIRECT_CALL: Pattern = (0xfee0_0000, 0xd620_0000);
const TRAP: Pattern = (0xffe0_001f, 0xd420_0000);
const UNDEFINED: Pattern = (0xffff_0000, 0);

const SAFE: [Pattern; 13] = [
    LANDING_PAD,
    JUMP,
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

pub fn decode(code: &[u8], offset: u64) -> Option<Instruction> {
    let word = u32::from_le_bytes(*code.get(usize::try_from(offset).ok()?..)?.first_chunk()?);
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
    } else if (is(INDIRECT) && !is(INDIRECT_CALL)) || is(TRAP) || is(UNDEFINED) {
        Flow::Unknown
    } else {
        Flow::Next
    };
    Some(Instruction { length: 4, flow, is_safe: SAFE.into_iter().any(is), is_landing_pad: is(LANDING_PAD) })
}
