//! Works out how an x86-64 function will return, from its registers at the last branch before its epilogue.

#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(
        dead_code,
        reason = "no branch is probed there, but the plan's types are the same"
    )
)]

use iced_x86::{ConditionCode, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use tracer_common::probe::BranchHit;

/// The registers of a [`BranchHit`], in its order, and then the stack pointer.
const RECORDED: [Register; 8] = [
    Register::RAX,
    Register::RBX,
    Register::RBP,
    Register::R12,
    Register::R13,
    Register::R14,
    Register::R15,
    Register::RSP,
];
const WORD_BYTES: u64 = 8;

/// A branch after which a function may only restore its registers and return.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct ReturningBranch {
    pub(super) condition: ConditionCode,
    pub(super) if_taken: Option<Epilogue>,
    pub(super) if_not_taken: Option<Epilogue>,
}

/// What a probe on the `ret` would have seen.
#[derive(Debug, PartialEq)]
pub struct Returning {
    pub frame: u64,
    pub status: u32,
}

/// The stack pointer and the result at the `ret`, in terms of the registers at the branch.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct Epilogue {
    frame: Term,
    status: Term,
}

/// A recorded register plus a number, or only the number.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct Term {
    /// An index into [`RECORDED`].
    register: Option<u8>,
    number: u64,
    /// Only the low 32 bits are known.
    is_narrow: bool,
}

/// What each of [`RECORDED`] holds at some point of an epilogue, where that is known.
struct Registers([Option<Term>; RECORDED.len()]);

impl ReturningBranch {
    /// Returns `None` if the function goes on.
    pub fn outcome(&self, hit: &BranchHit) -> Option<Returning> {
        let epilogue = if holds(self.condition, hit.flags) {
            self.if_taken
        } else {
            self.if_not_taken
        }?;
        Some(Returning {
            frame: epilogue.frame.value(hit),
            status: epilogue.status.value(hit) as u32,
        })
    }
}

fn holds(condition: ConditionCode, flags: u64) -> bool {
    let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|bit| flags >> bit & 1 == 1);
    match condition {
        ConditionCode::None => true,
        ConditionCode::o => overflow,
        ConditionCode::no => !overflow,
        ConditionCode::b => carry,
        ConditionCode::ae => !carry,
        ConditionCode::e => zero,
        ConditionCode::ne => !zero,
        ConditionCode::be => carry || zero,
        ConditionCode::a => !carry && !zero,
        ConditionCode::s => sign,
        ConditionCode::ns => !sign,
        ConditionCode::p => parity,
        ConditionCode::np => !parity,
        ConditionCode::l => sign != overflow,
        ConditionCode::ge => sign == overflow,
        ConditionCode::le => zero || sign != overflow,
        ConditionCode::g => !zero && sign == overflow,
    }
}

impl Epilogue {
    /// `instructions` are those between the branch and the `ret`. Returns `None` if the frame or the result depends on
    /// more than the recorded registers.
    pub(super) fn of<'a>(instructions: impl Iterator<Item = &'a Instruction>) -> Option<Self> {
        let mut registers = Registers(std::array::from_fn(|index| Some(Term::register(index))));
        for instruction in instructions {
            registers.run(instruction);
        }
        Some(Self {
            frame: registers.get(Register::RSP).filter(|term| !term.is_narrow)?,
            status: registers.get(Register::RAX)?,
        })
    }
}

impl Term {
    fn register(index: usize) -> Self {
        Self {
            register: Some(index as u8),
            ..Self::number(0)
        }
    }

    fn number(number: u64) -> Self {
        Self {
            register: None,
            number,
            is_narrow: false,
        }
    }

    fn plus(self, number: u64) -> Self {
        Self {
            number: self.number.wrapping_add(number),
            ..self
        }
    }

    fn value(self, hit: &BranchHit) -> u64 {
        let recorded = |index: u8| hit.registers.get(usize::from(index)).unwrap_or(&hit.hit.frame);
        self.register
            .map_or(0, |index| *recorded(index))
            .wrapping_add(self.number)
    }
}

fn index_of(register: Register) -> Option<usize> {
    RECORDED
        .iter()
        .position(|recorded| *recorded == register.full_register())
}

impl Registers {
    fn get(&self, register: Register) -> Option<Term> {
        let term = self.0[index_of(register)?]?;
        (register.size() >= 4).then_some(Term {
            is_narrow: term.is_narrow || register.is_gpr32(),
            ..term
        })
    }

    fn set(&mut self, register: Register, term: Option<Term>) {
        if let Some(index) = index_of(register) {
            self.0[index] = term.filter(|_| register.size() >= 4).map(|term| Term {
                is_narrow: term.is_narrow || register.is_gpr32(),
                ..term
            });
        }
    }

    fn run(&mut self, instruction: &Instruction) {
        let known_effect = self.known_effect(instruction);
        for used in InstructionInfoFactory::new().info(instruction).used_registers() {
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                self.set(used.register(), None);
            }
        }
        if let Some((register, term)) = known_effect {
            self.set(register, Some(term));
        }
    }

    /// The register whose new value can be told, with that value.
    fn known_effect(&self, instruction: &Instruction) -> Option<(Register, Term)> {
        let target = instruction.op0_register();
        let immediate = || instruction.try_immediate(1).ok();
        let term = match instruction.mnemonic() {
            Mnemonic::Pop if target.is_gpr64() && target != Register::RSP => {
                return Some((Register::RSP, self.get(Register::RSP)?.plus(WORD_BYTES)));
            }
            Mnemonic::Leave => return Some((Register::RSP, self.get(Register::RBP)?.plus(WORD_BYTES))),
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => {
                self.get(instruction.op1_register())?
            }
            Mnemonic::Mov => Term::number(immediate()?),
            Mnemonic::Xor if target == instruction.op1_register() => Term::number(0),
            Mnemonic::Add => self.get(target)?.plus(immediate()?),
            Mnemonic::Sub => self.get(target)?.plus(immediate()?.wrapping_neg()),
            Mnemonic::Lea if instruction.memory_index() == Register::None => {
                let base = self.get(instruction.memory_base())?;
                base.plus(instruction.memory_displacement64())
            }
            _ => return None,
        };
        Some((target, term))
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn conditions_agree_with_the_processor() {
        let numbers = [0, 1, 2, 3, -1, i64::MIN, i64::MAX];
        for (left, right) in numbers
            .into_iter()
            .flat_map(|left| numbers.map(|right| (left, right)))
        {
            let flags: u64;
            // SAFETY: it changes only the flags and its output, and leaves the stack as it was.
            unsafe {
                std::arch::asm!("cmp {}, {}", "pushfq", "pop {}", in(reg) left, in(reg) right, out(reg) flags)
            };
            let (difference, overflows) = left.overflowing_sub(right);
            for (condition, opposite, expected) in [
                (ConditionCode::o, ConditionCode::no, overflows),
                (ConditionCode::b, ConditionCode::ae, (left as u64) < right as u64),
                (ConditionCode::e, ConditionCode::ne, left == right),
                (ConditionCode::be, ConditionCode::a, left as u64 <= right as u64),
                (ConditionCode::s, ConditionCode::ns, difference < 0),
                (
                    ConditionCode::p,
                    ConditionCode::np,
                    (difference as u8).count_ones().is_multiple_of(2),
                ),
                (ConditionCode::l, ConditionCode::ge, left < right),
                (ConditionCode::le, ConditionCode::g, left <= right),
            ] {
                assert_eq!(holds(condition, flags), expected, "{left} {condition:?} {right}");
                assert_eq!(holds(opposite, flags), !expected, "{left} {opposite:?} {right}");
            }
        }
    }
}
