//! Folders that appear in a directory whole or not at all, and replace what is there only if that is asked for.
//!
//! They are filled in a private staging directory, since root may be writing where other users can write too.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::fs::system::{self, Pinned};
use crate::model::{Diagnose, Diagnostic};

/// New folders for one directory. They are removed if this is dropped before [`Self::finish`].
pub struct Folders {
    /// Removes the staging directory. It is declared, and so dropped, first: its path leads through `directory`.
    _cleaner: TempDir,
    staging: Pinned,
    directory: Pinned,
    /// The directory as the user named it.
    path: PathBuf,
    names: Vec<String>,
    /// The name of the one folder that may exist already.
    replaced_name: Option<String>,
}

impl Folders {
    /// Makes the directory at `path` if it does not exist, and adds nothing to it.
    pub fn make_directory(path: &Path) -> Result<()> {
        Self::within(path)?.finish().map(drop)
    }

    /// Prepares to add folders to the directory at `path`, and makes that directory if it does not exist.
    pub fn within(path: &Path) -> Result<Self> {
        Self::open(path).diagnose(|| {
            Diagnostic::new(format!("cannot write in the directory {}", path.display()))
                .with_advice("Name another with -o.")
        })
    }

    fn open(path: &Path) -> io::Result<Self> {
        system::create_directories(path)?;
        let directory = Pinned::directory(path)?;
        let (cleaner, staging) = system::create_private_directory(&directory, ".npu-trace-")?;
        Ok(Self {
            _cleaner: cleaner,
            staging,
            directory,
            path: path.into(),
            names: Vec::new(),
            replaced_name: None,
        })
    }

    /// Adds a folder, and returns where to fill it.
    ///
    /// Its name holds a number, which is raised from `first_number` until the name is free.
    pub fn add(&mut self, name_with: impl Fn(u64) -> String, first_number: u64) -> io::Result<PathBuf> {
        let is_free = |name: &String| {
            [&self.directory, &self.staging]
                .iter()
                .all(|parent| parent.path().join(name).symlink_metadata().is_err())
        };
        let name = (first_number..).map(name_with).find(is_free).unwrap_or_default();
        self.stage(name)
    }

    /// Adds a folder that will replace any of the same name, and returns where to fill it.
    pub fn add_replacing(&mut self, name: &str) -> io::Result<PathBuf> {
        self.replaced_name = Some(name.into());
        self.stage(name.into())
    }

    fn stage(&mut self, name: String) -> io::Result<PathBuf> {
        let path = self.staging.path().join(&name);
        fs::create_dir(&path)?;
        self.names.push(name);
        Ok(path)
    }

    /// The directory as the user named it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Moves the folders into the directory, and returns their paths. Under sudo they belong to the calling user.
    pub fn finish(self) -> Result<Vec<PathBuf>> {
        self.names.iter().map(|name| self.publish(name)).collect()
    }

    fn publish(&self, name: &str) -> Result<PathBuf> {
        let staged = self.staging.path().join(name);
        let destination = self.directory.path().join(name);
        let shown_path = self.path.join(name);
        if self.replaced_name.as_deref() == Some(name) && destination.symlink_metadata().is_ok() {
            // The earlier folder is removed with the staging directory.
            fs::rename(&destination, staged.with_added_extension("replaced"))
                .with_context(|| format!("cannot replace {}", shown_path.display()))?;
        }
        ensure!(
            destination.symlink_metadata().is_err(),
            "{} has just been made by someone else",
            shown_path.display()
        );
        system::give_tree_to_caller(&staged)
            .and_then(|()| fs::rename(staged, destination))
            .with_context(|| format!("cannot write {}", shown_path.display()))?;
        Ok(shown_path)
    }
}
