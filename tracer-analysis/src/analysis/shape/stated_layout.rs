//! The layout that a rank's metadata states: the trainer's arguments, and the names of its groups.

use super::groups::Groups;
use super::role::Role;
use crate::analysis::summary::RankSummary;
use crate::model::Layout;

/// One of a rank's groups whose role is known.
struct NamedGroup {
    role: Role,
    size: u32,
}

/// What one rank's metadata says. It is `None` if the metadata contradicts itself.
pub(super) fn stated_layout(groups: &Groups, captured: &RankSummary) -> Option<Layout> {
    let Some(imported) = &captured.rank.imported else {
        return Some(Layout::default());
    };
    let named: Vec<NamedGroup> = imported
        .roles
        .iter()
        .filter_map(|(communicator, role)| {
            Some(NamedGroup {
                role: Role::of(role)?,
                size: groups.members(captured, communicator)?.len() as u32,
            })
        })
        .collect();
    let by_names = layout_of_names(&named, groups.world_size);
    if imported.layout.is_unknown() {
        return by_names;
    }
    // The trainer's own arguments are preferred, because a plugin may reuse a group's name.
    let merged = by_names.and_then(|layout| layout.merged(imported.layout));
    Some(merged.unwrap_or(imported.layout))
}

fn layout_of_names(named: &[NamedGroup], world_size: Option<u32>) -> Option<Layout> {
    // A job that trains one model and generates with another has two sizes for one role.
    let size_of = |role: Role| {
        let with_role = named.iter().filter(|group| group.role == role);
        let mut sizes = with_role.map(|group| group.size);
        let first = sizes.next();
        sizes.all(|size| Some(size) == first).then_some(first)
    };
    let mut layout = Layout {
        tensor: size_of(Role::Tensor)?,
        pipeline: size_of(Role::Pipeline)?,
        data: size_of(Role::Data)?,
        expert: size_of(Role::Expert)?,
        context: size_of(Role::Context)?,
    };
    if let Some(both) = size_of(Role::DataWithContext)? {
        layout.data = layout.data.or_else(|| quotient(both, layout.context?));
        layout.context = layout.context.or_else(|| quotient(both, layout.data?));
    }

    // A mesh has no group for an axis of size 1, so its parts give the degree only if they account for all ranks.
    let without_context = |size| quotient(size, layout.context.unwrap_or(1));
    let shards = size_of(Role::Shards)?.or(size_of(Role::ShardsWithContext)?.and_then(without_context));
    let replicas = size_of(Role::Replicas)?;
    if layout.data.is_none() && shards.or(replicas).is_some() {
        let data = shards.unwrap_or(1).saturating_mul(replicas.unwrap_or(1));
        let is_all = Some(layout.known_product().saturating_mul(data)) == world_size;
        layout.data = (is_all || shards.and(replicas).is_some()).then_some(data);
    }
    if let [Some(_), Some(_), None, Some(_), _] = layout.degrees() {
        layout.data = world_size.and_then(|size| quotient(size, layout.known_product()));
    }
    Some(layout)
}

fn quotient(whole: u32, part: u32) -> Option<u32> {
    whole.checked_div(part).filter(|_| whole.is_multiple_of(part))
}
