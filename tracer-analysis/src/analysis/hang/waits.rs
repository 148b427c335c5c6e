//! Finds who waits for whom, from the ranks' process groups.
//!
//! The host runs ahead of the device, so a rank's stack shows only the wait that it has reached. What it really waits
//! for is the oldest unfinished collective of each group, and that waits for the members that have not issued it.

use std::collections::{BTreeMap, BTreeSet};

use super::transfers::awaited_transfer;
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::process_group::{PendingWork, ProcessGroup};
use crate::model::snapshot::RankSnapshot;

/// The indices of some ranks, by a description of the operation that they are in.
pub(super) type RanksByOperation = BTreeMap<String, BTreeSet<usize>>;

/// A collective that some ranks wait in.
#[derive(Debug)]
pub(super) struct PendingCollective<'a> {
    pub group: &'a ProcessGroup,
    pub sequence: u64,
    /// The indices of the ranks that wait in it, each with what it has issued.
    pub waiting: BTreeMap<usize, IssuedCall<'a>>,
    /// The indices of the ranks that have not issued it.
    pub behind: BTreeSet<usize>,
    /// Some of the group's ranks are not in the snapshot.
    pub has_unseen_members: bool,
}

/// What one rank has issued as a collective, as far as that is known.
#[derive(Debug)]
pub(super) struct IssuedCall<'a> {
    operation: Option<&'a str>,
    elements: Option<u64>,
}

/// One rank's view of a process group.
struct GroupMember<'a> {
    index: usize,
    group: &'a ProcessGroup,
}

/// The unfinished work in all groups of a rank.
pub(super) fn pending_work(rank: &RankSnapshot) -> impl Iterator<Item = &PendingWork> {
    rank.groups
        .iter()
        .flat_map(|group| group.pending.iter().flatten())
}

/// How long the oldest work of any rank has been unfinished.
pub(super) fn oldest_age(ranks: &[RankSnapshot]) -> Time {
    ranks
        .iter()
        .flat_map(pending_work)
        .filter_map(|work| work.age)
        .max()
        .unwrap_or(0)
}

/// The oldest unfinished collective of each process group.
pub(super) fn pending_collectives(ranks: &[RankSnapshot]) -> Vec<PendingCollective<'_>> {
    let mut by_name_and_backend: BTreeMap<_, Vec<GroupMember>> = BTreeMap::new();
    for (index, rank) in ranks.iter().enumerate() {
        for group in rank.groups.iter().filter(|group| group.name.is_some()) {
            let members = by_name_and_backend
                .entry((&group.name, &group.backend))
                .or_default();
            members.push(GroupMember { index, group });
        }
    }

    let mut collectives = Vec::new();
    for members in by_name_and_backend.values() {
        // A job can give several groups one name. Their sequence numbers cannot be compared.
        if members[0]
            .group
            .size
            .is_some_and(|size| members.len() > size as usize)
        {
            continue;
        }
        if members.iter().any(|member| member.group.counts_transfers) {
            collectives.extend(find_by_pending_work(members));
        } else {
            collectives.extend(find_by_sequence(ranks, members));
        }
    }
    collectives
}

/// A group's oldest unfinished work that is not a transfer.
fn oldest_collective(group: &ProcessGroup) -> Option<&PendingWork> {
    group
        .pending
        .iter()
        .flatten()
        .find(|work| work.sequence.is_some())
}

/// Finds the collective that a group waits in, if its members' sequence numbers cannot be compared.
///
/// That is so in a pipeline, whose stages make different numbers of batches. A member then counts as behind if it has
/// no unfinished collective.
fn find_by_pending_work<'a>(members: &[GroupMember<'a>]) -> Option<PendingCollective<'a>> {
    let running_collective = |group: &'a ProcessGroup| {
        group
            .pending
            .as_ref()?
            .first()
            .filter(|work| work.sequence.is_some())
    };
    let mut collective = members.iter().find_map(|member| {
        let sequence = running_collective(member.group)?.sequence?;
        Some(PendingCollective::new(member.group, sequence, members.len()))
    })?;
    for &GroupMember { index, group } in members {
        if let Some(work) = running_collective(group) {
            let call = IssuedCall {
                operation: work.operation.as_deref(),
                elements: None,
            };
            collective.waiting.insert(index, call);
        } else if group.pending.is_some() && oldest_collective(group).is_none() {
            collective.behind.insert(index);
        }
    }
    Some(collective)
}

/// Finds the collective that a group waits in, by comparing its members' sequence numbers.
fn find_by_sequence<'a>(
    ranks: &[RankSnapshot],
    members: &[GroupMember<'a>],
) -> Option<PendingCollective<'a>> {
    let sequence = oldest_sequence(ranks, members)?;
    let mut collective = PendingCollective::new(members[0].group, sequence, members.len());
    for &GroupMember { index, group } in members {
        if group.issued < sequence {
            collective.behind.insert(index);
        } else if group.pending.is_none() || oldest_collective(group).is_some() {
            collective.waiting.insert(index, IssuedCall::of(group, sequence));
        }
    }
    Some(collective)
}

/// The sequence number of the oldest collective that a group has not finished.
fn oldest_sequence(ranks: &[RankSnapshot], members: &[GroupMember]) -> Option<u64> {
    let tracked = members
        .iter()
        .filter_map(|member| oldest_collective(member.group)?.sequence)
        .min();
    if tracked.is_some() {
        return tracked;
    }
    // If unfinished work is not tracked, a collective is still unfinished if only some members have issued it.
    let issued_by_all = members.iter().map(|member| member.group.issued).min()?;
    let waits_ahead = |&GroupMember { index, group }: &GroupMember| {
        let is_in_collective =
            ranks[index].main_thread().is_waiting() && awaited_transfer(&ranks[index]).is_none();
        group.issued > issued_by_all && group.pending.is_none() && is_in_collective
    };
    members.iter().any(waits_ahead).then(|| issued_by_all + 1)
}

impl<'a> IssuedCall<'a> {
    /// What a rank has issued in `group` under the number `sequence`.
    fn of(group: &'a ProcessGroup, sequence: u64) -> Self {
        let is_last_issued = group.issued == sequence;
        let tracked = oldest_collective(group)
            .filter(|work| work.sequence == Some(sequence))
            .and_then(|work| work.operation.as_deref());
        Self {
            operation: tracked.or(group.last_operation.as_deref().filter(|_| is_last_issued)),
            elements: group.last_elements.filter(|_| is_last_issued),
        }
    }
}

impl<'a> PendingCollective<'a> {
    fn new(group: &'a ProcessGroup, sequence: u64, seen_member_count: usize) -> Self {
        Self {
            group,
            sequence,
            waiting: BTreeMap::new(),
            behind: BTreeSet::new(),
            has_unseen_members: group.size.is_some_and(|size| seen_member_count < size as usize),
        }
    }

    /// How messages name the collective, such as `all_reduce #17 of group 0`.
    pub fn name(&self) -> String {
        let operation = self
            .waiting
            .values()
            .find_map(|call| call.operation)
            .unwrap_or(phrase("collective"));
        tr!(
            "{operation} #{sequence} of {title}",
            operation,
            sequence = self.sequence,
            title = self.group.title()
        )
    }

    /// The waiting ranks by what they have issued, if they have not all issued the same.
    pub fn disagreement(&self) -> Option<RanksByOperation> {
        // Other operations may have a different size on each rank.
        let must_sizes_match = self.waiting.values().all(|call| {
            call.elements.is_some() && matches!(call.operation, Some("all_reduce" | "broadcast"))
        });
        let mut operations = RanksByOperation::new();
        for (&index, call) in &self.waiting {
            let Some(operation) = call.operation else { continue };
            let description = match call.elements {
                Some(elements) if must_sizes_match => {
                    tr!("{operation} of {elements} elements", operation, elements)
                }
                _ => operation.to_owned(),
            };
            operations.entry(description).or_default().insert(index);
        }
        (operations.len() > 1).then_some(operations)
    }

    /// Whether a rank that has not issued this collective waits in `other`.
    fn depends_on(&self, other: &Self) -> bool {
        self.behind.iter().any(|index| other.waiting.contains_key(index))
    }
}

/// The collectives that depend on themselves, directly or through others.
pub(super) fn in_cycles<'c, 'a>(collectives: &'c [PendingCollective<'a>]) -> Vec<&'c PendingCollective<'a>> {
    let reaches_itself = |&start: &usize| {
        let mut reached = BTreeSet::new();
        let mut to_visit = vec![start];
        while let Some(from) = to_visit.pop() {
            for (to, other) in collectives.iter().enumerate() {
                if collectives[from].depends_on(other) && reached.insert(to) {
                    to_visit.push(to);
                }
            }
        }
        reached.contains(&start)
    };
    (0..collectives.len())
        .filter(reaches_itself)
        .map(|index| &collectives[index])
        .collect()
}
