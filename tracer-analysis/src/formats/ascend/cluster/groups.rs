//! The job's communicators, and the pipeline stages that they show.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use indexmap::IndexMap;
use petgraph::unionfind::UnionFind;
use serde::Serialize;

use super::rank_tables::{OperationId, RankTables};
use crate::formats::ascend::names::group_hash;
use crate::formats::ascend::read::rank_facts::json_ranks;

const COLLECTIVE: &str = "collective";
const P2P: &str = "p2p";

/// All communicators, in the order in which the ranks' tables first have them.
pub struct Groups {
    /// The captured ranks that use each, by whether that is for sends and receives, and by its hash.
    users: IndexMap<(bool, String), BTreeSet<u32>>,
    /// What the ranks' metadata say about each, by its hash.
    described: HashMap<String, Description>,
}

#[derive(Clone, Default)]
struct Description {
    name: String,
    role: String,
    members: BTreeSet<u32>,
}

/// One communicator, as the summary lists it.
#[derive(Serialize)]
pub struct GroupRow {
    #[serde(rename = "type")]
    pub kind: &'static str,
    #[serde(rename = "rank_set")]
    pub members: BTreeSet<u32>,
    #[serde(rename = "group_name")]
    pub hash: String,
    #[serde(rename = "group_id")]
    pub name: String,
    #[serde(rename = "pg_name")]
    pub role: String,
}

/// The content of `communication_group.json`.
#[derive(Serialize)]
pub struct GroupFile<'a> {
    collective: Vec<&'a BTreeSet<u32>>,
    p2p: Vec<&'a BTreeSet<u32>>,
    comm_group_parallel_info: Vec<GroupRow>,
}

impl Groups {
    pub fn of(ranks: &[RankTables]) -> Self {
        let mut users: IndexMap<_, BTreeSet<u32>> = IndexMap::new();
        let mut described = HashMap::default();
        for tables in ranks {
            let of_collectives = tables.collectives.iter().map(|collective| &collective.id);
            for id in of_collectives.chain(tables.links.iter().map(|link| &link.id)) {
                let group = (id.is_p2p, id.group().to_owned());
                users.entry(group).or_default().insert(tables.rank);
            }
            for (name, entry) in tables.metadata["parallel_group_info"]
                .as_object()
                .into_iter()
                .flatten()
            {
                described
                    .entry(group_hash(name).to_string())
                    .or_insert_with(|| Description {
                        name: name.clone(),
                        role: entry["group_name"].as_str().unwrap_or_default().into(),
                        members: json_ranks(&entry["global_ranks"]).into_iter().collect(),
                    });
            }
        }
        users.sort_by_key(|(is_p2p, _), _| *is_p2p);
        Self { users, described }
    }

    /// The captured ranks that use the operation's communicator.
    pub fn users_of(&self, id: &OperationId) -> &BTreeSet<u32> {
        &self.users[&(id.is_p2p, id.group().to_owned())]
    }

    /// The rank at a position of a communicator, if the metadata list its members.
    pub fn member_at(&self, hash: &str, position: u32) -> Option<u32> {
        self.described
            .get(hash)?
            .members
            .iter()
            .nth(position as usize)
            .copied()
    }

    pub fn rows(&self) -> Vec<GroupRow> {
        let row_of = |((is_p2p, hash), users): (&(bool, String), &BTreeSet<u32>)| {
            let Description { name, role, members } = self.described.get(hash).cloned().unwrap_or_default();
            GroupRow {
                kind: if *is_p2p { P2P } else { COLLECTIVE },
                members: if members.is_empty() {
                    users.clone()
                } else {
                    members
                },
                hash: hash.clone(),
                name,
                role,
            }
        };
        self.users.iter().map(row_of).collect()
    }

    pub fn file(&self) -> GroupFile<'_> {
        let users_for = |wants_p2p: bool| {
            let groups = self.users.iter().filter(|((is_p2p, _), _)| *is_p2p == wants_p2p);
            groups.map(|(_, users)| users).collect()
        };
        GroupFile {
            collective: users_for(false),
            p2p: users_for(true),
            comm_group_parallel_info: self.rows(),
        }
    }

    /// The ranks of each stage, in order of their lowest. There is none unless a communicator has the role `pp`.
    ///
    /// A communicator that has at most one rank of each pipeline lies within a stage.
    pub fn stages(&self) -> Vec<BTreeSet<u32>> {
        let rows = self.rows();
        let is_pipeline = |row: &&GroupRow| row.kind == P2P && row.role.to_lowercase().starts_with("pp");
        let pipelines = connected(rows.iter().filter(is_pipeline).map(|row| &row.members).collect());
        if pipelines.is_empty() {
            return Vec::new();
        }
        let is_within_stage = |row: &&GroupRow| {
            row.kind == COLLECTIVE
                && pipelines
                    .iter()
                    .all(|pipeline| pipeline.intersection(&row.members).count() <= 1)
        };
        connected(
            rows.iter()
                .filter(is_within_stage)
                .map(|row| &row.members)
                .collect(),
        )
    }
}

/// Joins the sets that share a rank. The result is in order of the lowest ranks.
fn connected(sets: Vec<&BTreeSet<u32>>) -> Vec<BTreeSet<u32>> {
    let mut joined = UnionFind::new(sets.len());
    let mut first_set_of_rank = HashMap::default();
    for (index, set) in sets.iter().enumerate() {
        for rank in *set {
            joined.union(index, *first_set_of_rank.entry(rank).or_insert(index));
        }
    }
    let mut by_root: BTreeMap<usize, BTreeSet<u32>> = BTreeMap::new();
    for (index, set) in sets.into_iter().enumerate() {
        by_root.entry(joined.find(index)).or_default().extend(set);
    }
    let mut result: Vec<_> = by_root.into_values().collect();
    result.sort();
    result
}

/// The ranks as Python writes a tuple, such as `(0, 1)` or `(0,)`.
pub fn as_tuple(ranks: &BTreeSet<u32>) -> String {
    let ending = if ranks.len() == 1 { "," } else { "" };
    format!("({}{ending})", joined(ranks, ", "))
}

/// The ranks as the database has them, such as `(0,1)`.
pub fn as_cell(ranks: &BTreeSet<u32>) -> String {
    format!("({})", joined(ranks, ","))
}

fn joined(ranks: &BTreeSet<u32>, separator: &str) -> String {
    let numbers: Vec<String> = ranks.iter().map(u32::to_string).collect();
    numbers.join(separator)
}
