//! The host side: uprobes on the plan's sites, read through a ring buffer.
//!
//! Probes are held by descriptors alone, so the kernel removes them however the tracer ends.

mod closer;
mod contention;
mod cost;
mod decode;
mod link;
mod linker;
mod multi;
mod object;
mod perf_event;
mod returns;
mod set;
mod trial;

pub use self::cost::ProbeCosts;
pub use self::returns::return_probes_are_safe;
pub use self::set::Probes;

/// The advice for a host on which the probes cannot be loaded.
pub const BPF_ADVICE: &str =
    "Probes need Linux 5.8 or later, not locked down, and in a container CAP_SYS_ADMIN.";
