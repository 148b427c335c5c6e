//! The vendor's list of collectives. The vendor's own has their waits and links too, which MSPTI does not report.

use serde_json::{Map, Value, json};

use super::work::Work;
use crate::align::CollectiveKind;
use crate::model::{Name, Time, key};

const TIMES_KEY: &str = "Communication Time Info";
const ELAPSED_KEY: &str = "Elapse Time(ms)";
const TOTAL_KEY: &str = "Total Op Info";

/// The collectives of one rank, for `communication.json` or `analysis.db`.
#[derive(Default)]
pub struct CollectiveList {
    pub entries: Vec<CollectiveEntry>,
}

/// One collective, in the vendor's units.
pub struct CollectiveEntry {
    /// Such as `step10`.
    pub step: Name,
    /// `collective` or `p2p`.
    pub kind: &'static str,
    pub name: Name,
    pub group_hash: u64,
    pub start_us: f64,
    pub elapsed_ms: f64,
    pub transit_ms: Option<f64>,
}

impl CollectiveList {
    /// Adds the collectives among a step's work.
    pub fn add(&mut self, step_number: Option<u64>, all_work: &[Work]) {
        let step = Name::from(step_number.map_or("step".into(), |number| format!("step{number}")));
        let milliseconds = |time: Time| time as f64 / 1e6;
        for work in all_work {
            let Some(group_hash) = work.group_hash else {
                continue;
            };
            let involves_all = CollectiveKind::of(&work.name).involves_all();
            self.entries.push(CollectiveEntry {
                step: step.clone(),
                kind: if involves_all { "collective" } else { "p2p" },
                name: work.name.clone(),
                group_hash,
                start_us: work.slice.start as f64 / 1e3,
                elapsed_ms: milliseconds(work.slice.duration()),
                transit_ms: work.slice.number(key::TRANSIT).map(milliseconds),
            });
        }
    }

    /// The content of `communication.json`: the collectives by step and kind, with a total for each kind.
    pub fn to_json(&self) -> Value {
        let mut steps = Map::new();
        for entry in &self.entries {
            let step = steps
                .entry(entry.step.as_str())
                .or_insert_with(|| json!({ "p2p": {}, "collective": { TOTAL_KEY: total_json(0.0) } }));
            let list = &mut step[entry.kind];
            list[entry.key()] = entry.to_json();
            let earlier_ms = list[TOTAL_KEY][TIMES_KEY][ELAPSED_KEY].as_f64().unwrap_or(0.0);
            list[TOTAL_KEY] = total_json(earlier_ms + entry.elapsed_ms);
        }
        steps.into()
    }
}

impl CollectiveEntry {
    pub fn key(&self) -> String {
        format!("{}@{}", self.name, self.group_hash)
    }

    pub fn to_json(&self) -> Value {
        let mut times = json!({ "Start Timestamp(us)": self.start_us, ELAPSED_KEY: self.elapsed_ms });
        if let Some(transit_ms) = self.transit_ms {
            times["Transit Time(ms)"] = transit_ms.into();
        }
        entry_json(times)
    }
}

fn total_json(elapsed_ms: f64) -> Value {
    entry_json(json!({ ELAPSED_KEY: elapsed_ms }))
}

fn entry_json(times: Value) -> Value {
    json!({ TIMES_KEY: times, "Communication Bandwidth Info": {} })
}
