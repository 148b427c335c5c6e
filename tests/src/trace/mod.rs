//! A trace as plain slices and arrows, decoded with Perfetto's own schema.

mod decode;
mod processor;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::Time;
use crate::prerequisites::Prerequisite;

#[derive(Debug, Default)]
pub struct Trace {
    /// The title of each rank's group.
    pub titles: Vec<String>,
    pub drawn_pids: Vec<i32>,
    /// In order of their start.
    pub slices: Vec<Slice>,
    pub metadata: BTreeMap<String, Value>,
    /// Of all ranks, by the track's name.
    pub counters: BTreeMap<String, Vec<(Time, f64)>>,
}

#[derive(Clone, Debug, Default)]
pub struct Slice {
    /// Unique in its trace.
    pub id: usize,
    /// Each rank has a packet sequence of its own.
    sequence: u32,
    pub category: String,
    pub name: String,
    pub track: String,
    pub start: Time,
    pub end: Time,
    pub args: BTreeMap<String, Value>,
    /// The slice from which an arrow comes, by its place in [`Trace::slices`].
    cause: Option<usize>,
}

impl Trace {
    /// Also asserts that Google's trace processor loads the file without error, and finds the same in it.
    #[track_caller]
    pub fn load(path: &Path) -> Self {
        let bytes = fs::read(path).expect("the trace can be read");
        let may_be_cut = path.extension().is_some_and(|extension| extension == "partial");
        let trace = decode::decode(if may_be_cut {
            decode::whole_packets(&bytes)
        } else {
            &bytes
        });
        if Prerequisite::TraceProcessor.is_met() {
            processor::assert_agrees(path, &trace);
        }
        trace
    }

    /// In order.
    pub fn ranks(&self) -> Vec<u32> {
        let mut ranks: Vec<u32> = self.sequences().map(|(_, rank)| rank).collect();
        ranks.sort_unstable();
        ranks
    }

    fn sequences(&self) -> impl Iterator<Item = (u32, u32)> {
        self.metadata.iter().filter_map(|(name, rank)| {
            Some((
                name.strip_prefix("npu-trace.rank.")?.parse().unwrap(),
                rank["rank"].as_u64()? as u32,
            ))
        })
    }

    /// The slices of one rank.
    #[track_caller]
    pub fn of_rank(&self, rank: u32) -> Self {
        let (sequence, _) = self
            .sequences()
            .find(|(_, other)| *other == rank)
            .expect("the trace has the rank");
        let own = || {
            self.slices
                .iter()
                .enumerate()
                .filter(|(_, slice)| slice.sequence == sequence)
        };
        let places: BTreeMap<usize, usize> = own().map(|(old, _)| old).zip(0..).collect();
        let slices = own().map(|(_, slice)| Slice {
            cause: slice.cause.map(|old| places[&old]),
            ..slice.clone()
        });
        Self {
            slices: slices.collect(),
            metadata: self.metadata.clone(),
            ..Self::default()
        }
    }

    pub fn in_category(&self, category: &str) -> Vec<&Slice> {
        self.slices
            .iter()
            .filter(|slice| slice.category == category)
            .collect()
    }

    pub fn named(&self, name: &str) -> Vec<&Slice> {
        self.slices.iter().filter(|slice| slice.name == name).collect()
    }

    /// The steps that were recorded from their start to their end.
    pub fn whole_steps(&self) -> Vec<&Slice> {
        self.in_category("step")
            .into_iter()
            .filter(|step| !step.flag("partial"))
            .collect()
    }

    /// The numbers of [`Self::whole_steps`].
    pub fn step_numbers(&self) -> Vec<i64> {
        self.whole_steps()
            .iter()
            .map(|step| step.number("step").expect("a step has a number"))
            .collect()
    }

    pub fn cause_of(&self, slice: &Slice) -> Option<&Slice> {
        slice.cause.map(|index| &self.slices[index])
    }

    /// Each arrow's origin and target.
    pub fn arrows(&self) -> impl Iterator<Item = (&Slice, &Slice)> {
        self.slices
            .iter()
            .filter_map(|slice| Some((self.cause_of(slice)?, slice)))
    }

    /// Whether it has its end-of-capture record, and that names nothing as missing.
    pub fn is_complete(&self) -> bool {
        self.notices()
            .is_some_and(|notices| notices.iter().all(|notice| notice["incomplete"] == false))
    }

    pub fn notice_kinds(&self) -> Vec<&str> {
        self.notices()
            .into_iter()
            .flatten()
            .filter_map(|notice| notice["kind"].as_str())
            .collect()
    }

    fn notices(&self) -> Option<&Vec<Value>> {
        self.metadata.get("npu-trace.end")?["notices"].as_array()
    }
}

impl Slice {
    pub fn duration(&self) -> Time {
        self.end - self.start
    }

    /// Its start as measured, where it is drawn later so that its arrow points forwards.
    pub fn measured_start(&self) -> Time {
        self.start - self.number("shifted_ns").unwrap_or(0)
    }

    pub fn encloses(&self, other: &Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn number(&self, name: &str) -> Option<i64> {
        self.args.get(name)?.as_i64()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.args.get(name)?.as_str()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.args.get(name).is_some_and(|value| value == true)
    }

    /// The id of the thread on whose track it lies.
    pub fn thread(&self) -> Option<u32> {
        self.track
            .strip_prefix("Host ")?
            .split([' ', '(', ')'])
            .find_map(|word| word.parse().ok())
    }

    /// The device and the stream on whose track it lies.
    pub fn stream(&self) -> Option<(u32, u32)> {
        let (device, stream) = self.track.strip_prefix("NPU ")?.split_once(" stream ")?;
        Some((device.parse().ok()?, stream.parse().ok()?))
    }
}
