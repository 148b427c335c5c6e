//! The tables that control the BPF programs, and the hits that they report.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// How many integer arguments an entry hit carries.
pub const MAX_ARGS: usize = 10;
/// Room for a text argument and its NUL. It makes a [`TextHit`] and the ring's own header 256 bytes.
pub const TEXT_BYTES: usize = 144;
/// How much of a structure that an argument points to is recorded.
pub const STRUCTURE_BYTES: usize = 48;
/// The most instructions that one capture can probe in one process.
pub const MAX_SITES: u32 = 8192;
/// The site of every return probe's hit: such a probe sees only its caller's address.
pub const RETURN_SITE: u32 = u32::MAX;

/// The settings of the BPF programs, which say what process to report. All zero switches the programs off.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Settings {
    /// Device and inode of the job's pid namespace. Thread ids are reported as the job sees them, like MSPTI's.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    /// The job's pid inside that namespace.
    pub pid: u64,
}

/// One probed instruction, and what to record there. The table's key is the instruction's address in the job.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Site {
    /// Reported back in [`Hit::site`].
    pub id: u32,
    /// Which hit it gives: one of [`hit_kind`].
    pub hit_kind: u8,
    /// 1 if arguments that are passed on the stack are wanted.
    pub reads_stack: u8,
    /// Position, from 1, of the argument that points to text; 0 for none. It makes the hit a [`TextHit`].
    pub text_position: u8,
    /// What that argument points to: one of [`text_kind`].
    pub text_kind: u8,
}

/// The values of [`Site::hit_kind`].
pub mod hit_kind {
    pub const EXIT: u8 = 0;
    pub const ENTRY: u8 = 1;
    /// Only x86-64 has these.
    pub const BRANCH: u8 = 2;
}

/// The values of [`Site::text_kind`].
pub mod text_kind {
    pub const C_STRING: u8 = 0;
    /// A `std::string`, whose first word points to the characters.
    pub const STD_STRING: u8 = 1;
    /// A structure, of which [`STRUCTURE_BYTES`](super::STRUCTURE_BYTES) are taken as they are.
    pub const STRUCTURE: u8 = 2;
}

/// The fields with which every hit starts. A hit is the report that a thread has reached a site.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Hit {
    /// `CLOCK_MONOTONIC` nanoseconds.
    pub time: u64,
    /// The stack pointer as it was at the function's entry, which is what pairs an exit with its entry.
    pub frame: u64,
    pub tid: u32,
    pub site: u32,
}

/// A hit at a function's exit.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct ExitHit {
    pub hit: Hit,
    /// The register that holds an integer result.
    pub result: u64,
}

/// A hit at a branch after which a function may return. Its `frame` is the stack pointer at the branch.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct BranchHit {
    pub hit: Hit,
    pub flags: u64,
    /// rax, rbx, rbp and r12 to r15. A function keeps its result and its frame in these while it calls others.
    pub registers: [u64; 7],
}

/// A hit at a function's entry, with its integer arguments.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct EntryHit {
    pub hit: Hit,
    pub args: [u64; MAX_ARGS],
}

/// A hit at a function's entry, with the text that one argument points to.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct TextHit {
    pub entry: EntryHit,
    /// NUL-terminated, and empty if the job's memory could not be read.
    pub text: [u8; TEXT_BYTES],
}
