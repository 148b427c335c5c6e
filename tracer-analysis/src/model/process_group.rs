//! The state of one of torch's process groups on one rank.

use serde::{Deserialize, Serialize};

use super::time::Time;
use crate::model::language::{phrase, tr};

/// The operation of a batch of sends and receives.
///
/// From CANN 9 on, a batch is one piece of work of the type `COALESCED`, which repeats the last sequence number.
/// Before that its type is `UNKNOWN`, and it takes a new number, but only on the ranks that call it.
pub const BATCH: &str = "batch_isend_irecv";

/// One of torch's process groups, as one rank sees it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ProcessGroup {
    /// The backend, such as `hccl` or `gloo`.
    pub backend: String,
    /// The name, which is the same on all its ranks. Before torch 2.3 only the default group has one.
    pub name: Option<String>,
    /// What the job made it for, such as `PIPELINE_MODEL_PARALLEL_GROUP`.
    pub description: Option<String>,
    /// The number of ranks in the group.
    pub size: Option<u32>,
    /// The rank of this process within the group.
    pub rank: Option<u32>,
    /// The sequence number of the last collective that was issued.
    pub issued: u64,
    /// Transfers take sequence numbers in this group, so one collective may have different numbers on different ranks.
    pub counts_transfers: bool,
    /// The operation of the last collective that was issued.
    pub last_operation: Option<String>,
    /// The number of elements in the last collective that was issued.
    pub last_elements: Option<u64>,
    /// The work that the device has not finished, with the oldest first. It is `None` if the group does not track it.
    pub pending: Option<Vec<PendingWork>>,
}

/// A collective or a transfer that the host has issued and the device has not finished.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct PendingWork {
    /// The sequence number. It is `None` for a transfer: a send, a receive or a batch of them.
    pub sequence: Option<u64>,
    /// The operation, such as `all_reduce`.
    pub operation: Option<String>,
    /// The time since it was issued.
    #[serde(rename = "age_ns")]
    pub age: Option<Time>,
}

impl ProcessGroup {
    /// How messages name the group, such as `group 14 (PIPELINE_MODEL_PARALLEL_GROUP)`.
    pub fn title(&self) -> String {
        let name = self.name.as_deref().unwrap_or(phrase("with no name"));
        match &self.description {
            Some(description) => tr!("group {name} ({description})", name, description),
            None => tr!("group {name}", name),
        }
    }

    /// Whether both have the same name and backend.
    pub(crate) fn is_same_group(&self, other: &Self) -> bool {
        self.name == other.name && self.backend == other.backend
    }

    fn has_same_progress(&self, other: &Self) -> bool {
        self.issued == other.issued
            && self.pending.as_ref().map(Vec::len) == other.pending.as_ref().map(Vec::len)
    }
}

/// Whether any group has issued or finished a collective between two snapshots.
pub fn has_advanced(before: &[ProcessGroup], now: &[ProcessGroup]) -> bool {
    now.iter().any(|group| {
        // A job can give several groups one name.
        let mut candidates = before
            .iter()
            .filter(|earlier| earlier.is_same_group(group))
            .peekable();
        candidates.peek().is_some() && candidates.all(|earlier| !earlier.has_same_progress(group))
    })
}
