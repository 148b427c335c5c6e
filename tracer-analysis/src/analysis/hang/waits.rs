//! Who waits for whom, by the ranks' process groups.
//!
//! The host runs ahead of the device, so a rank's stack shows only the wait that it has got to. What it waits for is
//! the oldest unfinished collective of each group, and that waits for the members that have not issued it.

use std::collections::{BTreeMap, BTreeSet};

use super::transfers;
use crate::model::Time;
use crate::model::process_group::{PendingWork, ProcessGroup};
use crate::model::snapshot::RankSnapshot;

/// A collective that some ranks wait in. Ranks are places among the sights.
#[derive(Debug)]
pub struct PendingCollective<'a> {
    pub group: &'a ProcessGroup,
    pub sequence: u64,
    /// By what they take it to be.
    pub waiting: BTreeMap<usize, Shape<'a>>,
    pub behind: BTreeSet<usize>,
    /// Some of the group's ranks are not among the sights.
    pub has_unseen: bool,
}

/// The operation, and its number of elements.
pub type Shape<'a> = (Option<&'a str>, Option<u64>);

pub fn pending(sight: &RankSnapshot) -> impl Iterator<Item = &PendingWork> {
    sight
        .groups
        .iter()
        .flat_map(|group| group.pending.iter().flatten())
}

/// How long the oldest collective of any rank has been unfinished.
pub fn longest(sights: &[RankSnapshot]) -> Time {
    sights
        .iter()
        .flat_map(pending)
        .filter_map(|it| it.age)
        .max()
        .unwrap_or(0)
}

pub fn meetings(sights: &[RankSnapshot]) -> Vec<PendingCollective<'_>> {
    let mut groups: BTreeMap<_, Vec<(usize, &ProcessGroup)>> = BTreeMap::new();
    for (place, sight) in sights.iter().enumerate() {
        for group in sight.groups.iter().filter(|it| it.name.is_some()) {
            groups
                .entry((&group.name, &group.backend))
                .or_default()
                .push((place, group));
        }
    }
    // A job can give several groups one name, and then their numbers say nothing of each other.
    let is_one = |members: &Vec<(usize, &ProcessGroup)>| {
        members[0]
            .1
            .size
            .is_none_or(|size| members.len() <= size as usize)
    };
    groups
        .into_values()
        .filter(is_one)
        .filter_map(|members| meeting(sights, &members))
        .collect()
}

fn oldest(group: &ProcessGroup) -> Option<&PendingWork> {
    group.pending.iter().flatten().find(|it| it.sequence.is_some())
}

/// The stages of a pipeline make different numbers of batches, so their counts say nothing of each other.
/// A member has not issued the collective that others wait in if it has none unfinished.
fn meeting_without_counts<'a>(members: &[(usize, &'a ProcessGroup)]) -> Option<PendingCollective<'a>> {
    let current =
        |group: &'a ProcessGroup| group.pending.as_ref()?.first().filter(|it| it.sequence.is_some());
    let (group, first) = members
        .iter()
        .find_map(|(_, group)| Some((*group, current(group)?)))?;
    let shape = |(place, group): &(usize, &'a ProcessGroup)| {
        Some((*place, (current(group)?.operation.as_deref(), None)))
    };
    let is_behind = |(_, group): &&(usize, &ProcessGroup)| group.pending.is_some() && oldest(group).is_none();
    Some(PendingCollective {
        group,
        sequence: first.sequence?,
        waiting: members.iter().filter_map(shape).collect(),
        behind: members.iter().filter(is_behind).map(|it| it.0).collect(),
        has_unseen: group.size.is_some_and(|size| members.len() < size as usize),
    })
}

fn meeting<'a>(
    sights: &[RankSnapshot],
    members: &[(usize, &'a ProcessGroup)],
) -> Option<PendingCollective<'a>> {
    if members.iter().any(|(_, it)| it.counts_transfers) {
        return meeting_without_counts(members);
    }
    let least = members.iter().map(|(_, it)| it.issued).min()?;
    let stated = members.iter().filter_map(|(_, it)| oldest(it)?.sequence).min();
    // Where nothing says what is unfinished, it is at least what some have issued and others have not.
    let is_ahead = |(place, it): &(usize, &ProcessGroup)| {
        let is_in_collective =
            sights[*place].lead().is_waiting() && transfers::awaited(&sights[*place]).is_none();
        it.issued > least && it.pending.is_none() && is_in_collective
    };
    let sequence = stated.or(members.iter().any(is_ahead).then_some(least + 1))?;
    let shape = |group: &'a ProcessGroup| {
        let is_last = group.issued == sequence;
        let own = oldest(group)
            .filter(|it| it.sequence == Some(sequence))
            .and_then(|it| it.operation.as_deref());
        (
            own.or(group.last_operation.as_deref().filter(|_| is_last)),
            group.last_elements.filter(|_| is_last),
        )
    };
    let (behind, entered): (Vec<&(usize, &ProcessGroup)>, _) =
        members.iter().partition(|(_, it)| it.issued < sequence);
    let is_in_it = |group: &'a ProcessGroup| group.pending.is_none() || oldest(group).is_some();
    Some(PendingCollective {
        group: members[0].1,
        sequence,
        waiting: entered
            .into_iter()
            .filter(|it| is_in_it(it.1))
            .map(|(place, it)| (*place, shape(it)))
            .collect(),
        behind: behind.into_iter().map(|it| it.0).collect(),
        has_unseen: members[0]
            .1
            .size
            .is_some_and(|size| members.len() < size as usize),
    })
}

impl PendingCollective<'_> {
    /// Such as `all_reduce #17 of group 0`.
    pub fn name(&self) -> String {
        let operation = self.waiting.values().find_map(|it| it.0).unwrap_or("collective");
        format!("{operation} #{} of {}", self.sequence, self.group.title())
    }

    /// Its ranks by what they issued, if they differ. Some operations may differ in size from rank to rank.
    pub fn disagreement(&self) -> Option<BTreeMap<String, BTreeSet<usize>>> {
        let has_sizes = self
            .waiting
            .values()
            .all(|it| it.1.is_some() && matches!(it.0, Some("all_reduce" | "broadcast")));
        let mut camps: BTreeMap<String, BTreeSet<usize>> = BTreeMap::new();
        for (place, (operation, elements)) in &self.waiting {
            let size = elements
                .filter(|_| has_sizes)
                .map(|it| format!(" of {it} elements"))
                .unwrap_or_default();
            operation
                .iter()
                .for_each(|it| _ = camps.entry(format!("{it}{size}")).or_default().insert(*place));
        }
        Some(camps).filter(|it| it.len() > 1)
    }
}

/// The meetings that, through the ranks that are behind in them, wait for themselves.
pub fn cycle<'m, 'a>(meetings: &'m [PendingCollective<'a>]) -> Vec<&'m PendingCollective<'a>> {
    let next = |from: usize| {
        (0..meetings.len()).filter(move |to| {
            meetings[from]
                .behind
                .iter()
                .any(|it| meetings[*to].waiting.contains_key(it))
        })
    };
    let returns = |start: &usize| {
        let (mut reached, mut queue) = (BTreeSet::new(), vec![*start]);
        while let Some(from) = queue.pop() {
            queue.extend(next(from).filter(|to| reached.insert(*to)));
        }
        reached.contains(start)
    };
    (0..meetings.len())
        .filter(returns)
        .map(|it| &meetings[it])
        .collect()
}
