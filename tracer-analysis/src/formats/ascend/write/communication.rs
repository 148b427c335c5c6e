//! The vendor's list of collectives. It has their waits and links too, which MSPTI does not report.

use serde_json::{Map, Value, json};

use super::Row;
use crate::align::CollectiveKind;
use crate::model::{Name, Time, key};

#[derive(Default)]
pub struct Communication(pub Vec<Entry>);

pub struct Entry {
    /// Such as `step10`.
    pub step: Name,
    /// `collective` or `p2p`.
    pub kind: &'static str,
    pub name: Name,
    pub hash: u64,
    pub start_us: f64,
    pub elapsed_ms: f64,
    pub transit_ms: Option<f64>,
}

impl Communication {
    pub fn add(&mut self, step: Option<u64>, rows: &[Row]) {
        let step = Name::from(step.map_or("step".into(), |step| format!("step{step}")));
        let milliseconds = |time: Time| time as f64 / 1e6;
        self.0.extend(rows.iter().filter_map(|row| {
            Some(Entry {
                hash: row.hash?,
                step: step.clone(),
                kind: if CollectiveKind::of(&row.name).involves_all() {
                    "collective"
                } else {
                    "p2p"
                },
                name: row.name.clone(),
                start_us: row.slice.start as f64 / 1e3,
                elapsed_ms: milliseconds(row.slice.duration()),
                transit_ms: row.slice.number(key::TRANSIT).map(milliseconds),
            })
        }));
    }

    pub fn json(&self) -> Value {
        const TIMES: &str = "Communication Time Info";
        const ELAPSED: &str = "Elapse Time(ms)";
        let entry = |times| json!({ TIMES: times, "Communication Bandwidth Info": {} });
        let mut steps = Value::Object(Map::new());
        for it in &self.0 {
            let step = &mut steps[&*it.step];
            if step.is_null() {
                *step =
                    json!({ "p2p": {}, "collective": { "Total Op Info": entry(json!({ ELAPSED: 0.0 })) } });
            }
            let mut times = json!({ "Start Timestamp(us)": it.start_us, ELAPSED: it.elapsed_ms });
            it.transit_ms
                .into_iter()
                .for_each(|transit| times["Transit Time(ms)"] = transit.into());
            let kind = &mut step[it.kind];
            kind[format!("{}@{}", it.name, it.hash)] = entry(times);
            let total = kind["Total Op Info"][TIMES][ELAPSED].as_f64().unwrap_or(0.0) + it.elapsed_ms;
            kind["Total Op Info"] = entry(json!({ ELAPSED: total }));
        }
        steps
    }
}
