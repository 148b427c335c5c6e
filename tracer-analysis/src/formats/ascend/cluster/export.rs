//! Puts the summary's folder into a directory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::rank_tables::{
    COLLECTIVES_FILE, DATABASE_FILE, FOLDER, GROUPS_FILE, MATRIX_FILE, RankTables, STEPS_FILE,
};
use super::write_text;
use crate::formats::ascend::write::write_failure;
use crate::formats::authorship::Author;
use crate::formats::folder::Folders;
use crate::model::{Diagnose, Usage};

/// The empty file by which npu-trace knows a summary of its own. The other files are the same as msprof-analyze's.
const MARKER_FILE: &str = ".npu-trace";

/// Writes the summary in `directory`, or as that directory if it has the summary's name. Returns its path.
///
/// It is a database if all ranks came from databases.
pub fn write_summary(directory: &Path, ranks: &[RankTables]) -> Result<PathBuf> {
    let directory = match directory.parent().filter(|_| directory.ends_with(FOLDER)) {
        Some(parent) if parent.as_os_str().is_empty() => Path::new("."),
        Some(parent) => parent,
        None => directory,
    };
    let path = directory.join(FOLDER);
    ensure!(
        Author::current().is_forced || holds_only_our_files(&path),
        Usage::new(
            format!("{} holds files that npu-trace did not write", path.display()),
            "Name another directory with -o, or add --force to replace that folder."
        )
    );
    let mut folders = Folders::within(directory)?;
    let mut write = || {
        let folder = folders.add_replacing(FOLDER)?;
        fs::write(folder.join(MARKER_FILE), "")?;
        #[cfg(feature = "sqlite")]
        if ranks.iter().all(|tables| tables.origin.is_some()) {
            return super::write_database::write(&folder, ranks);
        }
        write_text::write(&folder, ranks)
    };
    write().diagnose(|| write_failure(directory))?;
    folders.finish()?;
    Ok(path)
}

fn holds_only_our_files(folder: &Path) -> bool {
    const OWN_FILES: [&str; 6] = [
        MARKER_FILE,
        STEPS_FILE,
        COLLECTIVES_FILE,
        MATRIX_FILE,
        GROUPS_FILE,
        DATABASE_FILE,
    ];
    let Ok(entries) = fs::read_dir(folder) else {
        return folder.symlink_metadata().is_err();
    };
    let is_ours = folder.join(MARKER_FILE).is_file();
    entries
        .flatten()
        .all(|entry| is_ours && OWN_FILES.iter().any(|name| entry.file_name() == *name))
}
