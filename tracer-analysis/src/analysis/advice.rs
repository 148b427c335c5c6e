//! The advice that both a rule and the search for a slow rank give.

pub(super) const GARBAGE_COLLECTION: &str =
    "Call gc.freeze() after start-up, or turn the collector off and run it on all ranks in the same step.";
pub(super) const CPU_THROTTLING: &str =
    "Raise the container's CPU limit, or start fewer loader workers and OpenMP threads.";
pub(super) const CPU_CONTENTION: &str = "See with top -H what else runs on its cores. \
    Give each rank cores of its own, with CPU_AFFINITY_CONF=1 or taskset.";
