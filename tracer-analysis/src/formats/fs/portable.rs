//! File system calls on macOS and Windows. `linux.rs` has the same functions, and says what each is for.
//!
//! The program does not run as root there, so owners are neither checked nor changed.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// A file, directory or link, known by its absolute path.
pub(crate) struct Pinned(PathBuf);

impl Pinned {
    /// Pins whatever has this name. A symbolic link is not followed.
    pub fn entry(path: &Path) -> io::Result<Self> {
        path.symlink_metadata()?;
        std::path::absolute(path).map(Self)
    }

    /// Pins a directory, through any link. An empty path is the current directory.
    pub fn directory(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(Path::new(".").join(path))?;
        path.metadata()?;
        Ok(Self(path))
    }

    /// The path of the pinned file.
    pub fn path(&self) -> PathBuf {
        self.0.clone()
    }

    /// The metadata of the pinned entry itself, also if that is a link.
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.0.symlink_metadata()
    }
}

/// Makes the directories of a path that do not exist yet.
pub fn create_directories(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)
}

/// Opens a file for reading. Returns `None` if it is not a regular file.
pub(crate) fn open_if_regular(path: &Path) -> io::Result<Option<File>> {
    // The check comes first, since opening a pipe would wait.
    if path.metadata()?.is_file() {
        File::open(path).map(Some)
    } else {
        Ok(None)
    }
}

/// Whether the file is a character device, such as `/dev/null`.
#[cfg(unix)]
pub(crate) fn is_device(metadata: &Metadata) -> bool {
    std::os::unix::fs::FileTypeExt::is_char_device(&metadata.file_type())
}

/// Windows has no devices among its files.
#[cfg(not(unix))]
pub(crate) fn is_device(_metadata: &Metadata) -> bool {
    false
}

/// Gives a new file the permissions of the file that it will replace. Some file systems refuse, which is no error.
pub(crate) fn set_up_new_file(file: &File, replaced: Option<&Metadata>) -> io::Result<()> {
    if let Some(replaced) = replaced {
        let _ = file.set_permissions(replaced.permissions());
    }
    Ok(())
}

/// Makes a temporary directory in `parent`.
pub(crate) fn create_private_directory(parent: &Pinned, prefix: &str) -> io::Result<(TempDir, Pinned)> {
    let directory = TempDir::with_prefix_in(prefix, parent.path())?;
    let pinned = Pinned::entry(directory.path())?;
    Ok((directory, pinned))
}

/// Does nothing: the files already belong to the user who runs the program.
pub(crate) fn give_tree_to_caller(_path: &Path) -> io::Result<()> {
    Ok(())
}
