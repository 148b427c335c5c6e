//! The ranks' folders, in the order of their runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::folder_time::{FolderTime, TimeRange};

/// The folder of one rank in one run.
#[derive(Clone, Debug)]
pub struct RankFolder {
    /// Where it is.
    pub path: PathBuf,
    /// When its run began, unless it has been renamed.
    pub time: Option<FolderTime>,
    /// Its rank.
    pub rank: u32,
}

impl RankFolder {
    pub(super) fn at(path: PathBuf) -> Option<Self> {
        let full_path = path.canonicalize().ok()?;
        let (time, rest) = full_path.file_name()?.to_str()?.split_once("-rank")?;
        let (rank, _) = rest.split_once('-')?;
        let (time, rank) = (time.parse().ok(), rank.parse().ok()?);
        path.is_dir().then_some(Self { path, time, rank })
    }
}

/// The ranks' folders in a `monitor_output` folder whose times are in the range, with the earliest run first.
pub fn rank_folders(root: &Path, times: &TimeRange) -> Vec<RankFolder> {
    let entries = root.read_dir().into_iter().flatten().flatten();
    let mut folders = entries.filter_map(|entry| RankFolder::at(entry.path())).collect();
    keep_in_order(&mut folders, times);
    folders
}

pub(super) fn keep_in_order(folders: &mut Vec<RankFolder>, range: &TimeRange) {
    let times: BTreeSet<FolderTime> = folders.iter().filter_map(|folder| folder.time).collect();
    let times = Vec::from_iter(times);
    let first = FolderTime::first_of(times.iter().copied());
    folders.retain(|folder| range.contains(folder.time, &times));
    folders.sort_by_cached_key(|folder| {
        let age = folder
            .time
            .zip(first)
            .map(|(time, first)| time.seconds_after(first));
        (age, folder.rank, folder.path.canonicalize().ok())
    });
    folders.dedup_by_key(|folder| folder.path.canonicalize().ok());
}
