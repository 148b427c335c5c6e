//! What a capture says about the process groups of its rank: their members and roles, and what follows from those.

use super::builder::Draft;
use super::slice::DraftSlice;
use crate::align::CollectiveKind;
use crate::model::{Category, Track, key};

/// What torch_npu, Megatron and a device mesh call the group that has one rank of each pipeline stage.
const PIPELINE_ROLES: [&str; 3] = ["pp", "PIPELINE_MODEL_PARALLEL_GROUP", "mesh_pp"];
/// What torch_npu and torch call the group of all ranks.
const DEFAULT_ROLES: [&str; 2] = ["default_group", "default_pg"];

/// A process group, as one rank's capture describes it.
pub struct DraftGroup<'a> {
    /// The communicator's name, as the tracks have it.
    pub communicator: &'a str,
    /// What the job uses the group for. It is empty if the job did not say.
    pub role: &'a str,
    /// The global ranks in the group's own order. It is empty if they are not all known.
    pub members: Vec<u32>,
    /// The position of the capture's rank among the members.
    pub own_position: Option<u32>,
}

impl DraftGroup<'_> {
    /// Notes the group in the draft, with the pipeline stage or the size of the job if the group gives it.
    pub fn store_in(self, draft: &mut Draft) {
        if DEFAULT_ROLES.contains(&self.role) && !self.members.is_empty() {
            draft.rank.world_size.get_or_insert(self.members.len() as u32);
        }
        let imported = draft.imported();
        if PIPELINE_ROLES.contains(&self.role) {
            imported.stage = self.own_position.or(imported.stage);
        }
        // A group whose members are not known stays among the roles, so that its name is known.
        if !self.role.is_empty() || self.members.is_empty() {
            imported.roles.insert(self.communicator.into(), self.role.into());
        }
        if !self.members.is_empty() {
            imported.members.insert(self.communicator.into(), self.members);
        }
    }
}

/// The number that a group gives to one of its members.
pub fn position_among(members: &[u32], rank: u32) -> Option<u32> {
    let position = members.iter().position(|member| *member == rank)?;
    Some(position as u32)
}

/// Gives each send and receive its own number in the group, and its peer if the group has only one other member.
pub fn describe_transfers(draft: &mut Draft) {
    let Some(imported) = draft
        .rank
        .imported
        .as_ref()
        .filter(|_| !draft.rank.is_rank_inferred)
    else {
        return;
    };
    for DraftSlice { slice, .. } in &mut draft.slices {
        if slice.category == Category::Collective
            && let Track::Communicator(communicator) = &slice.track
            && let Some(members) = imported.members.get(communicator.as_str())
            && CollectiveKind::of(slice.operation()).has_one_peer()
            && let Some(position) = position_among(members, draft.rank.rank)
        {
            slice.set(key::RANK_IN_GROUP, position);
            if members.len() == 2 {
                slice.set(key::PEER, 1 - position);
            }
        }
    }
}
