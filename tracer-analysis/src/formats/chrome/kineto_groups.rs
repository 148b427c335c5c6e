//! Reads what `torch.profiler` says about the rank and its process groups.

use serde_json::Value;

use super::parser::parse_number;
use crate::formats::draft::{Draft, DraftGroup, position_among};

/// torch's description of a group that the job gave none.
const NO_DESCRIPTION: &str = "undefined";
/// A list is completed only while the rank's groups have fewer members than this in all, whatever sizes a file claims.
const MAX_MEMBERS: usize = 1 << 20;

/// A process group in `distributedInfo`, or in the arguments of a kernel.
pub struct KinetoGroup<'a> {
    pub name: &'a str,
    pub description: &'a str,
    /// A list such as `[0, 8, 16]`. Over 30 ranks are shortened to `[0, 8, ...]` or `[0, 8, ..., 504]`.
    pub ranks: &'a str,
    pub size: Option<u32>,
}

/// The name on the tracks of the group that torch calls `name`.
pub fn communicator_name(name: &str) -> String {
    format!("group {name}")
}

/// Takes in the file's `distributedInfo`.
pub fn store_distributed_info(info: &Value, draft: &mut Draft) {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let integer = |value: &Value| parse_number(&text(value));
    draft.set_rank(integer(&info["rank"]));
    draft.rank.world_size = integer(&info["world_size"]);
    for config in info["pg_config"].as_array().into_iter().flatten() {
        if !config["pg_name"].is_null() {
            let group = KinetoGroup {
                name: &text(&config["pg_name"]),
                description: config["pg_desc"].as_str().unwrap_or_default(),
                ranks: &text(&config["ranks"]),
                size: integer(&config["pg_size"]),
            };
            group.store_in(draft);
        }
    }
}

impl KinetoGroup<'_> {
    /// Adds what the draft does not yet know about the group. A group without the draft's rank is left out.
    pub fn store_in(&self, draft: &mut Draft) {
        let communicator = communicator_name(self.name);
        let world_size = draft.rank.world_size;
        let own_rank = (!draft.rank.is_rank_inferred).then_some(draft.rank.rank);
        let imported = draft.imported();
        let room = MAX_MEMBERS.saturating_sub(imported.members.values().map(Vec::len).sum());
        let known_members = imported.members.get(&communicator).cloned();
        let members = known_members.or_else(|| self.members(world_size, room));
        let own_position = members
            .as_ref()
            .zip(own_rank)
            .map(|(members, rank)| position_among(members, rank));
        if own_position == Some(None) {
            return;
        }
        let role = match self.description {
            "" | NO_DESCRIPTION => imported.roles.get(&communicator).cloned().unwrap_or_default(),
            description => description.into(),
        };
        let group = DraftGroup {
            communicator: &communicator,
            role: &role,
            members: members.unwrap_or_default(),
            own_position: own_position.flatten(),
        };
        group.store_in(draft);
    }

    /// Returns `None` unless all members are known. A shortened list is completed if its ranks are evenly spaced.
    fn members(&self, world_size: Option<u32>, room: usize) -> Option<Vec<u32>> {
        let list = self.ranks.trim_matches(['[', ']', ' ']);
        let Some((head, tail)) = list.split_once("...") else {
            // Some versions of torch list nobody for a group of all ranks.
            let size_of_all = self.size.filter(|size| Some(*size) == world_size);
            return parse_ranks(list)
                .filter(|ranks| !ranks.is_empty())
                .or_else(|| evenly_spaced(0, 1, size_of_all?, room));
        };
        let head = parse_ranks(head)?;
        let tail = parse_ranks(tail)?;
        let first = *head.first()?;
        let stride = head.get(1)?.checked_sub(first)?;
        let size_by_last = || (tail.last()?.checked_sub(first)?.checked_div(stride)?).checked_add(1);
        let members = evenly_spaced(first, stride, self.size.or_else(size_by_last)?, room)?;
        let is_in_job = world_size.is_none_or(|size| members.last() < Some(&size));
        (stride > 0 && is_in_job && members.starts_with(&head) && members.ends_with(&tail)).then_some(members)
    }
}

fn parse_ranks(list: &str) -> Option<Vec<u32>> {
    let words = list.split(',').map(str::trim).filter(|word| !word.is_empty());
    words.map(|word| parse_number(word.trim_matches('"'))).collect()
}

fn evenly_spaced(first: u32, stride: u32, size: u32, room: usize) -> Option<Vec<u32>> {
    if size as usize > room {
        return None;
    }
    (0..size)
        .map(|index| first.checked_add(index.checked_mul(stride)?))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(ranks: &str, size: Option<u32>) -> Option<Vec<u32>> {
        let group = KinetoGroup {
            name: "1",
            description: "",
            ranks,
            size,
        };
        group.members(Some(16), MAX_MEMBERS)
    }

    #[test]
    fn a_shortened_list_is_completed_only_where_that_is_safe() {
        assert_eq!(members("[1, 5]", None), Some(vec![1, 5]));
        assert_eq!(members(r#"[1.0,"5"]"#, None), Some(vec![1, 5]));
        assert_eq!(members("[1, 5, ...]", Some(4)), Some(vec![1, 5, 9, 13]));
        assert_eq!(members("[1, 5, ..., 13]", None), Some(vec![1, 5, 9, 13]));
        assert_eq!(members("[]", Some(16)), Some((0..16).collect()));
        for (ranks, size) in [
            ("[1, 5, ...]", None),
            ("[1, 5, ...]", Some(5)),
            ("[0, 1, 4, ...]", Some(4)),
            ("[0, 1, ..., 13]", Some(4)),
            ("[0, 0, ...]", Some(4)),
            ("[0, 1, ...]", Some(u32::MAX)),
            ("[]", Some(4)),
            ("null", None),
        ] {
            assert_eq!(members(ranks, size), None, "{ranks} of {size:?}");
        }
    }
}
