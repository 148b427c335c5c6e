//! The state of CPython's garbage collector. Reading it costs the job nothing, and needs no symbol that a stripped
//! interpreter lacks.

use crate::target::Memory;

/// From the collector's three lists on: a pointer to the first, each generation's counts, and the flag.
const FIRST_LIST: usize = 72;
const COUNTS: usize = 104;
const COUNTS_BYTES: usize = 24;
const COLLECTING: usize = 176;
const SEARCHED_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Collector {
    memory: Memory,
    address: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    pub is_collecting: bool,
    /// How many collections of each generation have finished.
    pub finished: [u64; 3],
}

impl Collector {
    /// Its place in `holder` varies with version and architecture, but it points at itself.
    pub(super) fn find(memory: Memory, holder: u64) -> Option<Self> {
        let bytes = memory.up_to(holder, SEARCHED_BYTES);
        let is_it = |at: &usize| {
            let are_lists = [0, 24, 48]
                .iter()
                .all(|list| bytes.word(at + list).is_some_and(|next| next != 0));
            are_lists && bytes.word(at + FIRST_LIST) == Some(holder + *at as u64)
        };
        bytes.words().map(|(at, _)| at).find(is_it).map(|at| Self {
            memory,
            address: holder + at as u64,
        })
    }

    pub fn state(&self) -> Option<State> {
        let bytes = self.memory.bytes(self.address, COLLECTING + 4)?;
        let finished = [0, 1, 2].map(|it| bytes.word(COUNTS + it * COUNTS_BYTES).unwrap_or(0));
        Some(State {
            is_collecting: bytes.int(COLLECTING)? != 0,
            finished,
        })
    }
}
