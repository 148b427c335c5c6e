//! Finds the send or receive that a rank waits in, as the stages of a pipeline do, and the peer of that transfer.

use crate::model::Frame;
use crate::model::language::{phrase, tr};
use crate::model::process_group::{BATCH, ProcessGroup};
use crate::model::snapshot::RankSnapshot;

/// The descriptions that Megatron and torch give to the process group of a pipeline.
const PIPELINE_GROUPS: [&str; 2] = ["PIPELINE_MODEL_PARALLEL_GROUP", "mesh_pp"];
const MEGATRON_FILE: &str = "/p2p_communication.py";

/// The kinds of transfer between two ranks.
#[derive(Clone, Copy)]
pub(super) enum TransferKind {
    Send,
    Receive,
    /// A batch, which may hold both sends and receives.
    Batch,
}

impl TransferKind {
    fn of_operation(operation: &str) -> Option<Self> {
        match operation {
            "send" => Some(Self::Send),
            "recv" => Some(Self::Receive),
            BATCH => Some(Self::Batch),
            _ => None,
        }
    }

    fn of_native_frame(frame: &Frame) -> Option<Self> {
        if frame.function.contains("SendWork::wait") {
            Some(Self::Send)
        } else if frame.function.contains("RecvWork::wait") {
            Some(Self::Receive)
        } else {
            None
        }
    }

    /// The kind of a group's oldest unfinished work, if that is a transfer.
    fn pending_in(group: &ProcessGroup) -> Option<Self> {
        Self::of_operation(group.pending.as_ref()?.first()?.operation.as_deref()?)
    }
}

/// The kind of transfer that a rank waits in, if it waits in one.
pub(super) fn awaited_transfer(rank: &RankSnapshot) -> Option<TransferKind> {
    let thread = rank.main_thread();
    if !thread.is_waiting() {
        return None;
    }
    thread
        .native
        .iter()
        .find_map(TransferKind::of_native_frame)
        .or_else(|| TransferKind::of_operation(thread.collective()?))
        .or_else(|| rank.groups.iter().find_map(TransferKind::pending_in))
}

/// The group of a rank's transfer: one with an unfinished transfer, or else that of its pipeline, or its only one.
fn transfer_group(rank: &RankSnapshot) -> Option<&ProcessGroup> {
    if let Some(group) = rank
        .groups
        .iter()
        .find(|group| TransferKind::pending_in(group).is_some())
    {
        return Some(group);
    }
    let shared = rank.groups.iter().filter(|group| group.size > Some(1));
    let is_pipeline = |group: &&ProcessGroup| {
        group
            .description
            .as_deref()
            .is_some_and(|description| PIPELINE_GROUPS.contains(&description))
    };
    shared.clone().find(is_pipeline).or_else(|| only_item(shared))
}

fn only_item<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let first = items.next()?;
    items.next().is_none().then_some(first)
}

/// For a function of Megatron's pipeline that has one peer, the distance to that peer's stage.
fn megatron_peer_offset(frame: &Frame) -> Option<i64> {
    if !frame.file.ends_with(MEGATRON_FILE) {
        return None;
    }
    match frame.bare_function() {
        "recv_forward" | "send_backward" | "send_backward_recv_forward" => Some(-1),
        "recv_backward" | "send_forward" | "send_forward_recv_backward" => Some(1),
        _ => None,
    }
}

/// The number of the rank at the other end of `rank`'s transfer.
fn peer(all_ranks: &[RankSnapshot], rank: &RankSnapshot) -> Option<u32> {
    let thread = rank.main_thread();
    if let Some(peer_in_world) = thread.peer {
        return peer_in_world.checked_add(rank.rank.ranks_of_world().start);
    }
    let group = transfer_group(rank)?;
    let size = i64::from(group.size?);
    let offset = thread
        .python
        .iter()
        .find_map(megatron_peer_offset)
        .or((size == 2).then_some(1))?;
    let peer_in_group = (i64::from(group.rank?) + offset).checked_rem_euclid(size)? as u32;
    let is_peers_group =
        |other: &ProcessGroup| other.is_same_group(group) && other.rank == Some(peer_in_group);
    let candidates = all_ranks
        .iter()
        .filter(|other| other.groups.iter().any(is_peers_group));
    Some(only_item(candidates)?.rank.rank)
}

/// A sentence such as `Rank 0 waits to receive from rank 1, in group 14.`, if `rank` waits in a transfer.
pub(super) fn describe(all_ranks: &[RankSnapshot], rank: &RankSnapshot) -> Option<String> {
    let action = match awaited_transfer(rank)? {
        TransferKind::Send => phrase("to send to"),
        TransferKind::Receive => phrase("to receive from"),
        TransferKind::Batch => phrase("in a batch of transfers with"),
    };
    let peer = peer(all_ranks, rank).map_or(phrase("another rank").into(), |peer| format!("rank {peer}"));
    let group = transfer_group(rank)
        .map(|group| tr!(", in {title}", title = group.title()))
        .unwrap_or_default();
    Some(tr!(
        "Rank {rank} waits {action} {peer}{group}.",
        rank = rank.rank.rank,
        action,
        peer,
        group
    ))
}
