//! Finds each collective's communicator and index, and adds what the vendor's analysis says about its transfer.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use serde_json::Value;

use super::rank_facts::json_number;
use crate::formats::ascend::names::{CollectiveName, group_hash, known_value};
use crate::formats::content::read_json;
use crate::formats::draft::{Draft, DraftSlice};
use crate::model::{Category, Diagnostic, Name, Notice, NoticeKind, Slice, Time, Track, key};

/// A job of one node has too few communicators for two to be likely to share the last digits of their hashes.
const MAX_RANKS_ON_ONE_NODE: u32 = 16;

/// What the vendor's analysis says about each collective, by the collective's name.
#[derive(Default)]
pub struct Transfers(HashMap<String, Transfer>);

#[derive(Default)]
struct Transfer {
    communicator_hash: Option<u64>,
    transit_milliseconds: Option<f64>,
    sdma_gigabytes_per_second: Option<f64>,
}

/// A communicator that the capture's metadata names.
struct NamedCommunicator {
    name: Name,
    hash: u64,
}

impl Transfers {
    /// Reads `communication.json`.
    pub fn read_json(&mut self, path: &Path) -> Result<()> {
        let json = read_json(path)?;
        let steps = json.as_object().into_iter().flat_map(|steps| steps.values());
        let lists = steps.flat_map(|step| [&step["collective"], &step["p2p"]]);
        for (key, entry) in lists.filter_map(Value::as_object).flatten() {
            let Some((name, hash)) = key.split_once('@') else {
                continue;
            };
            let times = &entry["Communication Time Info"];
            let sdma = &entry["Communication Bandwidth Info"]["SDMA"];
            let transfer = Transfer {
                communicator_hash: hash.parse().ok(),
                transit_milliseconds: optional_number(name, times, "Transit Time(ms)")?,
                sdma_gigabytes_per_second: optional_number(name, sdma, "Bandwidth(GB/s)")?,
            };
            self.0.insert(name.into(), transfer);
        }
        Ok(())
    }

    /// Reads `analysis.db`.
    #[cfg(feature = "sqlite")]
    pub fn read_database(&mut self, path: &Path) -> Result<()> {
        let database = crate::formats::sqlite::Database::open(path)?;
        database.visit(
            "CommAnalyzerTime",
            "hccl_op_name group_name transit_time",
            |row| {
                if let Some(name) = row.text(0) {
                    let transfer = Transfer {
                        communicator_hash: row.text(1).and_then(|hash| hash.parse().ok()),
                        transit_milliseconds: row.real(2),
                        ..Transfer::default()
                    };
                    self.0.insert(name, transfer);
                }
            },
        )?;
        database.visit(
            "CommAnalyzerBandwidth",
            "hccl_op_name transport_type bandwidth",
            |row| {
                if row.text(1).as_deref() == Some("SDMA")
                    && let Some(transfer) = row.text(0).and_then(|name| self.0.get_mut(&name))
                {
                    transfer.sdma_gigabytes_per_second = row.real(2);
                }
            },
        )
    }

    /// Refuses `analysis.db`.
    #[cfg(not(feature = "sqlite"))]
    pub fn read_database(&mut self, _path: &Path) -> Result<()> {
        Err(crate::formats::ascend::no_sqlite::refusal().into())
    }
}

impl Transfer {
    /// The vendor writes 0 where it saw no transfer, as for a collective that runs on the vector cores.
    fn add_to(&self, collective: &mut Slice) {
        if let Some(milliseconds) = self.transit_milliseconds.filter(|time| *time > 0.0) {
            let transit = (milliseconds * 1e6) as Time;
            collective.set(key::TRANSIT, transit.min(collective.duration()));
        }
        if let Some(gigabytes) = self.sdma_gigabytes_per_second.filter(|rate| *rate > 0.0) {
            collective.set(key::SDMA_RATE, (gigabytes * 1e3) as i64);
        }
    }
}

/// Gives each collective its communicator, its sequence number and its transfer.
///
/// A communicator goes by its name where a file gives that, else by its hash, else by the hash's last three digits.
pub fn describe_collectives(transfers: &Transfers, draft: &mut Draft) {
    let imported = draft.imported();
    let names: BTreeSet<&String> = imported.roles.keys().chain(imported.members.keys()).collect();
    let named: Vec<NamedCommunicator> = names
        .into_iter()
        .map(|name| NamedCommunicator {
            name: Name::new(name),
            hash: group_hash(name),
        })
        .collect();
    let mut has_guessed = false;
    for DraftSlice { slice, .. } in &mut draft.slices {
        if slice.category != Category::Collective {
            continue;
        }
        let name = slice.name.clone();
        let parsed_name = CollectiveName::parse(&name);
        let transfer = transfers.0.get(name.as_str());
        let hash = transfer.and_then(|transfer| transfer.communicator_hash);
        let digits = parsed_name.map_or("unknown", |name| name.hash_digits);
        let communicator = known_communicator(slice, hash, digits, &named);
        has_guessed |= communicator.is_none();
        let communicator = communicator.unwrap_or_else(|| format!("group {digits}").into());

        slice.track = Track::Communicator(communicator.clone());
        slice.set(key::COMMUNICATOR, communicator);
        if let Some(parsed_name) = parsed_name {
            slice.set(key::SEQUENCE, parsed_name.index);
        }
        if let Some(transfer) = transfer {
            transfer.add_to(slice);
        }
    }
    if has_guessed && draft.rank.rank >= MAX_RANKS_ON_ONE_NODE {
        let text = "communicators are known only by three digits, which two of them may share";
        let notice = Notice::note(NoticeKind::CommunicatorsGuessed, text)
            .with_advice("Profile at Level1, which writes communication.json.");
        draft.notices.push(notice);
    }
}

/// Returns `None` if nothing but `digits` is known, and those are not of exactly one named communicator.
fn known_communicator(
    collective: &Slice,
    hash: Option<u64>,
    digits: &str,
    named: &[NamedCommunicator],
) -> Option<Name> {
    if let Track::Communicator(name) = &collective.track
        && !name.is_empty()
    {
        return Some(name.clone());
    }
    if let Some(hash) = hash {
        return Some(
            match named.iter().find(|communicator| communicator.hash == hash) {
                Some(communicator) => communicator.name.clone(),
                None => format!("group {hash}").into(),
            },
        );
    }
    // A timeline's row has the communicator's name or its hash. Two communicators may share their digits.
    let is_of_row = |communicator: &&NamedCommunicator| {
        let row = collective.text(key::COMMUNICATOR);
        row.is_some_and(|row| *row == communicator.name || row.parse() == Ok(communicator.hash))
    };
    if let Some(communicator) = named.iter().find(is_of_row) {
        return Some(communicator.name.clone());
    }
    let digits: u64 = digits.parse().ok()?;
    let mut matching = named
        .iter()
        .filter(|communicator| communicator.hash % 1000 == digits);
    let first = matching.next()?;
    matching.next().is_none().then(|| first.name.clone())
}

/// Reads a member of a collective's entry. It may be absent, but if it is there it must be a number.
fn optional_number(collective: &str, object: &Value, key: &str) -> Result<Option<f64>> {
    let value = &object[key];
    let is_absent = value.is_null() || value.as_str().is_some_and(|text| known_value(text).is_none());
    let number = json_number(value);
    ensure!(
        is_absent || number.is_some(),
        Diagnostic::new(format!("{collective} has {value} as its {key}"))
            .with_advice("It must be a number, with a decimal point and no unit.")
    );
    Ok(number)
}
