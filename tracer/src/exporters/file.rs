//! A directory that root writes to for a long time, though others may be able to as well.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::sys::statvfs::fstatvfs;
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::output::{create_directories, handle, open_directory, sudo_id};
use tracer_analysis::model::{Diagnose, Diagnostic};

pub struct Directory {
    held: File,
    pub path: PathBuf,
}

impl Directory {
    /// Makes it if it is not there.
    pub fn open(path: &Path) -> Result<Self> {
        let held = create_directories(path).and_then(|()| open_directory(Path::new("."), path, 16));
        let held = held.diagnose(|| {
            Diagnostic::new(format!("cannot use the directory {}", path.display()))
                .with_advice("Choose another place.")
        })?;
        Ok(Self {
            held,
            path: path.into(),
        })
    }

    /// With the file's name in it.
    pub fn of_file(path: &Path) -> Result<(Self, String)> {
        let name = path
            .file_name()
            .and_then(|it| it.to_str())
            .filter(|_| !path.is_dir());
        let name = name.diagnose(|| {
            Diagnostic::new(format!("{} is not a file's name", path.display())).with_advice("Name a file.")
        })?;
        Ok((Self::open(path.parent().unwrap_or(path))?, name.into()))
    }

    /// Where the file of this name is, whatever has happened to the directory's path.
    pub fn pinned(&self, name: &str) -> PathBuf {
        handle(&self.held).join(name)
    }

    /// Opens a file to add to, through no link. A pipe that nobody reads yet is no reason to wait.
    pub fn append_to(&self, name: &str) -> Result<File> {
        let open = || {
            let mut options = File::options();
            options.read(true).append(true).custom_flags(libc::O_NOFOLLOW);
            let Ok(new) = options.clone().create_new(true).open(self.pinned(name)) else {
                return options.create(true).open(self.pinned(name));
            };
            let _ = fchown(&new, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
            io::Result::Ok(new)
        };
        let shown = self.path.join(name);
        let is_link =
            fs::symlink_metadata(self.pinned(name)).is_ok_and(|it| it.is_symlink() || it.nlink() > 1);
        ensure!(
            !is_link,
            Diagnostic::new(format!("cannot write {}: it is a link", shown.display()))
                .with_advice("Name the file itself.")
        );
        open().diagnose(|| {
            Diagnostic::new(format!("cannot write {}", shown.display())).with_advice("Choose another place.")
        })
    }

    /// The same for a name that the user chose. A file of another `kind` is refused, or with `--force` emptied.
    pub fn append_to_own(&self, name: &str, kind: &str, is_own: impl FnOnce(&File) -> bool) -> Result<File> {
        let file = self.append_to(name)?;
        let found = file.metadata()?;
        if found.is_file() && found.len() > 0 && !is_own(&file) {
            ensure!(
                Author::current().is_forced,
                Diagnostic::new(format!(
                    "cannot write {}: it is there, and is no {kind} of this npu-trace's",
                    self.path.join(name).display()
                ))
                .with_advice("Choose another name, or add --force to replace it.")
            );
            file.set_len(0)?;
        }
        Ok(file)
    }

    pub fn check_writable(&self) -> Result<()> {
        let probe = tempfile::tempfile_in(self.pinned("")).map(drop);
        probe.diagnose(|| {
            Diagnostic::new(format!("cannot write in the directory {}", self.path.display()))
                .with_advice("Choose another place.")
        })
    }

    /// The job may need the rest of the disk for its checkpoints.
    pub fn check_room(&self) -> Result<()> {
        let disk = fstatvfs(&self.held)?;
        let [free, all] =
            [disk.blocks_available(), disk.blocks()].map(|blocks| blocks * disk.fragment_size());
        ensure!(free >= (all / 50).min(1 << 30), "its disk is nearly full");
        Ok(())
    }
}
