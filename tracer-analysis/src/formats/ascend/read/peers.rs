//! Finds the peer of a send or a receive from the tasks that carried it out, which name both ends.

use crate::align::CollectiveKind;
use crate::formats::ascend::schema::NO_NUMBER;
use crate::model::{Slice, key};

/// The two ends of one task, as its communicator numbers them.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct TaskEnds {
    own: u32,
    peer: u32,
}

impl TaskEnds {
    /// The vendor's source is always the task's own rank. Returns `None` for a task that stays on its device.
    pub fn new(source: Option<u32>, destination: Option<u32>) -> Option<Self> {
        let own = source?;
        let peer = destination?;
        (own != peer && own != NO_NUMBER && peer != NO_NUMBER).then_some(Self { own, peer })
    }
}

/// Whether a collective is one send or one receive.
pub fn has_one_peer(collective: &Slice) -> bool {
    CollectiveKind::of(collective.operation()).has_one_peer()
}

/// Sets the peer of a send or a receive, if all its tasks agree on it.
pub fn set_peer(transfer: &mut Slice, mut tasks: impl Iterator<Item = TaskEnds>) {
    if let Some(first) = tasks.next()
        && tasks.all(|ends| ends == first)
    {
        transfer.set(key::RANK_IN_GROUP, first.own);
        transfer.set(key::PEER, first.peer);
    }
}
