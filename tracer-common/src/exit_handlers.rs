//! glibc's list of the functions that `exit` runs. Its layout has been the same in every release since 2.2.
//!
//! No symbol leads to it, so the agent registers a handler that differs from all others, and the tracer looks
//! for the list that holds it.

use zerocopy::{FromBytes, Immutable, KnownLayout};

/// The argument of the agent's handler.
pub const AGENT_MARK: u64 = u64::from_le_bytes(*b"npu-exit");

/// The [`Handler::flavor`] of an entry that `exit` skips.
pub const FREE: u64 = 0;
/// The flavor of an entry from `atexit` or a C++ destructor, which names its library.
pub const OF_LIBRARY: u64 = 4;

/// One block of the list: glibc's `exit_function_list`. The first block is the newest.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Block {
    pub next: u64,
    pub used: u64,
    /// The first `used` of these run, from the last to the first.
    pub handlers: [Handler; HANDLERS_PER_BLOCK],
}

/// The size of [`Block::handlers`].
pub const HANDLERS_PER_BLOCK: usize = 32;

/// One entry of the list: glibc's `exit_function`.
#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Handler {
    pub flavor: u64,
    pub mangled_function: u64,
    pub argument: u64,
    /// An address inside the library that registered it.
    pub library: u64,
}
