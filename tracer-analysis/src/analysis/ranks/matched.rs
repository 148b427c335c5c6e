//! Joins the ranks' records of each collective.

use foldhash::HashMap;

use crate::align::{CollectiveId, CollectiveKind};
use crate::analysis::statistics::share;
use crate::analysis::summary::{CollectiveRecord, RankSummary};
use crate::model::Name;

/// One collective, with the record of each captured member. A record that cannot be matched is one on its own.
pub(in crate::analysis) struct MatchedCollective<'a> {
    /// The members, by rising time in the collective. There is at least one.
    pub members: Vec<MemberRecord<'a>>,
}

/// One rank's record of a collective.
#[derive(Clone, Copy)]
pub(in crate::analysis) struct MemberRecord<'a> {
    pub rank_index: usize,
    pub record: &'a CollectiveRecord,
}

#[derive(Eq, Hash, PartialEq)]
struct MatchKey<'a> {
    communicator: &'a Name,
    operation: &'a Name,
    id: CollectiveId,
}

impl MatchedCollective<'_> {
    /// The record of the member that spent the least time in the collective, which is the one that arrived last.
    pub fn shortest(&self) -> &CollectiveRecord {
        self.members[0].record
    }

    /// Whether more than one member was captured.
    pub fn is_shared(&self) -> bool {
        self.members.len() > 1
    }
}

/// All kept collectives of all ranks. Only those whose members finish together are matched.
pub(super) fn match_collectives(ranks: &[RankSummary]) -> Vec<MatchedCollective<'_>> {
    let mut collectives: Vec<MatchedCollective> = Vec::new();
    let mut indices: HashMap<MatchKey, usize> = HashMap::default();
    for (rank_index, RankSummary { rank, summary }) in ranks.iter().enumerate() {
        for record in &summary.collective_records.kept {
            // A position in a step means nothing to other ranks unless the steps are aligned.
            let is_comparable =
                |id: &CollectiveId| !rank.has_own_steps || matches!(id, CollectiveId::Sequence { .. });
            let index = match record.id {
                Some(id) if record.kind == CollectiveKind::Mutual && is_comparable(&id) => {
                    let key = MatchKey {
                        communicator: &record.communicator,
                        operation: &record.operation,
                        id,
                    };
                    *indices.entry(key).or_insert(collectives.len())
                }
                _ => collectives.len(),
            };
            if index == collectives.len() {
                collectives.push(MatchedCollective { members: Vec::new() });
            }
            collectives[index]
                .members
                .push(MemberRecord { rank_index, record });
        }
    }
    for collective in &mut collectives {
        collective
            .members
            .sort_by_key(|member| (member.record.duration, member.rank_index));
    }
    collectives
}

/// The factor that turns a sum over a rank's kept collectives into a value for its mean step.
pub(super) fn kept_per_step_factor(RankSummary { summary, .. }: &RankSummary) -> f64 {
    let kept_steps = &summary.steps[..summary.collective_records.kept_step_count];
    let kept_time = kept_steps.iter().map(|step| step.duration).sum();
    summary.mean().map_or(0.0, |step| share(step.duration, kept_time))
}
