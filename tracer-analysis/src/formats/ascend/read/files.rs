//! What the vendor's profilers call their folders and files, and which of the files make up one capture.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::formats::ascend::schema::{METADATA_FILE, MSPROF_FOLDER, NOTICES_KEY, OUTPUT_FOLDER};
use crate::formats::content::{read_json, unpacked_name};

/// A time in a name, such as `20260624165820`, has at least this many digits.
pub const TIMESTAMP_DIGITS: usize = 14;
/// A longer number in a file's name is a time, and not a rank.
const MAX_RANK_DIGITS: usize = 6;
/// The files of a capture are in this many levels of folders.
const FOLDER_LEVELS: usize = 3;
const DATABASE_PREFIXES: [&str; 3] = ["ascend_pytorch_profiler", "ascend_mindspore_profiler", "msprof_"];

/// The files of a capture's folder, and of the folders that its profiler makes in it, in order of name.
#[derive(Default)]
pub struct FolderFiles(Vec<FolderFile>);

/// One entry of [`FolderFiles`].
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub struct FolderFile {
    /// The name without `.gz`.
    pub name: String,
    pub path: PathBuf,
}

/// A file's name, taken apart.
#[derive(Debug, Default, PartialEq)]
pub struct FileName {
    /// What is left without the parts below. Files of one kind whose series differ are of different ranks or devices.
    pub series: String,
    /// msprof splits a large file into numbered parts, and once wrote a file for each iteration.
    part: Vec<u64>,
    /// msprof adds new files at each export. It is 0 for a name with no time.
    exported_at: u64,
}

/// The files of one kind, sorted by whether they are read.
#[derive(Default)]
pub struct FileChoice<'a> {
    /// All parts of the newest export, in order.
    pub newest: Vec<&'a Path>,
    pub older: Vec<&'a Path>,
    pub of_other_captures: Vec<&'a Path>,
}

pub fn is_timeline(name: &str) -> bool {
    name == "trace_view.json"
        || (name.starts_with("msprof_") && name.ends_with(".json") && !name.starts_with("msprof_tx"))
}

pub fn is_table(name: &str) -> bool {
    name == "kernel_details.csv" || (name.starts_with("op_summary") && name.ends_with(".csv"))
}

pub fn is_database(name: &str) -> bool {
    name.ends_with(".db") && DATABASE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether a file of this name is one that a capture's slices are read from.
pub fn is_capture_file(name: &str) -> bool {
    is_timeline(name) || is_table(name) || is_database(name)
}

/// Whether the path is that of the folder of results within a rank's folder.
pub fn is_output_folder(path: &Path) -> bool {
    path.ends_with(OUTPUT_FOLDER) || path.ends_with(MSPROF_FOLDER)
}

/// The rank's folder, which `path` is or is the folder of results in.
pub fn root_of(path: &Path) -> PathBuf {
    if path.canonicalize().is_ok_and(|path| is_output_folder(&path)) {
        path.join("..")
    } else {
        path.into()
    }
}

/// The rank in a name such as `profiler_info_3.json`.
pub fn rank_in_info_name(name: &str) -> Option<u32> {
    name.strip_prefix("profiler_info_")?
        .strip_suffix(".json")?
        .parse()
        .ok()
}

/// Whether a profiler made the folder, for one rank. `entry_names` are the names of what is in it.
pub fn is_capture_folder(path: &Path, entry_names: &[&str]) -> bool {
    let path = path.canonicalize().unwrap_or_default();
    let own_name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_rank_folder = |name: &str| name.ends_with("_ascend_pt") || name.ends_with("_ascend_ms");
    // A directory of ranks may have any name, even that of a rank's folder.
    if entry_names.iter().any(|name| is_rank_folder(name)) {
        return false;
    }
    let has_entry_starting = |prefix| entry_names.iter().any(|name| name.starts_with(prefix));
    let is_msprof_capture = if has_entry_starting("PROF_") {
        has_entry_starting("profiler_info")
    } else {
        own_name.starts_with("PROF_")
    };
    let has_output_folder = entry_names.iter().any(|name| is_output_folder(Path::new(name)));
    is_rank_folder(&own_name) || is_output_folder(&path) || has_output_folder || is_msprof_capture
}

/// Whether npu-trace wrote the folder.
pub fn is_export(folder: &Path) -> bool {
    read_json(&folder.join(METADATA_FILE)).is_ok_and(|json| json.get(NOTICES_KEY).is_some())
}

/// The rank in a name such as `op_summary_rank3.csv` or `ascend_pytorch_profiler_3.db`.
pub fn rank_in_name(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let (_, rest) = name
        .rsplit_once("rank")
        .or_else(|| name.rsplit_once("_profiler_"))?;
    let rest = rest.trim_start_matches(['_', '-']);
    let (digits, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    // `rank0-7` names several ranks.
    let is_range = matches!(after.as_bytes(), [b'-', b'0'..=b'9', ..]);
    if is_range || digits.len() > MAX_RANK_DIGITS {
        return None;
    }
    digits.parse().ok()
}

impl FileName {
    /// Parses such as `op_summary_slice_1_20260624165820.csv`, or `msprof_0_2_9.json` for device, model and iteration.
    pub fn parse(name: &str) -> Self {
        let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
        if !name.starts_with("msprof_") && !name.starts_with("op_summary_") {
            return Self {
                series: stem.into(),
                ..Self::default()
            };
        }
        let number = |word: &str| word.parse::<u64>().ok();
        let mut words: Vec<&str> = stem.split('_').collect();
        let timestamp = words.pop_if(|word| word.len() >= TIMESTAMP_DIGITS && number(word).is_some());

        let mut slice_number = None;
        if let [.., "slice", last] = words[..] {
            slice_number = number(last);
            words.truncate(words.len() - 2);
        }
        let mut part = Vec::new();
        if let Some(device_index) = words.iter().position(|word| number(word).is_some()) {
            let after_device = words[device_index + 1..].iter().map(|word| number(word));
            if let Some(model_and_iteration) = after_device.collect() {
                part = model_and_iteration;
                words.truncate(device_index + 1);
            }
        }
        part.extend(slice_number);
        Self {
            series: words.join("_"),
            part,
            exported_at: timestamp.and_then(number).unwrap_or(0),
        }
    }

    fn is_split(&self) -> bool {
        !self.part.is_empty()
    }
}

impl FolderFiles {
    pub fn list(root: &Path) -> Self {
        let mut files = Vec::new();
        let mut folders = vec![root.to_owned()];
        for _ in 0..FOLDER_LEVELS {
            let listings = std::mem::take(&mut folders).into_iter().flat_map(fs::read_dir);
            for entry in listings.flatten().flatten() {
                let path = entry.path();
                let name = unpacked_name(&path);
                if is_inner_folder(&name) {
                    folders.push(path.clone());
                }
                files.push(FolderFile { name, path });
            }
        }
        files.sort();
        // A file may have been unpacked beside its gzipped original.
        files.dedup_by(|packed, plain| {
            packed.name == plain.name && packed.path.parent() == plain.path.parent()
        });
        Self(files)
    }

    pub fn iter(&self) -> impl Iterator<Item = &FolderFile> {
        self.0.iter()
    }

    /// Chooses the newest export, with all its parts, among the files whose names are wanted.
    pub fn choose(&self, is_wanted: fn(&str) -> bool) -> FileChoice<'_> {
        let mut files: Vec<(FileName, &Path)> = self
            .iter()
            .filter(|file| is_wanted(&file.name))
            .map(|file| (FileName::parse(&file.name), file.path.as_path()))
            .collect();
        files.sort_by_key(|(name, _)| (name.exported_at, name.is_split()));
        let mut choice = FileChoice::default();
        let Some((newest, newest_path)) = files.last() else {
            return choice;
        };
        let mut parts = BTreeMap::new();
        for (name, path) in &files {
            if name.series != newest.series || path.parent() != newest_path.parent() {
                choice.of_other_captures.push(path);
            } else if name.is_split() != newest.is_split() {
                choice.older.push(path);
            } else if let Some(replaced) = parts.insert(&name.part, *path) {
                choice.older.push(replaced);
            }
        }
        choice.newest = parts.into_values().collect();
        choice
    }
}

fn is_inner_folder(name: &str) -> bool {
    [OUTPUT_FOLDER, MSPROF_FOLDER, "analyze", "timeline", "summary"].contains(&name)
        || name.starts_with("device_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_separates_ranks_from_parts_iterations_and_exports() {
        const TIME: u64 = 20260624165820;
        let check = |name, series: &str, part: &[u64], exported_at| {
            let expected = FileName {
                series: series.into(),
                part: part.into(),
                exported_at,
            };
            assert_eq!(FileName::parse(name), expected);
        };
        check("op_summary_20260624165820.csv", "op_summary", &[], TIME);
        check("msprof_slice_1_20260624165820.json", "msprof", &[1], TIME);
        check("msprof_0_2_10.json", "msprof_0", &[2, 10], 0);
        check("op_summary_3.csv", "op_summary_3", &[], 0);
        check(
            "ascend_pytorch_profiler_3.db",
            "ascend_pytorch_profiler_3",
            &[],
            0,
        );
    }
}
