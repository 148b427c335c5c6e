//! The state of CPython's garbage collector. Reading it costs the job nothing, and needs no symbol that a stripped
//! interpreter lacks.

use crate::target::Memory;

const GENERATIONS: usize = 3;
/// The collector's state starts with one list of objects for each generation, of this size each.
const LIST_BYTES: usize = 24;
/// Offsets from that start: of a pointer to the first list, of each generation's counts, and of the flag.
const FIRST_LIST: usize = 72;
const COUNTS: usize = 104;
const COUNTS_BYTES: usize = 24;
const COLLECTING: usize = 176;
const SEARCHED_BYTES: usize = 16 << 10;

/// The place of the garbage collector's state in a process.
#[derive(Clone, Copy)]
pub struct Collector {
    memory: Memory,
    address: u64,
}

/// What the garbage collector is doing at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CollectorState {
    pub is_collecting: bool,
    /// How many collections of each generation have finished.
    pub finished: [u64; GENERATIONS],
}

impl Collector {
    /// Searches the structure at `holder`. The state's offset there varies with version and architecture, but the state
    /// holds a pointer to itself.
    pub(super) fn find(memory: Memory, holder: u64) -> Option<Self> {
        let bytes = memory.up_to(holder, SEARCHED_BYTES);
        let is_state_at = |offset: &usize| {
            let is_list = |generation| {
                bytes
                    .word(offset + generation * LIST_BYTES)
                    .is_some_and(|next| next != 0)
            };
            (0..GENERATIONS).all(is_list) && bytes.word(offset + FIRST_LIST) == Some(holder + *offset as u64)
        };
        let offset = bytes.words().map(|(offset, _)| offset).find(is_state_at)?;
        Some(Self {
            memory,
            address: holder + offset as u64,
        })
    }

    pub fn state(&self) -> Option<CollectorState> {
        let bytes = self.memory.bytes(self.address, COLLECTING + size_of::<i32>())?;
        let finished =
            std::array::from_fn(|generation| bytes.word(COUNTS + generation * COUNTS_BYTES).unwrap_or(0));
        Some(CollectorState {
            is_collecting: bytes.int(COLLECTING)? != 0,
            finished,
        })
    }
}
