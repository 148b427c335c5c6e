//! The use of a memory that has a size or a limit.

/// How many bytes of a memory are used, and how many there are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub used: u64,
    pub total: u64,
}
