//! Reads a function's instructions to choose where it may be probed.
//!
//! Only instructions that control can reach from the entry are ever chosen, so a probe never lands inside an
//! instruction or on data. Exits behind a jump table are missed, and a call that takes one ends with an inferred time.
//!
//! A function gives up its frame before a tail call. So a jump away is taken for an exit only where the frame may be
//! gone. That keeps probes off the way to a split-off cold part, and off the jump tables of busy loops.

#[cfg(any(target_arch = "aarch64", test))]
pub(super) mod aarch64;
#[cfg(any(target_arch = "x86_64", test))]
pub(super) mod x86_64;

use std::collections::BTreeSet;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::{choose_sites, is_emulated};
#[cfg(target_arch = "aarch64")]
use self::aarch64::{decode, loaded_member};
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::{choose_sites, is_emulated};
#[cfg(target_arch = "x86_64")]
use self::x86_64::{decode, loaded_member};

/// Offsets are from the function's start.
#[derive(Debug, Default, PartialEq)]
pub struct Sites {
    pub entry: u64,
    pub returns: Vec<u64>,
    /// Jumps out of the function that may be tail calls.
    pub jumps: Vec<u64>,
    /// It has a jump table, behind which it may have more exits.
    pub has_jump_table: bool,
}

#[derive(Clone, Copy, Debug)]
struct Instruction {
    length: u64,
    flow: Flow,
    /// The kernel is known to run it correctly under a probe.
    is_safe: bool,
    /// It only marks the target of indirect branches, so a probe can as well follow it.
    is_landing_pad: bool,
    stack: Stack,
}

/// What an instruction does to the stack pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stack {
    Stays,
    Grows,
    MayShrink,
    Calls,
}

/// Whether the function has a frame on the stack, at some point of a path.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Frame {
    NotYet,
    Held,
    MayBeGone,
}

impl Frame {
    fn after(self, change: Stack) -> Self {
        match (self, change) {
            // A call shows that what was taken off the stack were only the arguments of an earlier one.
            (_, Stack::Grows) | (Self::MayBeGone, Stack::Calls) => Self::Held,
            (_, Stack::MayShrink) => Self::MayBeGone,
            _ => self,
        }
    }
}

/// Targets are offsets from the function's start, and wrap below it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flow {
    Next,
    Branch(u64),
    Jump(u64),
    /// To an address in a register or in memory: a tail call, or a jump table's.
    Indirect,
    Return,
    Unknown,
}

type Decode = fn(code: &[u8], offset: u64) -> Option<Instruction>;

/// Where in its object the member is that a function returns, if that is all that it does.
pub fn getter_offset(code: &[u8]) -> Option<usize> {
    let (mut offset, mut member) = (0, None);
    loop {
        let instruction = decode(code, offset)?;
        member = member.or(loaded_member(code, offset));
        match instruction.flow {
            // The branch is a stack protector's.
            Flow::Next | Flow::Branch(_) if offset < 96 => offset += instruction.length,
            Flow::Return => return member,
            _ => return None,
        }
    }
}

/// `is_whole` says that `code` is the function and nothing else; if not, its exits are not looked for.
fn choose_with(decode: Decode, code: &[u8], is_whole: bool) -> Result<Sites, &'static str> {
    let first = decode(code, 0).ok_or("its first instruction cannot be decoded")?;
    let after_pad = decode(code, first.length).filter(|second| first.is_landing_pad && second.is_safe);
    if !first.is_safe && after_pad.is_none() {
        return Err("its first instruction is of a kind that is not known to be safe under a probe");
    }
    let entry = after_pad.map_or(0, |_| first.length);
    if is_whole {
        walk(decode, code, entry)
    } else {
        Ok(Sites {
            entry,
            ..Sites::default()
        })
    }
}

/// Follows every path from the start, which reaches `entry` in a straight line.
fn walk(decode: Decode, code: &[u8], entry: u64) -> Result<Sites, &'static str> {
    let mut sites = Sites {
        entry,
        ..Sites::default()
    };
    let mut visited = BTreeSet::new();
    let mut pending = vec![(0, Frame::NotYet)];
    let is_inside = |offset: u64| offset < code.len() as u64;
    while let Some((offset, frame)) = pending.pop() {
        let Some(instruction) = decode(code, offset).filter(|_| visited.insert((offset, frame))) else {
            continue;
        };
        let frame = frame.after(instruction.stack);
        let next = (offset + instruction.length, frame);
        let is_exit_site = instruction.is_safe && offset != sites.entry;
        match instruction.flow {
            Flow::Branch(target) | Flow::Jump(target) if target <= entry => {
                return match entry > 0 && decode(code, 0).is_some_and(|first| first.is_safe) {
                    true => walk(decode, code, 0),
                    false => Err("it loops back to its first instruction, so one call would count as many"),
                };
            }
            Flow::Next => pending.push(next),
            Flow::Branch(target) => pending.extend([(target, frame), next]),
            Flow::Jump(target) if is_inside(target) => pending.push((target, frame)),
            Flow::Indirect if frame == Frame::Held => sites.has_jump_table = true,
            Flow::Jump(_) | Flow::Indirect if is_exit_site && frame != Frame::Held => {
                sites.jumps.push(offset)
            }
            Flow::Return if is_exit_site => sites.returns.push(offset),
            _ => {}
        }
    }

    // Paths that decode the same bytes differently have run into data, and none of them can be trusted.
    let seen: BTreeSet<u64> = visited.into_iter().map(|(offset, _)| offset).collect();
    let end_of = |offset: &u64| offset + decode(code, *offset).map_or(0, |instruction| instruction.length);
    if seen
        .iter()
        .zip(seen.iter().skip(1))
        .any(|(offset, next)| end_of(offset) > *next)
    {
        return Ok(Sites {
            entry: sites.entry,
            ..Sites::default()
        });
    }
    for exits in [&mut sites.returns, &mut sites.jumps] {
        exits.sort_unstable();
        exits.dedup();
    }
    Ok(sites)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn x86(code: &[u8]) -> Result<Sites, &'static str> {
        choose_with(x86_64::decode, code, true)
    }

    fn arm(words: &[u32]) -> Result<Sites, &'static str> {
        choose_with(
            aarch64::decode,
            &words
                .iter()
                .flat_map(|word| word.to_le_bytes())
                .collect::<Vec<_>>(),
            true,
        )
    }

    #[test]
    fn x86_exits_are_found_and_a_return_byte_in_an_operand_or_in_data_is_not() {
        let code = [
            &[0xf3, 0x0f, 0x1e, 0xfa][..],   //  0 endbr64
            &[0x53],                         //  4 push rbx
            &[0xb8, 0xc3, 0xc3, 0xc3, 0xc3], //  5 mov eax, ...
            &[0x5b, 0x74, 0x02],             // 10 pop rbx; je 15
            &[0xc3, 0xc3],                   // 13 ret; data
            &[0xe9, 0x00, 0x10, 0x00, 0x00], // 15 jmp far away
        ];
        assert_eq!(
            x86(&code.concat()),
            Ok(Sites {
                entry: 4,
                returns: vec![13],
                jumps: vec![15],
                ..Sites::default()
            })
        );
    }

    #[test]
    fn an_x86_entry_moves_to_an_emulated_instruction_only_past_those_that_keep_the_arguments() {
        // test rdi, rdi; mov r10, rsi; push rbx
        assert_eq!(
            x86_64::first_cheap_instruction(&[0x48, 0x85, 0xff, 0x49, 0x89, 0xf2, 0x53]),
            Some(6)
        );
        // mov edi, esi; push rbx   and   sub rsp, 8; push rbx
        assert_eq!(x86_64::first_cheap_instruction(&[0x89, 0xf7, 0x53]), None);
        assert_eq!(
            x86_64::first_cheap_instruction(&[0x48, 0x83, 0xec, 0x08, 0x53]),
            None
        );
    }

    #[test]
    fn an_x86_indirect_jump_is_an_exit_once_the_frame_is_gone() {
        // To rax, to r11, through an object's table, and through the offset table.
        for jump in [
            &[0xff, 0xe0][..],
            &[0x41, 0xff, 0xe3],
            &[0xff, 0x60, 0x20],
            &[0xff, 0x25, 0, 1, 0, 0],
        ] {
            // pop rbx; leave; add rsp, 8; sub rsp, -128
            for epilogue in [
                &[0x5b][..],
                &[0xc9],
                &[0x48, 0x83, 0xc4, 0x08],
                &[0x48, 0x83, 0xec, 0x80],
            ] {
                let sites = x86(&[&[0x53], epilogue, jump].concat()).unwrap();
                assert_eq!(
                    sites.jumps,
                    [1 + epilogue.len() as u64],
                    "{epilogue:x?} {jump:x?}"
                );
            }
            // push rbx; sub rsp, 8; push rbx and a call, after an argument is popped
            for prologue in [
                &[0x53][..],
                &[0x48, 0x83, 0xec, 0x08],
                &[0x53, 0x50, 0x58, 0xff, 0xd0],
            ] {
                let sites = x86(&[prologue, jump].concat()).unwrap();
                assert_eq!(
                    sites,
                    Sites {
                        has_jump_table: true,
                        ..Sites::default()
                    }
                );
            }
        }
    }

    #[test]
    fn an_x86_jump_with_a_prefix_that_the_kernel_refuses_is_not_probed() {
        // nop; notrack jmp rax
        assert_eq!(x86(&[0x90, 0x3e, 0xff, 0xe0]), Ok(Sites::default()));
    }

    #[test]
    fn an_aarch64_jump_to_any_register_is_an_exit_once_the_frame_is_gone() {
        // stp x29, x30, [sp, -16]!; str x30, [sp, -16]!; sub sp, sp, 16; sub sp, sp, x12
        let prologues = [0xa9bf_7bfd, 0xf81f_0ffe, 0xd100_43ff, 0xcb2c_63ff];
        // ldp x29, x30, [sp], 16; ldr x30, [sp], 16; add sp, sp, 16; add sp, sp, x12; mov sp, x29; addvl sp, sp, 1
        let epilogues = [
            0xa8c1_7bfd,
            0xf841_07fe,
            0x9100_43ff,
            0x8b2c_63ff,
            0x9100_03bf,
            0x043f_503f,
        ];
        for (prologue, register) in prologues.into_iter().zip([16, 1, 3, 17]) {
            let (nop, jump) = (0xd503_201f, 0xd61f_0000 | register << 5);
            for epilogue in epilogues {
                assert_eq!(
                    arm(&[nop, prologue, epilogue, jump]).unwrap().jumps,
                    [12],
                    "{epilogue:x}"
                );
            }
            assert_eq!(
                arm(&[nop, prologue, jump]),
                Ok(Sites {
                    has_jump_table: true,
                    ..Sites::default()
                })
            );
        }
    }

    #[test]
    fn a_forwarder_has_an_entry_and_no_exit_of_its_own() {
        assert_eq!(x86(&[0xe9, 0x00, 0x10, 0x00, 0x00]), Ok(Sites::default()));
        assert_eq!(arm(&[0x1400_0400]), Ok(Sites::default()));
    }

    #[test]
    fn a_function_that_loops_to_its_start_is_refused() {
        assert!(
            x86(&[0x53, 0x5b, 0x75, 0xfc, 0xc3])
                .unwrap_err()
                .contains("loops back")
        );
    }

    #[test]
    fn a_vector_instruction_is_not_probed() {
        assert!(
            x86(&[0xc5, 0xfe, 0x7f, 0x07, 0xc3])
                .unwrap_err()
                .contains("not known to be safe")
        );
    }

    #[test]
    fn aarch64_exits_are_found() {
        // bti c; stp x29, x30, [sp, -16]!; ldp x29, x30, [sp], 16; cbz w0, +8; ret; b far away
        let code = [
            0xd503_245f,
            0xa9bf_7bfd,
            0xa8c1_7bfd,
            0x3400_0040,
            0xd65f_03c0,
            0x1400_0400,
        ];
        assert_eq!(
            arm(&code),
            Ok(Sites {
                entry: 4,
                returns: vec![16],
                jumps: vec![20],
                ..Sites::default()
            })
        );
    }

    #[test]
    fn an_aarch64_literal_load_is_never_probed() {
        // ldr w0, ldr x0, ldrsw x0, prfm and ldr q0, each from a literal.
        for load in [0x1800_0040, 0x5800_0040, 0x9800_0040, 0xd800_0040, 0x9c00_0040] {
            assert!(arm(&[load, 0xd65f_03c0]).is_err());
            assert_eq!(arm(&[0xd503_245f, load, 0xd65f_03c0]).unwrap().entry, 0);
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn whatever_the_bytes_only_safe_instructions_are_chosen(code in proptest::collection::vec(0..=255u8, 0..64)) {
            for decode in [x86_64::decode, aarch64::decode] {
                let Ok(sites) = choose_with(decode, &code, true) else { continue };
                for offset in [&[sites.entry][..], &sites.returns, &sites.jumps].concat() {
                    proptest::prop_assert!(decode(&code, offset).is_some_and(|instruction| instruction.is_safe));
                }
            }
        }
    }

    #[test]
    fn an_authenticated_return_is_not_probed() {
        assert_eq!(arm(&[0xd503_233f, 0xd65f_0bff]), Ok(Sites::default()));
    }
}
