//! `anomaly.json`, and `anomaly_analyse.json`, which has the first entries of all ranks in the same form.

use std::path::{Path, PathBuf};

use anyhow::Result;
use indexmap::IndexMap;

use crate::analysis::tensors::RecordedAnomaly;
use crate::formats::content::{explain_json_error, read_text};

const FILE_NAME: &str = "anomaly.json";

/// The ranks' files, if the folder is `anomaly_detected` or holds it.
pub(super) fn files_in(folder: &Path) -> Vec<PathBuf> {
    let parents = [folder.to_owned(), folder.join("anomaly_detected")];
    let entries = parents
        .iter()
        .flat_map(|parent| parent.read_dir())
        .flatten()
        .flatten();
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.path().join(FILE_NAME)).collect();
    files.retain(|file| file.is_file());
    files.sort();
    files
}

pub(super) fn read(path: &Path) -> Result<Vec<RecordedAnomaly>> {
    let entries: IndexMap<String, RecordedAnomaly> =
        serde_json::from_str(&read_text(path)?).map_err(explain_json_error)?;
    Ok(entries.into_values().collect())
}

/// The content of a file with these anomalies, in their order.
pub fn anomalies_json(anomalies: &[RecordedAnomaly]) -> Result<Vec<u8>> {
    let entries: IndexMap<String, &RecordedAnomaly> =
        anomalies.iter().map(|anomaly| (anomaly.key(), anomaly)).collect();
    let mut content = serde_json::to_vec_pretty(&entries)?;
    content.push(b'\n');
    Ok(content)
}
