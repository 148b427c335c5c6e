//! The send or receive that a rank waits in, as the stages of a pipeline do, and its peer.

use crate::model::process_group::{BATCH, ProcessGroup};
use crate::model::snapshot::RankSnapshot;

/// The functions of Megatron's pipeline that have one peer, with the way to its stage.
const MEGATRON: [(&str, i64); 6] = [
    ("recv_forward", -1),
    ("send_backward", -1),
    ("send_backward_recv_forward", -1),
    ("recv_backward", 1),
    ("send_forward", 1),
    ("send_forward_recv_backward", 1),
];

#[derive(Clone, Copy)]
pub enum Transfer {
    Send,
    Receive,
    /// It may hold sends and receives alike.
    Batch,
}

impl Transfer {
    fn named(operation: &str) -> Option<Self> {
        match operation {
            "send" => Some(Self::Send),
            "recv" => Some(Self::Receive),
            BATCH => Some(Self::Batch),
            _ => None,
        }
    }
}

pub fn awaited(sight: &RankSnapshot) -> Option<Transfer> {
    let lead = Some(sight.lead()).filter(|it| it.is_waiting())?;
    let works = [
        ("SendWork::wait", Transfer::Send),
        ("RecvWork::wait", Transfer::Receive),
    ];
    let of_work = lead
        .native
        .iter()
        .find_map(|frame| works.iter().find(|it| frame.function.contains(it.0)));
    let of_function = lead.collective().and_then(|it| Transfer::named(it));
    of_work
        .map(|it| it.1)
        .or(of_function)
        .or(pending(sight).map(|it| it.1))
}

/// The group whose oldest unfinished work is a transfer.
fn pending(sight: &RankSnapshot) -> Option<(&ProcessGroup, Transfer)> {
    let oldest =
        |group: &ProcessGroup| Transfer::named(group.pending.as_ref()?.first()?.operation.as_deref()?);
    sight
        .groups
        .iter()
        .find_map(|group| Some((group, oldest(group)?)))
}

fn group(sight: &RankSnapshot) -> Option<&ProcessGroup> {
    let shared = || sight.groups.iter().filter(|it| it.size > Some(1));
    let is_pipelines = |it: &&ProcessGroup| {
        it.description
            .as_deref()
            .is_some_and(|it| ["PIPELINE_MODEL_PARALLEL_GROUP", "mesh_pp"].contains(&it))
    };
    let only = || shared().next().filter(|_| shared().count() == 1);
    pending(sight)
        .map(|it| it.0)
        .or_else(|| shared().find(is_pipelines))
        .or_else(only)
}

fn peer(sights: &[RankSnapshot], sight: &RankSnapshot) -> Option<u32> {
    if let Some(rank) = sight.lead().peer {
        return Some(rank);
    }
    let group = group(sight)?;
    let (own, size) = (i64::from(group.rank?), i64::from(group.size?));
    let frames = sight
        .lead()
        .python
        .iter()
        .filter(|it| it.file.ends_with("/p2p_communication.py"));
    let way = frames
        .filter_map(|frame| MEGATRON.iter().find(|it| it.0 == frame.bare_function()))
        .next();
    let wanted = (own + way.map(|it| it.1).or((size == 2).then_some(1))?).rem_euclid(size) as u32;
    let is_peer =
        |it: &ProcessGroup| (&it.name, &it.backend, it.rank) == (&group.name, &group.backend, Some(wanted));
    let mut found = sights.iter().filter(|it| it.groups.iter().any(is_peer));
    found
        .next()
        .filter(|_| found.next().is_none())
        .map(|it| it.rank.rank)
}

/// Such as `Rank 0 waits to receive from rank 1, in group 14 (PIPELINE_MODEL_PARALLEL_GROUP).`
pub fn describe(sights: &[RankSnapshot], sight: &RankSnapshot) -> Option<String> {
    let what = match awaited(sight)? {
        Transfer::Send => "to send to",
        Transfer::Receive => "to receive from",
        Transfer::Batch => "in a batch of transfers with",
    };
    let peer = peer(sights, sight).map_or("another rank".into(), |it| format!("rank {it}"));
    let group = group(sight)
        .map(|it| format!(", in {}", it.title()))
        .unwrap_or_default();
    Some(format!("Rank {} waits {what} {peer}{group}.", sight.rank.rank))
}
