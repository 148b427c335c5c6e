//! Follows the paths through a function to find its entry and its exits.
//!
//! Only instructions that control can reach from the entry are ever chosen, so a probe never lands inside an
//! instruction or on data. Exits behind a jump table are missed, and a call that takes one ends with an inferred time.
//!
//! A function gives up its frame before a tail call. So a jump away is taken for an exit only where the frame may be
//! gone. That keeps probes off the way to a split-off cold part, and off the jump tables of busy loops.

use std::collections::BTreeSet;

use super::epilogue::ReturningBranch;
use super::instruction::{Decode, Flow, StackEffect};

/// The instructions at which a function may be probed, as offsets from its start.
#[derive(Debug, Default, PartialEq)]
pub struct FunctionSites {
    pub entry: u64,
    pub returns: Vec<u64>,
    /// Branches that are probed in place of the returns that they lead to.
    pub branches: Vec<(u64, ReturningBranch)>,
    /// Jumps out of the function that may be tail calls.
    pub jumps: Vec<u64>,
    /// The function has a jump table, behind which it may have more exits.
    pub has_jump_table: bool,
}

impl FunctionSites {
    fn entry_only(entry: u64) -> Self {
        Self {
            entry,
            ..Self::default()
        }
    }
}

/// Whether the function has a frame on the stack, at some point of a path.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Frame {
    NotYet,
    Held,
    MayBeGone,
}

impl Frame {
    fn after(self, change: StackEffect) -> Self {
        match (self, change) {
            // A call shows that what was taken off the stack were only the arguments of an earlier one.
            (_, StackEffect::Grows) | (Self::MayBeGone, StackEffect::Calls) => Self::Held,
            (_, StackEffect::MayShrink) => Self::MayBeGone,
            _ => self,
        }
    }
}

/// `is_whole` says that `code` is the function and nothing else; if not, its exits are not looked for.
pub(super) fn choose_with(
    decode: Decode,
    code: &[u8],
    is_whole: bool,
) -> Result<FunctionSites, &'static str> {
    let first = decode(code, 0).ok_or("its first instruction cannot be decoded")?;
    let after_pad = decode(code, first.length).filter(|second| first.is_landing_pad && second.is_safe);
    if !first.is_safe && after_pad.is_none() {
        return Err("its first instruction is of a kind that is not known to be safe under a probe");
    }
    let entry = after_pad.map_or(0, |_| first.length);
    if is_whole {
        walk(decode, code, entry)
    } else {
        Ok(FunctionSites::entry_only(entry))
    }
}

/// Follows every path from the start, which reaches `entry` in a straight line.
pub(super) fn walk(decode: Decode, code: &[u8], entry: u64) -> Result<FunctionSites, &'static str> {
    let mut sites = FunctionSites::entry_only(entry);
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
                if entry > 0 && decode(code, 0).is_some_and(|first| first.is_safe) {
                    return walk(decode, code, 0);
                }
                return Err("it loops back to its first instruction, so one call would count as many");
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
        return Ok(FunctionSites::entry_only(entry));
    }
    for exits in [&mut sites.returns, &mut sites.jumps] {
        exits.sort_unstable();
        exits.dedup();
    }
    Ok(sites)
}
