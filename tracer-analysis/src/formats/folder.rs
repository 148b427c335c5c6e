//! Folders that appear in a directory whole or not at all, and never replace what is there.
//!
//! They are filled in a place that only we can enter, since root may be writing where others can too.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::output::{create_directories, handle, open_directory, open_in_place, sudo_id};
use crate::model::{Diagnose, Diagnostic};

pub struct Folders {
    /// Declared first, as its path leads through `directory`.
    _cleaner: TempDir,
    staging: File,
    directory: File,
    path: PathBuf,
    names: Vec<String>,
}

impl Folders {
    /// Makes the directory if it is not there.
    pub fn within(path: &Path) -> Result<Self> {
        let open = || {
            create_directories(path)?;
            let directory = open_directory(Path::new("."), path, 16)?;
            let mut builder = tempfile::Builder::new();
            let cleaner = builder
                .prefix(".npu-trace-")
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(handle(&directory))?;
            let staging = open_in_place(cleaner.path())?;
            let found = staging.metadata()?;
            if !found.is_dir() || found.mode() & 0o022 != 0 && found.uid() != nix::unistd::geteuid().as_raw()
            {
                return Err(io::Error::other("someone else is changing it"));
            }
            Ok(Self {
                _cleaner: cleaner,
                staging,
                directory,
                path: path.into(),
                names: Vec::new(),
            })
        };
        open().diagnose(|| {
            Diagnostic::new(format!("cannot write in the directory {}", path.display()))
                .with_advice("Name another with -o.")
        })
    }

    /// Returns where to fill it. Its name holds a number, which is raised from `first` until the name is free.
    pub fn add(&mut self, name_with: impl Fn(u64) -> String, first: u64) -> io::Result<PathBuf> {
        let is_free = |name: &String| {
            [&self.directory, &self.staging]
                .iter()
                .all(|it| handle(it).join(name).symlink_metadata().is_err())
        };
        let name = (first..).map(name_with).find(is_free).unwrap_or_default();
        let path = handle(&self.staging).join(&name);
        fs::create_dir(&path)?;
        self.names.push(name);
        Ok(path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the folders, which under sudo belong to the calling user.
    pub fn finish(self) -> Result<Vec<PathBuf>> {
        let publish = |name: &String| {
            let (from, to, shown) = (
                handle(&self.staging).join(name),
                handle(&self.directory).join(name),
                self.path.join(name),
            );
            ensure!(
                to.symlink_metadata().is_err(),
                "{} has just been made by someone else",
                shown.display()
            );
            give_away(&from)
                .and_then(|()| fs::rename(from, to))
                .with_context(|| format!("cannot write {}", shown.display()))?;
            Ok(shown)
        };
        self.names.iter().map(publish).collect()
    }
}

/// msprof-analyze refuses files that are another user's, or that others may write.
fn give_away(path: &Path) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| give_away(&entry?.path()))?;
    }
    // Both are courtesies, which some file systems refuse.
    let _ = fs::set_permissions(path, Permissions::from_mode(metadata.mode() & 0o755));
    let _ = lchown(path, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
    Ok(())
}
