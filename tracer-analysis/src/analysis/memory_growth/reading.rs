//! What the search for growth is given.

/// A limit on host memory, which ranks may share.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum LimitId {
    /// The memory that the host has.
    Host,
    /// The limit of the control group with this path.
    ControlGroup(String),
}

/// One look at a rank's memory, in bytes. A `peak` is the most that the source has ever recorded.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Reading {
    /// The totals of the framework's allocator.
    Allocator {
        allocated: u64,
        reserved: u64,
        peak: u64,
    },
    /// What all processes use on the device, and its size.
    Device { used: u64, total: u64 },
    /// The host memory of the rank's process.
    Process { used: u64, peak: u64 },
    /// The host memory of the processes that the rank has started.
    Workers { used: u64, peak: Option<u64> },
    /// A limit that the rank is under, and what all processes under it use.
    Limit { id: LimitId, used: u64, total: u64 },
}
