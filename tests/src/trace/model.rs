//! A decoded trace, and the questions that tests ask of it.

use std::collections::BTreeMap;

use serde_json::Value;

use super::slice::Slice;
use crate::Time;

/// The slices, counters and metadata of a trace file.
#[derive(Debug, Default)]
pub struct Trace {
    /// The title of each rank's group.
    pub titles: Vec<String>,
    /// The pid under which each rank's group is displayed.
    pub displayed_pids: Vec<i32>,
    /// What was captured, in order of start.
    pub slices: Vec<Slice>,
    /// The findings and the critical path, in order of start.
    pub overlay: Vec<Slice>,
    pub metadata: BTreeMap<String, Value>,
    /// The time and value of each sample of all ranks, by the name of the counter's track.
    pub counters: BTreeMap<String, Vec<(Time, f64)>>,
}

impl Trace {
    /// The ranks in the trace, in ascending order.
    pub fn ranks(&self) -> Vec<u32> {
        let mut ranks: Vec<u32> = self.sequences().map(|(_, rank)| rank).collect();
        ranks.sort_unstable();
        ranks
    }

    /// Each rank's packet sequence, and the rank's number.
    fn sequences(&self) -> impl Iterator<Item = (u32, u32)> {
        self.metadata.iter().filter_map(|(name, rank)| {
            Some((
                name.strip_prefix("npu-trace.rank.")?.parse().unwrap(),
                rank["rank"].as_u64()? as u32,
            ))
        })
    }

    /// Moves the findings and the critical path from `slices` to `overlay`. No arrow touches them.
    pub(super) fn separate_overlay(&mut self) {
        let is_overlay = |slice: &Slice| ["Other: Findings", "Other: Critical path"].contains(&&*slice.track);
        let mut new_indices = Vec::new();
        for slice in std::mem::take(&mut self.slices) {
            new_indices.push(self.slices.len());
            if is_overlay(&slice) {
                self.overlay.push(slice);
            } else {
                self.slices.push(slice);
            }
        }
        for slice in &mut self.slices {
            slice.cause = slice.cause.map(|old| new_indices[old]);
        }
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
        let new_indices: BTreeMap<usize, usize> = own().map(|(old, _)| old).zip(0..).collect();
        let slices = own().map(|(_, slice)| Slice {
            cause: slice.cause.map(|old| new_indices[&old]),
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

    /// The slice from which an arrow leads to this one.
    pub fn cause_of(&self, slice: &Slice) -> Option<&Slice> {
        slice.cause.map(|index| &self.slices[index])
    }

    /// Each arrow's origin and target.
    pub fn arrows(&self) -> impl Iterator<Item = (&Slice, &Slice)> {
        self.slices
            .iter()
            .filter_map(|slice| Some((self.cause_of(slice)?, slice)))
    }

    /// Whether the trace has its end-of-capture record, and that record names nothing as missing.
    pub fn is_complete(&self) -> bool {
        self.notices()
            .is_some_and(|notices| notices.iter().all(|notice| notice["incomplete"] == false))
    }

    /// The kind of each notice in the end-of-capture record.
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
