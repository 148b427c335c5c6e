//! Estimates how many bytes a member of a collective sends to each other member.
//!
//! The total is what the usual algorithms send. Which members get it depends on the algorithm, which is not known.

use super::groups::Groups;
use crate::model::Rank;

/// The most devices that one host has.
const MAX_RANKS_PER_HOST: u32 = 16;

/// The bytes that one member sends, and to whom.
pub(super) struct Sending<'a> {
    pub bytes: f64,
    /// They share the bytes evenly. The sender itself may be among them, and gets none.
    pub receivers: &'a [u32],
}

/// What `sender` sends in the collectives of one operation, whose recorded sizes add up to `bytes`.
///
/// Returns `None` for an operation that has no model. `members` has the sender and at least one other rank.
pub(super) fn sending<'a>(
    groups: &Groups,
    sender: &Rank,
    members: &'a [u32],
    operation: &str,
    bytes: f64,
) -> Option<Sending<'a>> {
    let operation = operation.to_ascii_lowercase();
    let count = members.len() as f64;
    // HCCL records one member's part of a gathered or scattered buffer. torch records the input on a GPU.
    let buffers = match operation.as_str() {
        "allreduce" => 2.0,
        "allgather" | "allgatherv" => count,
        "reducescatter" | "reducescatterv" | "alltoall" if !sender.is_gpu() => count,
        "reducescatter" | "alltoall" | "alltoallv" | "alltoallvc" | "broadcast" | "reduce" => 1.0,
        _ => return None,
    };
    let receivers = if operation.starts_with("alltoall") || is_mesh(groups, sender, members) {
        members
    } else {
        let position = members.iter().position(|member| *member == sender.rank)?;
        std::slice::from_ref(&members[(position + 1) % members.len()])
    };
    Some(Sending {
        bytes: bytes * buffers * (count - 1.0) / count,
        receivers,
    })
}

/// The NPUs of one host all have links to each other, and HCCL uses them all. Elsewhere the model is a ring.
fn is_mesh(groups: &Groups, sender: &Rank, members: &[u32]) -> bool {
    let is_on_same_host = |member: &u32| match groups.index_of(*member) {
        Some(index) => groups.ranks[index].rank.host == sender.host,
        None => true,
    };
    let is_near = |member: &u32| member / MAX_RANKS_PER_HOST == sender.rank / MAX_RANKS_PER_HOST;
    !sender.is_gpu()
        && members
            .iter()
            .all(|member| is_near(member) && is_on_same_host(member))
}
