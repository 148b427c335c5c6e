//! The shared-memory ring that carries MSPTI's records from the agent to one tracer.
//!
//! The file is a [`Header`], padding up to [`DATA_OFFSET`], and [`DATA_BYTES`] of records, which wrap around
//! at any byte. Neither side waits for the other, and neither trusts a position that the other wrote.

use core::sync::atomic::AtomicU64;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Where the records start in the file.
pub const DATA_OFFSET: usize = 4096;
/// The room for records, which is a power of two. It holds about two thirds of a second of a job that launches 50,000
/// kernels a second.
pub const DATA_BYTES: usize = 8 << 20;
/// The size of the whole file.
pub const FILE_BYTES: usize = DATA_OFFSET + DATA_BYTES;
/// Longer names are cut.
pub const MAX_TEXT_BYTES: usize = 1024;

/// The positions and counters at the start of the shared file.
#[repr(C)]
pub struct Header {
    /// Bytes written since the start. Set by the agent, after the bytes.
    pub written: AtomicU64,
    /// Records that the agent had no room for.
    pub dropped: AtomicU64,
    /// `CLOCK_REALTIME` time of the last flush. Host records that ended before it are in the ring.
    pub flushed_at: AtomicU64,
    /// Bytes read since the start. Set by the tracer.
    pub read: AtomicU64,
    /// Advanced by the tracer each time it reads the ring, to show that it is alive.
    pub heartbeat: AtomicU64,
}

/// MSPTI's activity kinds, as far as they work in a process that did not preload libmspti.
pub mod kind {
    pub const MARKER: u16 = 1;
    pub const KERNEL: u16 = 2;
    /// An operator's kernel launch, or a collective.
    pub const API: u16 = 3;
    pub const COMMUNICATION: u16 = 9;
    pub const RUNTIME_API: u16 = 12;

    /// What the device did, and the launches that asked for it, as a set of bits.
    pub const DEVICE_WORK: u32 = 1 << KERNEL | 1 << COMMUNICATION | 1 << API | 1 << RUNTIME_API;
    /// This bit is no kind of record. With [`MARKER`], it asks for the ranges that torch_npu puts around collectives.
    pub const COLLECTIVE_MARKERS: u16 = 28;

    /// The agent's own kinds, from torch's callbacks. They have a start, a thread and, for the first, a name.
    pub const RANGE_OPEN: u16 = 29;
    pub const RANGE_CLOSE: u16 = 30;
    pub const BACKWARD: u16 = 31;
    /// Those three, as a set of bits.
    pub const RANGES: u32 = 7 << RANGE_OPEN;
}

/// One MSPTI record of any kind. Its texts follow it, without NULs.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Record {
    pub kind: u16,
    /// Lengths of: the name; a kernel's type, a marker's domain or a communicator; a collective's algorithm.
    pub text_bytes: [u16; 3],
    /// `CLOCK_REALTIME` nanoseconds. A marker has only a start.
    pub start: u64,
    pub end: u64,
    /// The correlation id, or a marker's own id.
    pub id: u64,
    /// A collective's element count; for a marker, 1 if it comes from the device.
    pub count: u64,
    /// Device and stream, or process and thread.
    pub location: [u32; 2],
    /// A collective's data type, or a marker's flag.
    pub detail: u64,
}
