//! A launch, and the device work that is joined to it.

use smallvec::SmallVec;
use tracer_analysis::model::event::{Api, Work};
use tracer_analysis::model::{MICROSECOND, Name, Time};

use super::enclosing_calls::EnclosingCall;

/// How long before its launch a kernel can seem to start, because the clocks of host and device disagree.
pub const MAX_KERNEL_LEAD: Time = 50 * MICROSECOND;
/// Threads that share a stream can number their kernels out of order, by less than this.
pub const MAX_ID_DISORDER: u64 = 32;

/// The device work that has one correlation id. That is nearly always a single kernel.
pub type WorkList = SmallVec<[Work; 1]>;

/// One stream of one device.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct StreamId {
    pub device: u32,
    pub stream: u32,
}

impl StreamId {
    pub fn of(work: &Work) -> Self {
        Self {
            device: work.device,
            stream: work.stream,
        }
    }
}

/// A host call that sent a kernel or a collective to the device.
#[derive(Debug)]
pub struct Launch {
    /// MSPTI's record of the call.
    pub record: Api,
    /// The name that libnnopbase gave the launch, if MSPTI had that record too.
    pub label: Option<Name>,
    pub is_collective: bool,
    /// The launch was made within MSPTI's record of a collective, so its kernel carries that collective out.
    pub is_for_collective: bool,
    /// The probed call in which the launch was made. Most launches at level 0 have none.
    pub enclosing_call: Option<Box<EnclosingCall>>,
    /// No probed call contains the launch, so the nearest was chosen.
    pub is_call_inferred: bool,
    /// The time that decides its step: that of its enqueue if that was seen, or else its own.
    pub issued: Time,
    /// Its step was decided by the order of launches, and not by its time.
    pub was_moved: bool,
}

impl Launch {
    /// Whether its enqueue was not seen, so that only its own time says which step it belongs to.
    pub fn is_placed_by_time(&self) -> bool {
        self.enclosing_call
            .as_ref()
            .is_none_or(|call| call.enqueued.is_none())
    }
}

/// A launch, with the work that it is known or assumed to have caused.
///
/// A call that launches several kernels shows only the last id. So the ids just below a launch that have no
/// launch record of their own are assumed to be from the same call.
pub struct LaunchWithWork {
    pub launch: Launch,
    /// The work that has the launch's own id.
    pub own_work: WorkList,
    /// The work that has the ids just below.
    pub extra_work: Vec<Work>,
    /// The ids just below that have neither a launch record nor work.
    pub lost_ids: Vec<u64>,
}

/// Device work whose id leads to no launch.
pub struct UnlinkedWork {
    pub work: Work,
    /// MSPTI gave it the name and id of an earlier launch: see `mislabelled`.
    pub is_mislabelled: bool,
}
