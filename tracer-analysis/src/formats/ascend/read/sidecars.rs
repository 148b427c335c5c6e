//! Reads the small files of a capture: which rank it is, its settings and groups, and its peak memory.

use std::path::Path;

use anyhow::Result;

use super::chip::store_device_info;
use super::communicators::{Transfers, describe_collectives};
use super::csv_table::{CsvTable, missing_column};
use super::files::{FolderFile, FolderFiles, TIMESTAMP_DIGITS, rank_in_info_name};
use super::links::Links;
use super::rank_facts::{MemoryPeaks, json_integer, store_cluster_groups, store_metadata};
use crate::formats::ascend::schema::{COMMUNICATION_FILE, MATRIX_FILE, MEMORY_RECORD_FILE, METADATA_FILE};
use crate::formats::content::{WhileReading, read_json, read_text};
use crate::formats::draft::{Draft, describe_transfers};
use crate::model::{Diagnostic, Notice, NoticeKind};

/// Where `communication_group.json` may be, from a rank's folder.
const CLUSTER_GROUP_PATHS: [&str; 2] = [
    "communication_group.json",
    "../cluster_analysis_output/communication_group.json",
];

/// Adds what the small files say to a draft that has its slices. A file that cannot be read becomes a notice.
///
/// Returns the transfers, for [`describe_slices`] on slices that are read later.
pub fn read(root: &Path, files: &FolderFiles, draft: &mut Draft) -> Transfers {
    read_folder_name(root, draft);
    let has_communication_json = files.iter().any(|file| file.name == COMMUNICATION_FILE);
    let mut transfers = Transfers::default();
    let mut links = Links::default();
    for FolderFile { name, path } in files.iter() {
        let result = match name.as_str() {
            METADATA_FILE => read_json(path).map(|json| store_metadata(&json, draft)),
            MEMORY_RECORD_FILE => read_memory(path, draft),
            MATRIX_FILE => links.read_json(path),
            COMMUNICATION_FILE => transfers.read_json(path),
            "analysis.db" | "communication_analyzer.db" if !has_communication_json => transfers
                .read_database(path)
                .and_then(|()| links.read_database(path)),
            _ if is_rank_info(name) => read_rank_info(name, path, draft),
            _ => Ok(()),
        };
        if let Err(error) = result.while_reading(path) {
            draft.notices.push(unreadable_file(&error));
        }
    }
    if !root.as_os_str().is_empty() {
        read_cluster_groups(root, draft);
    }
    links.store_in(draft);
    describe_slices(&transfers, draft);
    transfers
}

/// Adds to the collectives of a draft what the small files have said about them and about the draft's rank.
pub fn describe_slices(transfers: &Transfers, draft: &mut Draft) {
    describe_collectives(transfers, draft);
    describe_transfers(draft);
}

/// The file is large and is shared by all ranks, so it is read only if the rank's own files list no group.
fn read_cluster_groups(root: &Path, draft: &mut Draft) {
    if draft.rank.is_rank_inferred || !draft.imported().members.is_empty() {
        return;
    }
    let mut paths = CLUSTER_GROUP_PATHS.iter().map(|path| root.join(path));
    if let Some(path) = paths.find(|path| path.is_file()) {
        match read_json(&path).while_reading(&path) {
            Ok(cluster) => store_cluster_groups(&cluster, draft),
            Err(error) => draft.notices.push(unreadable_file(&error)),
        }
    }
}

/// The notice for one file of a capture that cannot be read.
pub fn unreadable_file(error: &anyhow::Error) -> Notice {
    Notice::warning(NoticeKind::FileUnreadable, Diagnostic::of(error))
}

/// The folder is called `HOST_PID_TIME_ascend_pt`, unless the user chose another name.
fn read_folder_name(root: &Path, draft: &mut Draft) {
    let root = root.canonicalize().unwrap_or_default();
    let name = root.file_name().unwrap_or_default().to_string_lossy();
    let words_from_end: Vec<&str> = name.rsplitn(5, '_').collect();
    if draft.rank.host.is_empty()
        && let [_, "ascend", time, pid, host] = words_from_end[..]
        && time.len() >= TIMESTAMP_DIGITS
        && let Ok(pid) = pid.parse()
    {
        draft.rank.host = host.into();
        draft.rank.pid = pid;
    }
}

fn is_rank_info(name: &str) -> bool {
    name.starts_with("profiler_info") || (name.starts_with("info.json.") && !name.ends_with(".done"))
}

/// The rank in the file's name counts even if its content is damaged.
fn read_rank_info(name: &str, path: &Path, draft: &mut Draft) -> Result<()> {
    draft.set_rank(rank_in_info_name(name));
    let info = read_json(path)?;
    draft.set_rank(json_integer(&info["rank_id"]));
    // msprof's `info.json.N` is about device N, and names the process.
    if let Some(device) = name.strip_prefix("info.json.") {
        let rank = &mut draft.rank;
        rank.device = rank.device.or(device.parse().ok());
        if rank.host.is_empty() {
            rank.host = info["hostname"].as_str().unwrap_or_default().into();
        }
        if rank.pid == 0 {
            rank.pid = json_integer(&info["pid"]).unwrap_or(0);
        }
    }
    store_device_info(&info, &mut draft.rank.chip);
    Ok(())
}

fn read_memory(path: &Path, draft: &mut Draft) -> Result<()> {
    const ALLOCATED: &str = "totalallocatedmb";
    const RESERVED: &str = "totalreservedmb";
    let text = read_text(path)?;
    let mut table =
        CsvTable::open(&text, &[ALLOCATED, RESERVED]).ok_or_else(|| missing_column("Total Allocated(MB)"))?;
    let allocated = table.required_column(&[ALLOCATED], "Total Allocated(MB)")?;
    let reserved = table.required_column(&[RESERVED], "Total Reserved(MB)")?;
    let time = table.column(&["timestampus"]);

    let mut peaks = MemoryPeaks::default();
    while table.advance()? {
        // Every record has a time, and a row of sums with no label has none.
        let lacks_time = time.is_some() && table.text(time).is_none();
        if !table.has_summary_label() && !lacks_time {
            peaks.add_record(table.bytes(allocated)?, table.bytes(reserved)?);
        }
    }
    peaks.store_in(draft);
    Ok(())
}
