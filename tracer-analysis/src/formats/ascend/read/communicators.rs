//! Tells each collective's communicator and index, and adds what the vendor's analysis says of its transfer.

use std::path::Path;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use serde_json::Value;

#[cfg(feature = "sqlite")]
use super::database::Database;
use super::sidecars::number;
use crate::formats::ascend::names::{collective_parts, group_hash, known};
use crate::formats::import::bytes;
use crate::formats::import::draft::Draft;
use crate::model::{Category, Diagnostic, Name, Notice, NoticeKind, Time, Track, key};

/// By the collective's name.
#[derive(Default)]
pub struct Transits(HashMap<String, Transit>);

#[derive(Default)]
struct Transit {
    hash: Option<u64>,
    milliseconds: Option<f64>,
    sdma_gigabytes_a_second: Option<f64>,
}

fn figure(collective: &str, figures: &Value, key: &str) -> Result<Option<f64>> {
    let value = &figures[key];
    let is_absent = value.is_null() || value.as_str().is_some_and(|it| known(it).is_none());
    ensure!(
        is_absent || number(value).is_some(),
        Diagnostic::new(format!("{collective} has {value} as its {key}"))
            .with_advice("It must be a number, with a decimal point and no unit.")
    );
    Ok(number(value))
}

impl Transits {
    pub fn read_json(&mut self, path: &Path) -> Result<()> {
        let json = bytes::json_of(path)?;
        let kinds = json
            .as_object()
            .into_iter()
            .flatten()
            .flat_map(|(_, step)| [&step["collective"], &step["p2p"]]);
        for (name, entry) in kinds.filter_map(|it| it.as_object()).flatten() {
            if let Some((name, hash)) = name.split_once('@') {
                let transit = Transit {
                    hash: hash.parse().ok(),
                    milliseconds: figure(name, &entry["Communication Time Info"], "Transit Time(ms)")?,
                    sdma_gigabytes_a_second: figure(
                        name,
                        &entry["Communication Bandwidth Info"]["SDMA"],
                        "Bandwidth(GB/s)",
                    )?,
                };
                self.0.insert(name.into(), transit);
            }
        }
        Ok(())
    }

    #[cfg(not(feature = "sqlite"))]
    pub fn read_database(&mut self, _path: &Path) -> Result<()> {
        Err(crate::formats::ascend::no_sqlite().into())
    }

    #[cfg(feature = "sqlite")]
    pub fn read_database(&mut self, path: &Path) -> Result<()> {
        let database = Database::open(path)?;
        database.visit("CommAnalyzerTime", "hccl_op_name group_name transit_time", |it| {
            let transit = Transit {
                hash: it.text(1).and_then(|it| it.parse().ok()),
                milliseconds: it.real(2),
                ..Transit::default()
            };
            self.0.extend(it.text(0).map(|name| (name, transit)));
        })?;
        database.visit(
            "CommAnalyzerBandwidth",
            "hccl_op_name transport_type bandwidth",
            |it| {
                if let Some(transit) = it
                    .text(0)
                    .filter(|_| it.text(1).as_deref() == Some("SDMA"))
                    .and_then(|name| self.0.get_mut(&name))
                {
                    transit.sdma_gigabytes_a_second = it.real(2);
                }
            },
        )
    }
}

/// A communicator goes by its name where a file gives that, else by its hash, else by the hash's last three digits.
pub fn identify(transits: &Transits, draft: &mut Draft) {
    let named: Vec<(u64, Name)> = draft
        .imported()
        .roles
        .keys()
        .map(|name| (group_hash(name), Name::new(name)))
        .collect();
    let mut is_guessed = false;
    for slice in draft
        .pieces
        .iter_mut()
        .map(|piece| &mut piece.slice)
        .filter(|it| it.category == Category::Collective)
    {
        let name = slice.name.clone();
        let (parts, transit) = (collective_parts(&name), transits.0.get(&*name));
        let digits = parts.map_or("unknown", |(digits, _)| digits);
        let communicator = match (&slice.track, transit.and_then(|it| it.hash)) {
            (Track::Communicator(name), _) if !name.is_empty() => name.clone(),
            (_, Some(hash)) => named
                .iter()
                .find(|it| it.0 == hash)
                .map_or_else(|| format!("group {hash}").into(), |it| it.1.clone()),
            _ => match named
                .iter()
                .filter(|it| Ok(it.0 % 1000) == digits.parse())
                .collect::<Vec<_>>()[..]
            {
                [(_, name)] => name.clone(),
                _ => {
                    is_guessed = true;
                    format!("group {digits}").into()
                }
            },
        };
        slice.track = Track::Communicator(communicator.clone());
        slice.set(key::COMMUNICATOR, communicator);
        parts
            .into_iter()
            .for_each(|(_, index)| slice.set(key::SEQUENCE, index));
        // The vendor writes 0 where it saw no transfer, as for a collective that runs on the vector cores.
        let measured = |figure: fn(&Transit) -> Option<f64>| transit.and_then(figure).filter(|it| *it > 0.0);
        if let Some(milliseconds) = measured(|it| it.milliseconds) {
            slice.set(key::TRANSIT, ((milliseconds * 1e6) as Time).min(slice.duration()));
        }
        measured(|it| it.sdma_gigabytes_a_second)
            .into_iter()
            .for_each(|it| slice.set(key::SDMA_RATE, (it * 1e3) as i64));
    }
    // A job of one node has too few communicators for two to be likely to share their digits.
    if is_guessed && draft.rank.rank >= 16 {
        let text = "communicators are known only by three digits, which two of them may share";
        draft.notices.push(
            Notice::note(NoticeKind::CommunicatorsGuessed, text)
                .with_advice("Profile at Level1, which writes communication.json."),
        );
    }
}
