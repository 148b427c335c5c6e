//! Grades how badly a rank that does not wait for others is stalled.

use crate::model::snapshot::{RankSnapshot, ThreadActivity, ThreadSnapshot};
use crate::model::{SECOND, Time};

/// After this long with no progress a job is hung, whatever its ranks seem to do.
pub(super) const NO_PROGRESS_TIMEOUT: Time = 600 * SECOND;
/// No step sleeps for longer than this on purpose while other ranks wait.
const MAX_INTENDED_SLEEP: Time = 45 * SECOND;
/// A thread that wakes this often at one location is polling for something.
const MIN_POLLING_WAKEUPS: u64 = 2;

/// How badly a thread or a rank is stalled. The worst is last.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum StallSeverity {
    /// It is not stalled.
    Working,
    /// It computes at one location, or is in a wait that will end.
    MayContinue,
    /// It waits for something that does not come.
    Stuck,
    /// Nothing that the job does will end the stall.
    Permanent,
}

impl StallSeverity {
    /// The severity that a rank's own threads and processes show.
    pub fn of_rank(rank: &RankSnapshot, is_waited_for: bool) -> Self {
        let own = Self::of_thread(rank.main_thread(), is_waited_for);
        let worst_loader = rank
            .workers
            .iter()
            .map(|worker| Self::of_thread(worker, is_waited_for))
            .max();
        match (own, worst_loader) {
            (Self::Permanent, _) => own,
            (_, Some(loader)) => loader,
            (Self::Stuck, None) if rank.has_busy_helpers => Self::MayContinue,
            (_, None) => own,
        }
    }

    fn of_thread(thread: &ThreadSnapshot, is_waited_for: bool) -> Self {
        if thread.is_stopped() || thread.is_endless {
            return Self::Permanent;
        }
        let wakeups = match thread.activity {
            ThreadActivity::Moves => return Self::Working,
            ThreadActivity::Spins => return Self::MayContinue,
            ThreadActivity::Stays { wakeups } => wakeups,
        };
        let Some(timeout) = thread.blocked.as_ref().and_then(|call| call.timeout) else {
            return Self::Stuck;
        };
        if timeout > NO_PROGRESS_TIMEOUT {
            Self::Permanent
        } else if is_waited_for && (wakeups >= MIN_POLLING_WAKEUPS || timeout > MAX_INTENDED_SLEEP) {
            Self::Stuck
        } else {
            Self::MayContinue
        }
    }
}
