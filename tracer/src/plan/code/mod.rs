//! Reads a function's instructions to choose where it may be probed.

#[cfg(any(target_arch = "aarch64", test))]
pub(super) mod aarch64;
mod epilogue;
mod instruction;
#[cfg(any(target_arch = "x86_64", test))]
mod last_branches;
mod sites;
#[cfg(test)]
mod tests;
#[cfg(any(target_arch = "x86_64", test))]
pub(super) mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::{choose_sites, is_emulated};
#[cfg(target_arch = "aarch64")]
use self::aarch64::{decode, loaded_member};
pub use self::epilogue::ReturningBranch;
use self::instruction::Flow;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::{choose_sites, is_emulated};
#[cfg(target_arch = "x86_64")]
use self::x86_64::{decode, loaded_member};

/// A function that is longer than this does more than return a member.
const MAX_GETTER_BYTES: u64 = 96;

/// If a function only returns a member of its object, this is that member's offset.
pub fn getter_offset(code: &[u8]) -> Option<usize> {
    let mut offset = 0;
    let mut member = None;
    loop {
        let instruction = decode(code, offset)?;
        member = member.or(loaded_member(code, offset));
        match instruction.flow {
            // The branch is a stack protector's.
            Flow::Next | Flow::Branch(_) if offset < MAX_GETTER_BYTES => offset += instruction.length,
            Flow::Return => return member,
            _ => return None,
        }
    }
}
