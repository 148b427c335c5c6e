//! What a capture says about its rank: settings, groups, peak memory and clock rates.
//!
//! The text files and the database both hold these facts.

use serde::Deserialize;
use serde_json::Value;

use crate::formats::ascend::schema::NOTICES_KEY;
use crate::formats::draft::{Draft, DraftGroup, position_among};
use crate::model::{Layout, Notice, Rank};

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

    draft.rank.world_size =
        json_integer(&metadata["distributed_args"]["world_size"]).or(draft.rank.world_size);
    if let Some(arguments) = metadata.get("distributed_args") {
        draft.imported().layout = layout_of(arguments);
    }
    for (communicator, entry) in metadata["parallel_group_info"].as_object().into_iter().flatten() {
        let group = DraftGroup {
            communicator,
            role: entry["group_name"].as_str().unwrap_or_default(),
            members: json_ranks(&entry["global_ranks"]),
            own_position: json_integer(&entry["group_rank"]),
        };
        group.store_in(draft);
    }

    for notice in Vec::<Notice>::deserialize(&metadata[NOTICES_KEY]).unwrap_or_default() {
        if !draft.notices.contains(&notice) {
            draft.notices.push(notice);
        }
    }
}

/// Takes the rank's groups from `communication_group.json`, in which msprof-analyze lists the groups of all ranks.
pub fn store_cluster_groups(cluster: &Value, draft: &mut Draft) {
    for entry in cluster["comm_group_parallel_info"]
        .as_array()
        .into_iter()
        .flatten()
    {
        let text = |key: &str| entry[key].as_str().filter(|text| !text.is_empty());
        let by_hash = || Some(format!("group {}", text("group_name")?));
        let mut members = json_ranks(&entry["rank_set"]);
        members.sort_unstable();
        if let Some(position) = position_among(&members, draft.rank.rank)
            && let Some(communicator) = text("group_id").map(String::from).or_else(by_hash)
        {
            let group = DraftGroup {
                communicator: &communicator,
                role: text("pg_name").unwrap_or_default(),
                members,
                own_position: Some(position),
            };
            group.store_in(draft);
        }
    }
}

/// The layout in Megatron's arguments.
fn layout_of(arguments: &Value) -> Layout {
    let degree = |name: &str| json_integer(&arguments[name]).filter(|degree| *degree > 0);
    Layout {
        tensor: degree("tensor_model_parallel_size"),
        pipeline: degree("pipeline_model_parallel_size"),
        data: degree("data_parallel_size"),
        expert: degree("expert_model_parallel_size"),
        context: degree("context_parallel_size"),
    }
}

/// A list of ranks. It is empty if any entry is not a rank.
pub fn json_ranks(list: &Value) -> Vec<u32> {
    let ranks: Option<Vec<u32>> = list.as_array().into_iter().flatten().map(json_integer).collect();
    ranks.unwrap_or_default()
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
