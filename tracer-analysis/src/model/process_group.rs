//! The state of one of torch's process groups on one rank.

use serde::{Deserialize, Serialize};

use super::Time;

/// `batch_isend_irecv`. From CANN 9 on it is one piece of work of the type `COALESCED`, which repeats the last number.
/// Before that its type is `UNKNOWN`, and it takes a number, on those ranks alone that call it.
pub const BATCH: &str = "batch_isend_irecv";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ProcessGroup {
    pub backend: String,
    /// The same on all its ranks. Before torch 2.3 only the default group has one.
    pub name: Option<String>,
    /// What the job made it for, such as `PIPELINE_MODEL_PARALLEL_GROUP`.
    pub description: Option<String>,
    pub size: Option<u32>,
    /// This process's, in it.
    pub rank: Option<u32>,
    /// The sequence number of the last collective that was issued.
    pub issued: u64,
    /// Transfers have been seen to take numbers here, so the same collective has another number on another rank.
    pub counts_transfers: bool,
    pub last_operation: Option<String>,
    pub last_elements: Option<u64>,
    /// What the device has not finished, the oldest first. `None` where the group does not watch for that.
    pub pending: Option<Vec<PendingWork>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct PendingWork {
    /// `None` for a transfer: a send, a receive or a batch of them.
    pub sequence: Option<u64>,
    pub operation: Option<String>,
    /// Since it was issued.
    #[serde(rename = "age_ns")]
    pub age: Option<Time>,
}

impl ProcessGroup {
    pub fn title(&self) -> String {
        let description = self
            .description
            .as_ref()
            .map(|it| format!(" ({it})"))
            .unwrap_or_default();
        format!(
            "group {}{description}",
            self.name.as_deref().unwrap_or("with no name")
        )
    }
}

/// Whether any group has issued or finished a collective between two snapshots.
pub fn has_advanced(before: &[ProcessGroup], now: &[ProcessGroup]) -> bool {
    let key = |it: &'_ ProcessGroup| (it.backend.clone(), it.name.clone());
    let pending = |it: &ProcessGroup| it.pending.as_ref().map(Vec::len);
    now.iter().any(|group| {
        let mut same = before.iter().filter(|it| key(it) == key(group)).peekable();
        same.peek().is_some() && same.all(|it| (it.issued, pending(it)) != (group.issued, pending(group)))
    })
}
