//! The small files of a capture: whose it is, its settings and groups, and its peak memory.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::table::Table;
use super::{Files, communicators, unreadable};
use crate::formats::ascend::{METADATA_FILE, NOTICES_KEY};
use crate::formats::import::draft::Draft;
use crate::formats::import::{bytes, reading};
use crate::model::{Notice, Rank};

pub fn read(root: &Path, files: &Files, draft: &mut Draft) {
    note_folder_name(root, draft);
    let mut transits = communicators::Transits::default();
    for (name, path) in &files.0 {
        let outcome = reading(path, || match name.as_str() {
            METADATA_FILE => bytes::json_of(path).map(|json| note_metadata(&json, draft)),
            "memory_record.csv" => read_memory(path, draft),
            "communication.json" => transits.read_json(path),
            "analysis.db" | "communication_analyzer.db" if files.named("communication.json").is_none() => {
                transits.read_database(path)
            }
            _ if name.starts_with("profiler_info")
                || name.starts_with("info.json.") && !name.ends_with(".done") =>
            {
                draft.set_rank(
                    name.strip_prefix("profiler_info_")
                        .and_then(|it| it.strip_suffix(".json")?.parse().ok()),
                );
                bytes::json_of(path).map(|json| draft.set_rank(whole(&json["rank_id"])))
            }
            _ => Ok(()),
        });
        draft.notices.extend(outcome.err().as_ref().map(unreadable));
    }
    communicators::identify(&transits, draft);
}

/// Whether or not it is in quotes.
pub fn number(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .filter(|it| it.is_finite())
}

fn whole(value: &Value) -> Option<u32> {
    number(value)
        .filter(|it| it.fract() == 0.0)
        .and_then(|it| (it as i64).try_into().ok())
}

/// It is `HOST_PID_TIME_ascend_pt`, unless the user chose another.
fn note_folder_name(root: &Path, draft: &mut Draft) {
    let root = root.canonicalize().unwrap_or_default();
    let name = root.file_name().unwrap_or_default().to_string_lossy();
    if let [_, "ascend", time, pid, host] = name.rsplitn(5, '_').collect::<Vec<_>>()[..]
        && let (Ok(pid), 14.., true) = (pid.parse(), time.len(), draft.rank.host.is_empty())
    {
        (draft.rank.host, draft.rank.pid) = (host.into(), pid);
    }
}

pub fn note_metadata(metadata: &Value, draft: &mut Draft) {
    for name in Rank::SETTINGS {
        draft.rank.settings.extend(
            metadata["ENV_VARIABLES"][name]
                .as_str()
                .map(|value| (name.into(), value.into())),
        );
    }
    let groups = metadata["parallel_group_info"].as_object().into_iter().flatten();
    let largest = groups
        .clone()
        .filter_map(|(_, group)| group["global_ranks"].as_array()?.iter().filter_map(whole).max())
        .max();
    let world_size =
        whole(&metadata["distributed_args"]["world_size"]).or(largest.map(|rank| rank.saturating_add(1)));
    draft.rank.world_size = world_size.or(draft.rank.world_size);
    for (communicator, group) in groups {
        let role = group["group_name"].as_str().unwrap_or_default();
        if role == "pp" {
            draft.imported().stage = whole(&group["group_rank"]);
        }
        draft.imported().roles.insert(communicator.clone(), role.into());
    }
    for notice in Vec::<Notice>::deserialize(&metadata[NOTICES_KEY]).unwrap_or_default() {
        if !draft.notices.contains(&notice) {
            draft.notices.push(notice);
        }
    }
}

fn read_memory(path: &Path, draft: &mut Draft) -> Result<()> {
    let text = bytes::text_of(path)?;
    let names = ["totalallocatedmb", "totalreservedmb"];
    let lacks = |name| format!("it has no column {name}\nUse the file as the profiler wrote it.");
    let mut table = Table::open(&text, &names).with_context(|| lacks("Total Allocated(MB)"))?;
    let allocated = table
        .column(&names[..1])
        .with_context(|| lacks("Total Allocated(MB)"))?;
    let reserved = table
        .column(&names[1..])
        .with_context(|| lacks("Total Reserved(MB)"))?;
    let (time, mut peaks) = (table.column(&["timestampus"]), Vec::new());
    while table.advance()? {
        // Every record has a time, and a sum with no label has none.
        if !table.is_summary(None) && time.is_none_or(|_| table.text(time).is_some()) {
            peaks.push((table.bytes(Some(allocated))?, table.bytes(Some(reserved))?));
        }
    }
    note_memory(peaks, draft);
    Ok(())
}

/// Takes pairs of bytes allocated and reserved. Those of the whole process, which lack the first, do not count.
pub fn note_memory(mut records: Vec<(Option<u64>, Option<u64>)>, draft: &mut Draft) {
    records.retain(|(allocated, _)| allocated.is_some());
    if !records.is_empty() {
        draft.imported().peak_allocated_bytes = records.iter().filter_map(|it| it.0).max();
        draft.imported().peak_reserved_bytes = records.iter().filter_map(|it| it.1).max();
    }
}
