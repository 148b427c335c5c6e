//! Finds which ranks are peers, which means that they do the same work. The stages of a pipeline do not.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::analysis::summary::RankSummary;
use crate::model::Name;

/// A rank is slow only if it costs its peers more than this share of a step.
pub(super) const MIN_SLOW_SHARE: f64 = 0.05;
/// A slow rank is compared with at most this many peers, which is enough for a median.
pub(super) const MAX_PEERS: usize = 31;

/// What the ranks of one group have in common. Ranks that neither send nor receive all have the default.
#[derive(Default, Eq, Ord, PartialEq, PartialOrd)]
struct GroupKey<'a> {
    stage: Option<u32>,
    /// For each communicator in which the rank sends or receives, how many earlier ranks do so too.
    positions: Vec<usize>,
    /// The operations of its first whole step.
    operations: Option<&'a [Name]>,
}

/// The indices of the ranks of each peer group.
///
/// If the capture names no stages, ranks that send and receive are peers if they have the same collectives in the same
/// order, and the same position among the ranks that they send to.
pub(super) fn peer_groups(ranks: &[RankSummary]) -> Vec<Vec<usize>> {
    let stage_of = |captured: &RankSummary| captured.rank.imported.as_ref()?.stage;
    let has_stages = ranks.iter().all(|rank| stage_of(rank).is_some());
    let mut member_counts: HashMap<&Name, usize> = HashMap::default();
    let mut groups: BTreeMap<GroupKey, Vec<usize>> = BTreeMap::new();
    for (index, rank) in ranks.iter().enumerate() {
        let mut key = GroupKey::default();
        if has_stages {
            key.stage = stage_of(rank);
        } else {
            for communicator in transfer_communicators(rank) {
                let count = member_counts.entry(communicator).or_default();
                key.positions.push(*count);
                *count += 1;
            }
            if !key.positions.is_empty() {
                key.operations = rank.summary.collective_records.first_step_operations.as_deref();
            }
        }
        groups.entry(key).or_default().push(index);
    }
    groups.into_values().collect()
}

/// The communicators in which a rank sends or receives, in order of first use.
fn transfer_communicators(rank: &RankSummary) -> Vec<&Name> {
    let mut names = Vec::new();
    for record in &rank.summary.collective_records.kept {
        if !record.kind.involves_all() && !names.contains(&&record.communicator) {
            names.push(&record.communicator);
        }
    }
    names
}

/// The number of ranks in the job, if it is known to have more than were captured.
pub(in crate::analysis) fn larger_world_size(ranks: &[RankSummary]) -> Option<u32> {
    let min_size = |RankSummary { rank, .. }: &RankSummary| {
        rank.world_size.unwrap_or(0).max(rank.rank.saturating_add(1))
    };
    ranks
        .iter()
        .map(min_size)
        .max()
        .filter(|&size| size as usize > ranks.len())
}
