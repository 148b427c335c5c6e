//! Reads how many bytes the profiler measured on each link: `communication_matrix.json`, or its table in `analysis.db`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::rank_facts::json_number;
use crate::formats::ascend::names::{group_hash, is_sample};
use crate::formats::content::read_json;
use crate::formats::draft::Draft;
use crate::model::MeasuredLink;

/// The sums of one rank's file. All forms of the file hold the same, so each replaces any that was read before.
#[derive(Default)]
pub struct Links {
    megabytes: BTreeMap<LinkKey, f64>,
    steps: BTreeSet<String>,
}

#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct LinkKey {
    communicator_hash: u64,
    from: u32,
    to: u32,
}

impl LinkKey {
    fn parse(hash: &str, from: &str, to: &str) -> Option<Self> {
        Some(Self {
            communicator_hash: hash.parse().ok()?,
            from: from.parse().ok()?,
            to: to.parse().ok()?,
        })
    }
}

impl Links {
    /// Reads `communication_matrix.json`.
    pub fn read_json(&mut self, path: &Path) -> Result<()> {
        let json = read_json(path)?;
        *self = Self::default();
        for (step, lists) in members(&json) {
            for (name, links) in members(&lists["collective"]).chain(members(&lists["p2p"])) {
                let (operation, hash) = name.split_once('@').unwrap_or_default();
                for (ends, link) in members(links) {
                    let (from, to) = ends.split_once('-').unwrap_or_default();
                    let megabytes = json_number(&link["Transit Size(MB)"]);
                    self.add(step, operation, LinkKey::parse(hash, from, to), megabytes);
                }
            }
        }
        Ok(())
    }

    /// Reads `analysis.db`.
    #[cfg(feature = "sqlite")]
    pub fn read_database(&mut self, path: &Path) -> Result<()> {
        *self = Self::default();
        let columns = "step hccl_op_name group_name src_rank dst_rank transit_size";
        crate::formats::sqlite::Database::open(path)?.visit("CommAnalyzerMatrix", columns, |row| {
            let text = |index| row.text(index).unwrap_or_default();
            let key = LinkKey::parse(&text(2), &text(3), &text(4));
            self.add(&text(0), &text(1), key, row.real(5));
        })
    }

    /// Refuses `analysis.db`.
    #[cfg(not(feature = "sqlite"))]
    pub fn read_database(&mut self, _path: &Path) -> Result<()> {
        Err(crate::formats::ascend::no_sqlite::refusal().into())
    }

    fn add(&mut self, step: &str, operation: &str, key: Option<LinkKey>, megabytes: Option<f64>) {
        if let Some(key) = key
            && let Some(megabytes) = megabytes.filter(|size| *size >= 0.0)
            && !is_sample(operation)
        {
            *self.megabytes.entry(key).or_default() += megabytes;
            self.steps.insert(step.into());
        }
    }

    /// Stores the mean step's links. The draft must already have its groups.
    pub fn store_in(self, draft: &mut Draft) {
        let imported = draft.imported();
        let names: BTreeMap<u64, &String> = imported
            .roles
            .keys()
            .map(|name| (group_hash(name), name))
            .collect();
        let link = |(key, megabytes): (LinkKey, f64)| MeasuredLink {
            communicator: match names.get(&key.communicator_hash) {
                Some(name) => name.to_string(),
                None => format!("group {}", key.communicator_hash),
            },
            from: key.from,
            to: key.to,
            bytes: (1e6 * megabytes / self.steps.len() as f64).round() as u64,
        };
        imported.links = self.megabytes.into_iter().map(link).collect();
    }
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}
