//! The layout that a rank's traffic shows, where nothing names its groups.

use std::collections::BTreeSet;

use super::group_use::{GroupUse, Use, group_uses};
use super::groups::Groups;
use crate::align::CollectiveKind;
use crate::analysis::summary::RankSummary;
use crate::model::Layout;

/// The pipeline's stages, as the replay found them.
#[derive(Clone, Copy)]
pub(super) struct Stages<'a> {
    /// The stage of each captured rank.
    by_index: &'a [Option<u32>],
    count: Option<u32>,
}

/// The uses of one rank's groups that lie within its stage.
struct StageGroups<'a> {
    groups: &'a Groups<'a>,
    captured: &'a RankSummary,
    uses: Vec<GroupUse<'a>>,
}

/// What the traffic of the rank with this index shows. It is `None` if the traffic contradicts the stages.
pub(super) fn inferred_layout(groups: &Groups, index: usize, stages: Stages) -> Option<Layout> {
    let captured = &groups.ranks[index];
    let own_stage = stages.by_index[index];
    let spans_stages = |group: &GroupUse| {
        let users = groups.users(group.communicator).iter();
        let mut their_stages = users.filter_map(|rank| stages.by_index[groups.index_of(*rank)?]);
        own_stage.is_some_and(|own| their_stages.any(|stage| stage != own))
    };
    let mut uses = group_uses(captured);
    if uses.iter().any(|group| group.is_sharding && spans_stages(group)) {
        return None;
    }
    // The first and the last stage reduce their shared embedding, and all stages reduce the gradients' norm.
    uses.retain(|group| {
        let members = groups.members(captured, group.communicator);
        members.is_none_or(|members| members.len() > 1) && !spans_stages(group)
    });

    let in_stage = StageGroups {
        groups,
        captured,
        uses,
    };
    let mut layout = Layout {
        tensor: in_stage.common_size(Use::Tensor),
        pipeline: stages.count,
        expert: in_stage.common_size(Use::Expert),
        ..Layout::default()
    };
    if let Some(reducing) = in_stage.reducing_groups(own_stage.is_some()) {
        in_stage.set_data_and_context(&reducing, &mut layout);
    }
    Some(layout)
}

impl<'a> Stages<'a> {
    /// Without the job's size, the capture may lack the last stages. Its own last stage then has two neighbours, and so
    /// more sends and receives than the first.
    pub fn new(groups: &Groups, by_index: &'a [Option<u32>], count: Option<u32>) -> Self {
        let transfers_of = |stage: Option<u32>| {
            let index = by_index.iter().position(|own| *own == stage)?;
            Some(transfers_per_step(&groups.ranks[index]))
        };
        let last = by_index.iter().copied().max().flatten();
        let ends = transfers_of(Some(0)).zip(transfers_of(last));
        let has_last_stage =
            groups.world_size.is_some() || ends.is_some_and(|(first, last)| last <= first + 1.0);
        Self {
            by_index,
            count: count.filter(|_| has_last_stage),
        }
    }
}

fn transfers_per_step(RankSummary { summary, .. }: &RankSummary) -> f64 {
    let totals = summary.collective_records.totals.iter();
    let transfers = totals.filter(|(key, _)| !CollectiveKind::of(&key.operation).involves_all());
    let count: u64 = transfers.map(|(_, total)| total.calls.count).sum();
    (count as f64 * summary.per_step_factor()).round()
}

impl<'a> StageGroups<'a> {
    fn with_use(&self, purpose: Use) -> impl Iterator<Item = &GroupUse<'a>> {
        self.uses.iter().filter(move |group| group.purpose == purpose)
    }

    fn has(&self, purpose: Use) -> bool {
        self.with_use(purpose).next().is_some()
    }

    fn members(&self, group: &GroupUse) -> Option<&'a [u32]> {
        self.groups.members(self.captured, group.communicator)
    }

    /// The size of the groups with this use, if all whose members are known have the same.
    fn common_size(&self, purpose: Use) -> Option<u32> {
        let mut sizes = self
            .with_use(purpose)
            .filter_map(|group| Some(self.members(group)?.len() as u32));
        let first = sizes.next()?;
        sizes.all(|size| size == first).then_some(first)
    }

    /// The members of the groups that reduce gradients, with the smallest first. It is `None` if any is in doubt.
    fn reducing_groups(&self, has_stage: bool) -> Option<Vec<&'a [u32]>> {
        if self.has(Use::Unexplained) {
            return None;
        }
        let tensor_groups = self.with_use(Use::Tensor).map(|group| self.members(group));
        let tensor_groups: Vec<&[u32]> = tensor_groups.collect::<Option<_>>()?;
        let mut certain = Vec::new();
        let mut doubtful = Vec::new();
        for group in self.with_use(Use::Gradients) {
            let members = self.members(group)?;
            // A member that was not captured may be of another stage.
            if has_stage && self.groups.users(group.communicator).len() < members.len() {
                return None;
            }
            if tensor_groups.iter().any(|tensor| overlap(tensor, members)) {
                continue;
            }
            // A tensor group can hide in kernels, and its loss would then look like gradients.
            if group.may_be_scalar && tensor_groups.is_empty() {
                doubtful.push(members);
            } else {
                certain.push(members);
            }
        }
        certain.sort_by_key(|members| members.len());
        certain.dedup();
        let is_explained = |members: &&[u32]| certain.iter().any(|other| overlap(other, members));
        doubtful.iter().all(is_explained).then_some(certain)
    }

    /// Gradients are reduced over the ranks of both data and context parallelism.
    fn set_data_and_context(&self, reducing: &[&[u32]], layout: &mut Layout) {
        let has_experts = self.has(Use::Expert);
        let widest = match *reducing {
            [only] => only,
            // The experts' gradients are reduced over fewer ranks than the others.
            [smaller, larger] if has_experts && overlap(smaller, larger) => larger,
            // HSDP reduces in two groups that cross.
            [smaller, larger] if !has_experts && !overlap(smaller, larger) && !self.has(Use::Transfers) => {
                layout.data = u32::try_from(smaller.len() * larger.len()).ok();
                return;
            }
            _ => return,
        };
        if !self.has(Use::Transfers) {
            layout.data = Some(widest.len() as u32);
        } else if let Some(ring_size) = self
            .ring_size(widest)
            .filter(|size| widest.len().is_multiple_of(*size))
        {
            layout.context = Some(ring_size as u32);
            layout.data = Some((widest.len() / ring_size) as u32);
        }
    }

    /// How many of the `reducing` ranks this rank reaches by sends and receives. It is `None` if it also sends to others.
    ///
    /// torch gives each pair in a ring a communicator of its own, so the ring is followed from rank to rank.
    fn ring_size(&self, reducing: &[u32]) -> Option<usize> {
        let is_inside = |members: &[u32]| members.iter().all(|rank| reducing.contains(rank));
        let mut own_groups = self.with_use(Use::Transfers).map(|group| self.members(group));
        if !own_groups.all(|members| members.is_some_and(is_inside)) {
            return None;
        }
        let mut ring = BTreeSet::from([self.captured.rank.rank]);
        let mut unvisited = vec![self.captured.rank.rank];
        while let Some(rank) = unvisited.pop() {
            let captured = &self.groups.ranks[self.groups.index_of(rank)?];
            for group in group_uses(captured)
                .iter()
                .filter(|group| group.purpose == Use::Transfers)
            {
                let members = self.groups.members(captured, group.communicator)?;
                if is_inside(members) {
                    unvisited.extend(members.iter().filter(|member| ring.insert(**member)));
                }
            }
        }
        Some(ring.len())
    }
}

/// Whether two of a rank's groups have another rank in common.
fn overlap(one: &[u32], other: &[u32]) -> bool {
    one.iter().filter(|rank| other.contains(rank)).nth(1).is_some()
}
