//! What a capture says about its rank: settings, groups, peak memory and clock rates.
//!
//! The text files and the database both hold these facts.

use serde::Deserialize;
use serde_json::Value;

use crate::formats::ascend::schema::NOTICES_KEY;
use crate::formats::draft::Draft;
use crate::model::{Notice, Rank};

/// An AI Core runs at this rate while it is idle.
const IDLE_MEGAHERTZ: f64 = 800.0;

/// The highest values among the allocator's memory records, in bytes.
#[derive(Default)]
pub struct MemoryPeaks {
    allocated: Option<u64>,
    reserved: Option<u64>,
}

impl MemoryPeaks {
    /// A record with no allocated bytes is of the whole process, and does not count.
    pub fn add_record(&mut self, allocated: Option<u64>, reserved: Option<u64>) {
        if allocated.is_some() {
            self.allocated = self.allocated.max(allocated);
            self.reserved = self.reserved.max(reserved);
        }
    }

    /// Sets the rank's peaks, if any record counted.
    pub fn store_in(self, draft: &mut Draft) {
        if self.allocated.is_some() {
            draft.imported().peak_allocated_bytes = self.allocated;
            draft.imported().peak_reserved_bytes = self.reserved;
        }
    }
}

/// Sets the lowest and the highest clock rate of the working AI Cores.
pub fn store_clock_rates(megahertz: &[f64], draft: &mut Draft) {
    let working = megahertz
        .iter()
        .filter(|rate| **rate > 0.0 && **rate != IDLE_MEGAHERTZ)
        .map(|rate| *rate as u32);
    draft.imported().megahertz = working.clone().min().zip(working.max());
}

/// Takes in `profiler_metadata.json`, or the database's table with the same content.
pub fn store_metadata(metadata: &Value, draft: &mut Draft) {
    for name in Rank::SETTINGS {
        if let Some(value) = metadata["ENV_VARIABLES"][name].as_str() {
            draft.rank.settings.insert(name.into(), value.into());
        }
    }

    let mut highest_rank = None;
    for (communicator, group) in metadata["parallel_group_info"].as_object().into_iter().flatten() {
        let ranks = group["global_ranks"].as_array().into_iter().flatten();
        highest_rank = highest_rank.max(ranks.filter_map(json_integer).max());
        let role = group["group_name"].as_str().unwrap_or_default();
        if role == "pp" {
            draft.imported().stage = json_integer(&group["group_rank"]);
        }
        draft.imported().roles.insert(communicator.clone(), role.into());
    }
    draft.rank.world_size = json_integer(&metadata["distributed_args"]["world_size"])
        .or(highest_rank.map(|rank| rank.saturating_add(1)))
        .or(draft.rank.world_size);

    for notice in Vec::<Notice>::deserialize(&metadata[NOTICES_KEY]).unwrap_or_default() {
        if !draft.notices.contains(&notice) {
            draft.notices.push(notice);
        }
    }
}

/// A finite number, whether or not it is in quotes.
pub fn json_number(value: &Value) -> Option<f64> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    number.is_finite().then_some(number)
}

/// A whole number that is not negative, whether or not it is in quotes.
pub fn json_integer(value: &Value) -> Option<u32> {
    let number = json_number(value).filter(|number| number.fract() == 0.0)?;
    (number as i64).try_into().ok()
}
