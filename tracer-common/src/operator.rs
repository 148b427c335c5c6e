//! torch's operators, as the agent's callbacks write them. They reach the tracer through the bridge to Python.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The start or the end of an operator. A start is followed by its name and its inputs.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Edge {
    /// `CLOCK_REALTIME` nanoseconds.
    pub time: u64,
    /// The address of torch's record, which is the same at the start and at the end.
    pub record: u64,
    pub tid: u32,
    /// 0 at an end.
    pub name_bytes: u16,
    pub input_bytes: u16,
}

/// Inputs are a series of LEB128 numbers. Each input starts with one of these.
pub mod input {
    /// An input that is not recorded. Nothing follows.
    pub const OTHER: u64 = 0;
    /// torch's `ScalarType`, the rank, and the sizes.
    pub const TENSOR: u64 = 1;
    /// A count, and that many integers, booleans or characters. A single integer is a list of one.
    pub const NUMBERS: u64 = 2;
}
