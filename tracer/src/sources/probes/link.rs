//! The kernel's handle on attached probes.

use std::os::fd::OwnedFd;

/// One or more attached probes: a `uprobe_multi` link or a perf event. A link is held only to be dropped, which
/// detaches them and then waits for a grace period of the kernel.
pub type Link = OwnedFd;
