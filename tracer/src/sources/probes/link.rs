//! The kernel's handle on attached probes.

/// One or more attached probes. A link is held only to be dropped, which detaches them and then waits for a grace
/// period of the kernel.
pub type Link = Box<dyn Send>;
