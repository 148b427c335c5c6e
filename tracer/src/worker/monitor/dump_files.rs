//! Names the files of a dump, and removes old dumps to stay within the size limit.
//!
//! A dump's files share a stem, `npu-trace-dump-HOST-DAY-TIME-REASON`, and differ in their extensions.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, bail};
use tracer_analysis::model::Diagnostic;
use tracer_analysis::model::metrics::DumpReason;

use crate::exporters::{Directory, file_name_part};

const EXTENSIONS: [&str; 4] = [".pftrace", ".pftrace.partial", ".txt", ".json"];
/// The day, and the time to the millisecond.
const TIME_FORMAT: &str = "%Y%m%d-%H%M%S%3f";
const DAY_DIGITS: usize = 8;
const TIME_DIGITS: usize = 9;

/// The place and the name of one new dump.
pub(super) struct DumpFiles {
    directory: Directory,
    /// The start of the stem, which all dumps of this host share.
    prefix: String,
    stem: String,
}

/// What the files of one dump on the disk have in all.
struct StoredDump {
    modified: SystemTime,
    bytes: u64,
}

impl DumpFiles {
    /// Creates the directory if it does not exist, but no file yet.
    pub fn new(directory: &Path, host: &str, reason: DumpReason) -> Result<Self> {
        let directory = Directory::open(directory)?;
        directory.check_free_space()?;
        let prefix = format!("npu-trace-dump-{}-", file_name_part(host));
        let stem = format!(
            "{prefix}{}-{}",
            jiff::Zoned::now().strftime(TIME_FORMAT),
            reason.name()
        );
        Ok(Self {
            directory,
            prefix,
            stem,
        })
    }

    pub fn path(&self, extension: &str) -> PathBuf {
        self.directory.path.join(format!("{}{extension}", self.stem))
    }

    /// Writes one of the dump's text files, and returns its path.
    pub fn write(&self, extension: &str, text: &str) -> Result<PathBuf> {
        let mut file = self.directory.append_to(&format!("{}{extension}", self.stem))?;
        writeln!(file, "{text}")?;
        Ok(self.path(extension))
    }

    /// Removes this host's oldest dumps, also those of earlier runs, until the rest fit in `max_bytes`.
    ///
    /// If the new dump is too large by itself, it is the only one that is removed, and that is an error.
    pub fn enforce_size_limit(&self, max_bytes: u64) -> Result<()> {
        let mut dumps = self.stored_dumps()?;
        let mut total_bytes = dumps.remove(&self.stem).map_or(0, |dump| dump.bytes);
        if total_bytes > max_bytes {
            self.remove(&self.stem);
            bail!(
                Diagnostic::new("it alone is larger than --max-size")
                    .with_advice("Raise that, or lower --keep-steps.")
            );
        }
        let mut newest_first: Vec<_> = dumps.into_iter().rev().collect();
        newest_first.sort_by_key(|(_, dump)| Reverse(dump.modified));
        for (stem, dump) in newest_first {
            total_bytes += dump.bytes;
            if total_bytes > max_bytes {
                self.remove(&stem);
            }
        }
        Ok(())
    }

    /// This host's dumps, by stem.
    fn stored_dumps(&self) -> Result<BTreeMap<String, StoredDump>> {
        let mut dumps = BTreeMap::new();
        for entry in fs::read_dir(self.directory.pinned(""))?.flatten() {
            let name = entry.file_name();
            if let Some(stem) = name.to_str().and_then(|name| self.own_stem(name))
                && let Ok(metadata) = entry.metadata()
            {
                let modified = metadata.modified()?;
                let dump = dumps
                    .entry(stem.to_owned())
                    .or_insert(StoredDump { modified, bytes: 0 });
                dump.bytes += metadata.len();
            }
        }
        Ok(dumps)
    }

    /// Returns the stem if the name is exactly as we write it. A dump that a user has renamed is the user's to keep.
    fn own_stem<'a>(&self, name: &'a str) -> Option<&'a str> {
        let stem = EXTENSIONS
            .iter()
            .find_map(|extension| name.strip_suffix(extension))?;
        let (day, rest) = stem.strip_prefix(&self.prefix)?.split_once('-')?;
        let (time, reason) = rest.split_once('-')?;
        let is_reason = DumpReason::ALL.iter().any(|known| known.name() == reason);
        (is_number(day, DAY_DIGITS) && is_number(time, TIME_DIGITS) && is_reason).then_some(stem)
    }

    fn remove(&self, stem: &str) {
        for extension in EXTENSIONS {
            // No dump has all the extensions.
            let _ = fs::remove_file(self.directory.pinned(&format!("{stem}{extension}")));
        }
    }
}

fn is_number(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD_DUMP: &str = "npu-trace-dump-node-20260101-120000123-hang.txt";

    #[test]
    fn an_old_dump_is_removed_to_make_room_unless_a_user_has_renamed_it() {
        let folder = tempfile::tempdir().unwrap();
        let old = folder.path().join(OLD_DUMP);
        let renamed = folder.path().join(OLD_DUMP.replace("hang", "hang-notes"));
        fs::write(&old, "text").unwrap();
        fs::write(&renamed, "text").unwrap();

        let files = DumpFiles::new(folder.path(), "node", DumpReason::Hang).unwrap();
        files.enforce_size_limit(1).unwrap();

        assert!(!old.exists());
        assert!(renamed.exists());
    }

    #[test]
    fn a_dump_that_is_too_large_by_itself_costs_no_older_one() {
        let folder = tempfile::tempdir().unwrap();
        let old = folder.path().join(OLD_DUMP);
        fs::write(&old, "text").unwrap();
        let files = DumpFiles::new(folder.path(), "node", DumpReason::SlowStep).unwrap();
        let new = files.write(".txt", "more than ten bytes").unwrap();

        assert!(files.enforce_size_limit(10).is_err());

        assert!(old.exists());
        assert!(!new.exists());
    }
}
