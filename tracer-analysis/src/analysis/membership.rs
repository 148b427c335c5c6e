//! Which of a job's ranks are in the capture.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::summary::RankSummary;
use crate::model::Name;

/// What is known about the ranks that a capture lacks.
pub(super) struct Membership<'a> {
    captured: BTreeSet<u32>,
    /// The members of each communicator, where the capture's metadata has them.
    members: HashMap<&'a str, &'a [u32]>,
    /// The number of ranks in the job, if it is known to have more than were captured.
    pub larger_world_size: Option<u32>,
    /// The capture says how many ranks the job has.
    pub knows_world_size: bool,
}

impl<'a> Membership<'a> {
    /// `ranks` are those that count as captured, and the job has at least `min_size`.
    pub fn of(ranks: &[&'a RankSummary], min_size: usize) -> Self {
        let mut members = HashMap::default();
        for imported in ranks
            .iter()
            .filter_map(|captured| captured.rank.imported.as_ref())
        {
            for (communicator, list) in &imported.members {
                members.insert(communicator.as_str(), &list[..]);
            }
        }
        let sizes = ranks.iter().map(|captured| {
            let rank = &captured.rank;
            rank.world_size.unwrap_or(0).max(rank.rank.saturating_add(1))
        });
        let sizes_by_members = members
            .values()
            .filter_map(|list| Some(list.iter().max()?.saturating_add(1)));
        Self {
            captured: ranks.iter().map(|captured| captured.rank.rank).collect(),
            larger_world_size: sizes
                .chain(sizes_by_members)
                .chain([min_size as u32])
                .max()
                .filter(|&size| size as usize > ranks.len()),
            knows_world_size: ranks.iter().all(|captured| captured.rank.world_size.is_some()),
            members,
        }
    }

    /// The members of a communicator in its own order, if the metadata has them.
    pub fn members(&self, communicator: &Name) -> Option<&'a [u32]> {
        self.members.get(communicator.as_str()).copied()
    }

    /// The members of a communicator that are known to be missing from the capture.
    pub fn absent_members(&self, communicator: &Name) -> impl Iterator<Item = u32> {
        let members = self.members(communicator).unwrap_or_default().iter();
        members.copied().filter(|rank| !self.captured.contains(rank))
    }

    /// Whether nothing suggests that the capture lacks a member of a communicator.
    pub fn has_all_members(&self, communicator: &Name) -> bool {
        self.larger_world_size.is_none()
            || (self.members(communicator).is_some() && self.absent_members(communicator).next().is_none())
    }
}
