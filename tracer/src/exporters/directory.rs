//! Opens files safely in a directory that root writes to for a long time, and that other users may write to as well.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::sys::statvfs::fstatvfs;
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::fs::linux::{create_directories, handle, open_directory, sudo_id};
use tracer_analysis::model::{Diagnose, Diagnostic};

/// The most symbolic links that are followed on the way to a directory.
const MAX_LINKS: u32 = 16;
/// Writing stops when less than this share of the disk is free, unless that is more than [`MAX_RESERVED_BYTES`].
const RESERVED_PERCENT: u64 = 2;
const MAX_RESERVED_BYTES: u64 = 1 << 30;

/// An output directory. It is held open, so a later change to its path cannot redirect what is written.
pub struct Directory {
    descriptor: File,
    /// The path as the user gave it.
    pub path: PathBuf,
}

impl Directory {
    /// Creates the directory if it does not exist.
    pub fn open(path: &Path) -> Result<Self> {
        let descriptor = create_directories(path)
            .and_then(|()| open_directory(Path::new("."), path, MAX_LINKS))
            .diagnose(|| unusable(format!("cannot use the directory {}", path.display())))?;
        Ok(Self {
            descriptor,
            path: path.into(),
        })
    }

    /// Returns the directory of a file, and the file's name in it.
    pub fn of_file(path: &Path) -> Result<(Self, String)> {
        let name = path.file_name().and_then(|name| name.to_str());
        let name = name.filter(|_| !path.is_dir()).diagnose(|| {
            Diagnostic::new(format!("{} is not a file's name", path.display())).with_advice("Name a file.")
        })?;
        let directory = Self::open(path.parent().unwrap_or(path))?;
        Ok((directory, name.into()))
    }

    /// A path to the file of this name that stays right whatever happens to the directory's own path.
    pub fn pinned(&self, name: &str) -> PathBuf {
        handle(&self.descriptor).join(name)
    }

    /// Opens or creates a file for appending, and refuses a link. It does not wait for a pipe to get a reader.
    pub fn append_to(&self, name: &str) -> Result<File> {
        let pinned = self.pinned(name);
        let cannot_write = || format!("cannot write {}", self.path.join(name).display());
        let is_link =
            fs::symlink_metadata(&pinned).is_ok_and(|found| found.is_symlink() || found.nlink() > 1);
        ensure!(
            !is_link,
            Diagnostic::new(format!("{}: it is a link", cannot_write())).with_advice("Name the file itself.")
        );
        open_for_appending(&pinned).diagnose(|| unusable(cannot_write()))
    }

    /// Like [`Self::append_to`], for a name that the user chose.
    ///
    /// A file with contents that `is_own` does not recognise is refused, or emptied if the user gave `--force`.
    /// `kind` names the expected contents in the error.
    pub fn append_to_own(&self, name: &str, kind: &str, is_own: impl FnOnce(&File) -> bool) -> Result<File> {
        let file = self.append_to(name)?;
        let found = file.metadata()?;
        if found.is_file() && found.len() > 0 && !is_own(&file) {
            let text = format!(
                "cannot write {}: it is there, and is no {kind} of this npu-trace's",
                self.path.join(name).display()
            );
            ensure!(
                Author::current().is_forced,
                Diagnostic::new(text).with_advice("Choose another name, or add --force to replace it.")
            );
            file.set_len(0)?;
        }
        Ok(file)
    }

    /// Fails unless a file can be created in the directory.
    pub fn check_writable(&self) -> Result<()> {
        tempfile::tempfile_in(self.pinned(""))
            .diagnose(|| unusable(format!("cannot write in the directory {}", self.path.display())))?;
        Ok(())
    }

    /// Fails if the disk is nearly full, because the job may need the rest of it for its checkpoints.
    pub fn check_free_space(&self) -> Result<()> {
        let disk = fstatvfs(&self.descriptor)?;
        let free_bytes = disk.blocks_available() * disk.fragment_size();
        let total_bytes = disk.blocks() * disk.fragment_size();
        let reserved_bytes = (total_bytes / 100 * RESERVED_PERCENT).min(MAX_RESERVED_BYTES);
        ensure!(free_bytes >= reserved_bytes, "its disk is nearly full");
        Ok(())
    }
}

/// Makes text from elsewhere, such as a host's name, safe to use in a file's name.
pub fn file_name_part(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

fn unusable(text: String) -> Diagnostic {
    Diagnostic::new(text).with_advice("Choose another place.")
}

/// Under sudo, a new file is given to the calling user. An existing file keeps its owner.
fn open_for_appending(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).append(true).custom_flags(libc::O_NOFOLLOW);
    let Ok(created) = options.clone().create_new(true).open(path) else {
        return options.create(true).open(path);
    };
    let _ = fchown(&created, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
    Ok(created)
}
