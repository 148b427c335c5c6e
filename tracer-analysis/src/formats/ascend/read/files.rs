//! What the vendor's profilers call their folders and files, and which of the files make up one capture.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::formats::ascend::{METADATA_FILE, MSPROF_FOLDER, NOTICES_KEY, OUTPUT_FOLDER};
use crate::formats::import::bytes;

/// The files of a capture's folder, and of the folders that its profiler makes in it. Names have no `.gz`.
#[derive(Default)]
pub struct Files(pub Vec<(String, PathBuf)>);

/// A file's name, taken apart.
#[derive(Debug, PartialEq)]
pub struct FileName {
    /// Files of one kind whose series differ are of different ranks or devices.
    pub series: String,
    /// msprof cuts a large file into slices, and once wrote a file for each iteration.
    part: Vec<u64>,
    /// msprof adds files at each export.
    exported_at: u64,
}

/// Of the files of one kind.
#[derive(Default)]
pub struct Choice<'a> {
    pub chosen: Vec<&'a Path>,
    pub older: Vec<&'a Path>,
    pub of_others: Vec<&'a Path>,
}

pub fn is_timeline(name: &str) -> bool {
    name == "trace_view.json"
        || (name.starts_with("msprof_") && name.ends_with(".json") && !name.starts_with("msprof_tx"))
}

pub fn is_table(name: &str) -> bool {
    name == "kernel_details.csv" || (name.starts_with("op_summary") && name.ends_with(".csv"))
}

pub fn is_database(name: &str) -> bool {
    let makers = ["ascend_pytorch_profiler", "ascend_mindspore_profiler", "msprof_"];
    name.ends_with(".db") && makers.iter().any(|maker| name.starts_with(maker))
}

/// Whether a capture's folder is read for a file of this name.
pub fn is_part(name: &str) -> bool {
    is_timeline(name) || is_table(name) || is_database(name)
}

/// Whether a profiler made it. `names` are those of its entries.
pub fn is_capture_folder(path: &Path, names: &[&str]) -> bool {
    let path = path.canonicalize().unwrap_or_default();
    let own = path.file_name().unwrap_or_default().to_string_lossy();
    let is_output = |name: &str| [OUTPUT_FOLDER, MSPROF_FOLDER].contains(&name);
    let is_ranks = |name: &str| name.ends_with("_ascend_pt") || name.ends_with("_ascend_ms");
    let is_msprofs = |name: &str| name.starts_with("PROF_");
    let has = |is_wanted: &dyn Fn(&str) -> bool| names.iter().any(|name| is_wanted(name));
    // A directory of ranks may have any name, that of a rank's folder too.
    !has(&is_ranks)
        && (is_ranks(&own)
            || is_output(&own)
            || (is_msprofs(&own) && !has(&is_msprofs))
            || has(&is_output)
            || (has(&is_msprofs) && has(&|name| name.starts_with("profiler_info"))))
}

/// Whether npu-trace wrote the folder.
pub fn is_export(folder: &Path) -> bool {
    bytes::json_of(&folder.join(METADATA_FILE)).is_ok_and(|json| json.get(NOTICES_KEY).is_some())
}

/// As in `op_summary_rank3.csv` and `ascend_pytorch_profiler_3.db`.
pub fn rank_in_name(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let (_, rest) = name
        .rsplit_once("rank")
        .or_else(|| name.rsplit_once("_profiler_"))?;
    let rest = rest.trim_start_matches(['_', '-']);
    let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    // `rank0-7` is a range, and a long number is a time.
    let is_range = after
        .strip_prefix('-')
        .is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()));
    number.parse().ok().filter(|_| !is_range && number.len() < 7)
}

impl FileName {
    /// Such as `op_summary_slice_1_20260624165820.csv`, or `msprof_0_2_9.json` for device, model and iteration.
    pub fn parse(name: &str) -> Self {
        let mut words: Vec<&str> = name
            .rsplit_once('.')
            .map_or(name, |(stem, _)| stem)
            .split('_')
            .collect();
        let number = |word: &str| word.parse::<u64>().ok();
        let (mut part, mut exported_at) = (Vec::new(), 0);
        if name.starts_with("msprof_") || name.starts_with("op_summary_") {
            exported_at = words
                .pop_if(|it| it.len() >= 14 && number(it).is_some())
                .and_then(number)
                .unwrap_or(0);
            if let [.., "slice", nth] = words[..] {
                part.extend(number(nth));
                words.truncate(words.len() - 2);
            }
            if let Some(device) = words.iter().position(|it| number(it).is_some())
                && let Some(rest) = words[device + 1..]
                    .iter()
                    .map(|it| number(it))
                    .collect::<Option<Vec<_>>>()
            {
                part.splice(..0, rest);
                words.truncate(device + 1);
            }
        }
        Self {
            series: words.join("_"),
            part,
            exported_at,
        }
    }
}

impl Files {
    pub fn of(root: &Path) -> Self {
        let name = |path: &Path| {
            path.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .trim_end_matches(".gz")
                .to_owned()
        };
        let is_inner = |name: &str| {
            [OUTPUT_FOLDER, MSPROF_FOLDER, "analyze", "timeline", "summary"].contains(&name)
                || name.starts_with("device_")
        };
        let (mut files, mut folders) = (Vec::new(), vec![root.to_owned()]);
        for _ in 0..3 {
            let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
            let found: Vec<_> = entries.map(|entry| (name(&entry.path()), entry.path())).collect();
            folders = found
                .iter()
                .filter(|it| is_inner(&it.0))
                .map(|it| it.1.clone())
                .collect();
            files.extend(found);
        }
        files.sort();
        files.dedup_by(|packed, plain| packed.0 == plain.0 && packed.1.parent() == plain.1.parent());
        Self(files)
    }

    pub fn named(&self, name: &str) -> Option<&Path> {
        self.0
            .iter()
            .find(|(own, _)| own == name)
            .map(|(_, path)| &**path)
    }

    /// The newest export, with all its parts.
    pub fn choose(&self, is_wanted: fn(&str) -> bool) -> Choice<'_> {
        let wanted = self.0.iter().filter(|(name, _)| is_wanted(name));
        let mut files: Vec<_> = wanted
            .map(|(name, path)| (FileName::parse(name), &**path))
            .collect();
        files.sort_by_key(|(name, _)| (name.exported_at, !name.part.is_empty()));
        let (mut choice, mut parts) = (Choice::default(), BTreeMap::new());
        let Some((newest, place)) = files.last() else {
            return choice;
        };
        for (name, path) in &files {
            if name.series != newest.series || path.parent() != place.parent() {
                choice.of_others.push(path);
            } else if name.part.is_empty() != newest.part.is_empty() {
                choice.older.push(path);
            } else {
                choice.older.extend(parts.insert(&name.part, *path));
            }
        }
        Choice {
            chosen: parts.into_values().collect(),
            ..choice
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_ranks_from_slices_iterations_and_exports() {
        for (name, series, part, exported_at) in [
            (
                "op_summary_20260624165820.csv",
                "op_summary",
                &[][..],
                20260624165820,
            ),
            (
                "msprof_slice_1_20260624165820.json",
                "msprof",
                &[1],
                20260624165820,
            ),
            ("msprof_0_2_10.json", "msprof_0", &[2, 10], 0),
            ("op_summary_3.csv", "op_summary_3", &[], 0),
            (
                "ascend_pytorch_profiler_3.db",
                "ascend_pytorch_profiler_3",
                &[],
                0,
            ),
        ] {
            assert_eq!(
                FileName::parse(name),
                FileName {
                    series: series.into(),
                    part: part.into(),
                    exported_at
                }
            );
        }
    }
}
