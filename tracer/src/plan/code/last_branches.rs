//! Moves an x86-64 probe from a `ret` to the branches that lead to its epilogue.
//!
//! Linux single-steps a probed `ret`, which costs up to ten times as much as a branch, which it emulates. A probe is
//! moved only if every way to the `ret` is known, and ends with such a branch.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};

use super::epilogue::{Epilogue, ReturningBranch};
use super::sites::FunctionSites;

/// Each of these branches costs a trap, also when the function goes on.
const MAX_BRANCHES: usize = 3;
/// More instructions than these before a `ret` are work, which belongs in the call's time.
const MAX_EPILOGUE_LENGTH: usize = 24;
/// Where a thread keeps the value that a stack protector compares with.
const CANARY_OFFSET: u64 = 0x28;

/// All the instructions of a function, in order.
struct Listing {
    instructions: Vec<Instruction>,
    /// The function has code that its entry does not lead to, such as a handler of exceptions, or a part elsewhere.
    has_hidden_code: bool,
}

/// A branch into an epilogue. Both are indices into a [`Listing`].
struct WayIn {
    branch: usize,
    target: usize,
    is_taken: bool,
}

/// Replaces those of the function's returns that can be replaced.
pub(super) fn move_returns(code: &[u8], sites: &mut FunctionSites) {
    let Some(listing) = Listing::of(code, sites) else {
        return;
    };
    let mut branches: BTreeMap<u64, ReturningBranch> = BTreeMap::new();
    let entry = sites.entry;
    sites.returns.retain(|offset| {
        let Some(ways) = listing.epilogues_of(*offset, entry) else {
            return true;
        };
        for (way, epilogue) in ways {
            let instruction = &listing.instructions[way.branch];
            let branch = branches.entry(instruction.ip()).or_insert(ReturningBranch {
                condition: instruction.condition_code(),
                if_taken: None,
                if_not_taken: None,
            });
            if way.is_taken {
                branch.if_taken = Some(epilogue);
            } else {
                branch.if_not_taken = Some(epilogue);
            }
        }
        false
    });
    sites.branches.extend(branches);
}

fn target_of(instruction: &Instruction) -> Option<u64> {
    let branches = matches!(
        instruction.flow_control(),
        FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch
    );
    branches.then(|| instruction.near_branch_target())
}

fn goes_on(instruction: &Instruction) -> bool {
    matches!(
        instruction.flow_control(),
        FlowControl::Next | FlowControl::ConditionalBranch | FlowControl::Call | FlowControl::IndirectCall
    )
}

impl Listing {
    /// Returns `None` unless the function is nothing but instructions, whose branches all have known targets.
    fn of(code: &[u8], sites: &FunctionSites) -> Option<Self> {
        let mut listing = Self {
            instructions: Decoder::new(64, code, DecoderOptions::NONE).into_iter().collect(),
            has_hidden_code: false,
        };
        if sites.has_jump_table || listing.instructions.iter().any(Instruction::is_invalid) {
            return None;
        }
        let mut reached = listing.reached_after(0);
        reached.insert(0);
        let mut without_padding = Vec::new();
        for (index, instruction) in listing.instructions.iter().enumerate() {
            if !reached.contains(&index) {
                if matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) {
                    continue;
                }
                listing.has_hidden_code = true;
            }
            match target_of(instruction) {
                Some(target) if target >= code.len() as u64 => {
                    listing.has_hidden_code |= !sites.jumps.contains(&instruction.ip());
                }
                Some(target) if listing.index_at(target).is_none() => return None,
                _ => {}
            }
            without_padding.push(*instruction);
        }
        listing.instructions = without_padding;
        Some(listing)
    }

    fn index_at(&self, offset: u64) -> Option<usize> {
        self.instructions
            .binary_search_by_key(&offset, Instruction::ip)
            .ok()
    }

    /// The instructions that can run some time after this one.
    fn reached_after(&self, index: usize) -> BTreeSet<usize> {
        let mut reached = BTreeSet::new();
        let mut pending = vec![index];
        while let Some(instruction) = pending.pop().and_then(|index| self.instructions.get(index)) {
            let next = goes_on(instruction).then(|| instruction.next_ip());
            let successors = [next, target_of(instruction)].into_iter().flatten();
            let indices = successors.filter_map(|offset| self.index_at(offset));
            pending.extend(indices.filter(|index| reached.insert(*index)));
        }
        reached
    }

    /// Every way to the `ret` at `offset`, with what follows it. Returns `None` if any of them cannot be probed.
    fn epilogues_of(&self, offset: u64, entry: u64) -> Option<Vec<(WayIn, Epilogue)>> {
        let end = self.index_at(offset)?;
        let ways = self.ways_to(end)?;
        let is_cheap = |way: &WayIn| {
            let branch = &self.instructions[way.branch];
            let is_emulated = branch.is_jcc_short_or_near() || branch.is_jmp_short_or_near();
            is_emulated && !branch.has_segment_prefix() && branch.ip() > entry
        };
        let is_in_loop = |way: &WayIn| self.reached_after(way.branch).contains(&way.branch);
        // The compiler sends even hidden code through the stack protector's check.
        let is_sure = match &ways[..] {
            [only] if self.checks_canary(only.branch) => true,
            _ => !self.has_hidden_code && ways.len() <= MAX_BRANCHES && !ways.iter().any(is_in_loop),
        };
        if !is_sure || !ways.iter().all(is_cheap) || self.instructions[end].code() != Code::Retnq {
            return None;
        }
        let with_epilogue = |way: WayIn| {
            let epilogue = Epilogue::of(self.instructions[way.target..end].iter())?;
            Some((way, epilogue))
        };
        ways.into_iter().map(with_epilogue).collect()
    }

    /// Goes back from the instruction at `end`. Returns `None` if a call, or the function's start, leads straight to it.
    fn ways_to(&self, end: usize) -> Option<Vec<WayIn>> {
        let mut ways = Vec::new();
        for target in (1..=end).rev().take(MAX_EPILOGUE_LENGTH) {
            let offset = self.instructions[target].ip();
            let way_from = |branch, is_taken| WayIn {
                branch,
                target,
                is_taken,
            };
            for (index, instruction) in self.instructions.iter().enumerate() {
                if target_of(instruction) == Some(offset) {
                    ways.push(way_from(index, true));
                }
            }
            let previous = &self.instructions[target - 1];
            match previous.flow_control() {
                FlowControl::Next => {}
                FlowControl::ConditionalBranch => {
                    ways.push(way_from(target - 1, false));
                    return Some(ways);
                }
                _ => return (!goes_on(previous)).then_some(ways),
            }
        }
        None
    }

    fn checks_canary(&self, branch: usize) -> bool {
        branch.checked_sub(1).is_some_and(|before| {
            let comparison = &self.instructions[before];
            comparison.segment_prefix() == Register::FS && comparison.memory_displacement64() == CANARY_OFFSET
        })
    }
}

#[cfg(test)]
mod tests {
    use tracer_common::probe::{BranchHit, Hit};

    use super::super::epilogue::Returning;
    use super::super::x86_64::choose_sites;
    use super::*;

    const ZERO_FLAG: u64 = 1 << 6;
    const STACK: u64 = 0x7000;
    const RAX: u64 = 0xa;
    const RBX: u64 = 0xb;
    const RBP: u64 = 0x7100;

    const PUSH_RBX: &[u8] = &[0x53];
    const POP_RBX: &[u8] = &[0x5b];
    const CALL: &[u8] = &[0xe8, 0, 0x10, 0, 0];
    const MOV_EAX_EBX: &[u8] = &[0x89, 0xd8];
    const RET: &[u8] = &[0xc3];
    /// sub rdx, fs:[0x28]
    const CHECK_CANARY: &[u8] = &[0x64, 0x48, 0x2b, 0x14, 0x25, 0x28, 0, 0, 0];

    fn sites(code: &[&[u8]]) -> FunctionSites {
        choose_sites(&code.concat(), true).unwrap()
    }

    /// What each of the function's branches gives, as its frame and its status.
    fn outcomes(code: &[&[u8]], flags: u64) -> Vec<Option<(u64, u64)>> {
        let hit = BranchHit {
            hit: Hit {
                frame: STACK,
                ..Hit::default()
            },
            flags,
            registers: [RAX, RBX, RBP, 0, 0, 0, 0],
        };
        let sites = sites(code);
        assert!(sites.returns.is_empty());
        let outcomes = sites.branches.iter().map(|(_, branch)| branch.outcome(&hit));
        outcomes
            .map(|outcome| outcome.map(|Returning { frame, status }| (frame, status.into())))
            .collect()
    }

    #[test]
    fn each_way_into_an_epilogue_gives_the_frame_and_the_status_of_its_return() {
        let code = [
            PUSH_RBX,
            CALL,
            &[0x75, 0x08], // jne to the second call
            MOV_EAX_EBX,
            &[0x48, 0x83, 0xc4, 0x10], // add rsp, 16
            POP_RBX,
            RET,
            CALL,
            &[0xeb, 0xf3], // jmp to the add
        ];
        let after_jump = Some((STACK + 24, RAX));
        assert_eq!(outcomes(&code, ZERO_FLAG), [Some((STACK + 24, RBX)), after_jump]);
        assert_eq!(outcomes(&code, 0), [None, after_jump]);
    }

    #[test]
    fn a_frame_pointer_and_a_constant_result_are_followed() {
        let lea_rsp_from_rbp = [0x48, 0x8d, 0x65, 0xf8, 0x5b, 0x5d];
        let leave = [0xc9];
        for (unwind, set_result, status) in [
            (&lea_rsp_from_rbp[..], &[0x31, 0xc0][..], 0),
            (&leave, &[0xb8, 7, 0, 0, 0], 7),
        ] {
            let code = [PUSH_RBX, &[0xeb, 0], set_result, unwind, RET];
            assert_eq!(outcomes(&code, 0), [Some((RBP + 8, status))]);
        }
    }

    #[test]
    fn behind_a_stack_protector_a_handler_of_exceptions_does_no_harm() {
        // The handler jumps back to the check.
        let code = [
            PUSH_RBX,
            CHECK_CANARY,
            &[0x75, 0x04],
            POP_RBX,
            RET,
            &[0xeb, 0xf1],
            CALL,
        ];
        assert_eq!(outcomes(&code, ZERO_FLAG), [Some((STACK + 8, RAX))]);
    }

    #[test]
    fn the_return_keeps_its_probe_wherever_a_branch_would_not_do() {
        let jump_to_next = &[0xeb, 0][..];
        for (reason, code) in [
            (
                "a call comes last",
                &[PUSH_RBX, jump_to_next, CALL, POP_RBX, RET][..],
            ),
            (
                "the branch is a loop's",
                &[PUSH_RBX, CALL, &[0x75, 0xf9], POP_RBX, RET],
            ),
            (
                "the result is in memory",
                &[PUSH_RBX, jump_to_next, &[0x8b, 0x04, 0x24], POP_RBX, RET],
            ),
            (
                "a byte of the result is set",
                &[PUSH_RBX, jump_to_next, &[0x88, 0xd8], POP_RBX, RET],
            ),
            (
                "a handler may jump in",
                &[PUSH_RBX, jump_to_next, POP_RBX, RET, CALL],
            ),
            (
                "a cold part may jump in",
                &[PUSH_RBX, &[0x0f, 0x85, 0, 0x10, 0, 0], POP_RBX, RET],
            ),
            ("the branch is the entry", &[jump_to_next, RET]),
        ] {
            let sites = sites(code);
            assert!(
                sites.returns.len() == 1 && sites.branches.is_empty(),
                "{reason}: {sites:?}"
            );
        }
    }
}
