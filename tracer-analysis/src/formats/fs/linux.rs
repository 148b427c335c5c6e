//! File system calls on Linux, which are safe for root in a directory that other users can change.
//!
//! A directory is opened once, through no link of another user's. After that it is reached through `/proc/self/fd`, so
//! that a change to its path has no effect.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Component, Path, PathBuf};

use nix::unistd::geteuid;
use tempfile::TempDir;

/// How deep symbolic links may lead to other symbolic links.
const MAX_LINK_DEPTH: u32 = 16;
const ROOT_UID: u32 = 0;
/// The bits of a file's mode that let its group and all other users write.
const WRITABLE_BY_OTHERS: u32 = 0o022;

/// A file, directory or link that stays the same one, whatever happens to its path.
pub(crate) struct Pinned(File);

impl Pinned {
    /// Pins whatever has this name. A symbolic link is not followed.
    pub fn entry(path: &Path) -> io::Result<Self> {
        open_without_following(path).map(Self)
    }

    /// Pins a directory. The path may not lead through a link of another user's.
    pub fn directory(path: &Path) -> io::Result<Self> {
        open_directory(Path::new("."), path, MAX_LINK_DEPTH).map(Self)
    }

    /// A path that leads to the pinned file for as long as `self` lives.
    pub fn path(&self) -> PathBuf {
        handle(&self.0)
    }

    /// The metadata of the pinned entry itself, also if that is a link.
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.0.metadata()
    }
}

/// The path under `/proc/self/fd` of an open file.
pub fn handle(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Gets a descriptor for whatever has this name, a link too, without reading it or following it.
pub fn open_without_following(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
        .open(path)
}

/// Opens `path`, which is relative to `from`. It follows only links of root, of this user or of the caller of sudo.
pub fn open_directory(from: &Path, path: &Path, links_left: u32) -> io::Result<File> {
    let mut directory = open_without_following(&from.join("."))?;
    for part in path.components().filter(|part| *part != Component::CurDir) {
        let entry = open_without_following(&handle(&directory).join(part))?;
        let metadata = entry.metadata()?;
        if !metadata.is_symlink() {
            directory = entry;
            continue;
        }
        if links_left == 0 || !is_trusted(metadata.uid(), geteuid().as_raw(), sudo_id("SUDO_UID")) {
            let name = part.as_os_str().display();
            return Err(io::Error::other(format!(
                "{name} is a symbolic link that belongs to another user, or a loop"
            )));
        }
        let target = nix::fcntl::readlinkat(&entry, "")?;
        directory = open_directory(&handle(&directory), Path::new(&target), links_left - 1)?;
    }
    Ok(directory)
}

fn is_trusted(link_owner: u32, own_uid: u32, sudo_uid: Option<u32>) -> bool {
    link_owner == ROOT_UID || link_owner == own_uid || Some(link_owner) == sudo_uid
}

/// Makes the directories of a path that do not exist yet. Under sudo they belong to the calling user.
pub fn create_directories(path: &Path) -> io::Result<()> {
    let mut directory = open_without_following(Path::new("."))?;
    for part in path.components() {
        let entry = handle(&directory).join(part);
        if open_without_following(&entry).is_err() {
            fs::create_dir(&entry)?;
            let _ = lchown(&entry, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
        }
        directory = open_directory(&handle(&directory), part.as_ref(), MAX_LINK_DEPTH)?;
    }
    if directory.metadata()?.is_dir() {
        Ok(())
    } else {
        Err(ErrorKind::NotADirectory.into())
    }
}

/// The number in `SUDO_UID` or `SUDO_GID`.
pub fn sudo_id(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

/// Opens a file for reading, without waiting. Returns `None` if it is not a regular file.
pub(crate) fn open_if_regular(path: &Path) -> io::Result<Option<File>> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    Ok(file.metadata()?.is_file().then_some(file))
}

/// Whether the file is a character device, such as `/dev/null`.
pub(crate) fn is_device(metadata: &Metadata) -> bool {
    metadata.file_type().is_char_device()
}

/// Gives a new file to the caller of sudo, and makes it as private as the file that it will replace.
///
/// Some file systems refuse both changes, which is no error.
pub(crate) fn set_up_new_file(file: &File, replaced: Option<&Metadata>) -> io::Result<()> {
    let _ = fchown(file, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
    if let Some(replaced) = replaced {
        let mode = replaced.mode() & file.metadata()?.mode();
        let _ = file.set_permissions(Permissions::from_mode(mode));
    }
    Ok(())
}

/// Makes a temporary directory in `parent` that no other user can enter.
pub(crate) fn create_private_directory(parent: &Pinned, prefix: &str) -> io::Result<(TempDir, Pinned)> {
    let directory = tempfile::Builder::new()
        .prefix(prefix)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent.path())?;
    // Another user may have put something else there before it was pinned.
    let pinned = Pinned::entry(directory.path())?;
    let metadata = pinned.metadata()?;
    let is_shared = metadata.mode() & WRITABLE_BY_OTHERS != 0 && metadata.uid() != geteuid().as_raw();
    if !metadata.is_dir() || is_shared {
        return Err(io::Error::other("someone else is changing it"));
    }
    Ok((directory, pinned))
}

/// Gives a tree of files to the caller of sudo, and lets nobody else write to it.
///
/// msprof-analyze refuses files that are another user's, or that others may write. Some file systems refuse both
/// changes, which is no error.
pub(crate) fn give_tree_to_caller(path: &Path) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            give_tree_to_caller(&entry?.path())?;
        }
    }
    let _ = fs::set_permissions(path, Permissions::from_mode(metadata.mode() & 0o755));
    let _ = lchown(path, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_links_of_root_of_this_user_and_of_the_caller_of_sudo_are_trusted() {
        assert!(is_trusted(ROOT_UID, 1000, None));
        assert!(is_trusted(1000, 1000, None));
        assert!(is_trusted(1000, ROOT_UID, Some(1000)));
        assert!(!is_trusted(1000, ROOT_UID, None));
        assert!(!is_trusted(1001, ROOT_UID, Some(1000)));
        assert!(!is_trusted(1001, 1000, None));
    }

    #[test]
    fn a_pinned_directory_is_still_reached_after_its_path_has_changed() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("before")).unwrap();
        let pinned = Pinned::directory(&root.path().join("before")).unwrap();
        fs::rename(root.path().join("before"), root.path().join("after")).unwrap();
        fs::write(pinned.path().join("file"), "").unwrap();
        assert!(root.path().join("after/file").exists());
    }

    #[test]
    fn a_loop_of_links_is_refused() {
        let root = tempfile::tempdir().unwrap();
        symlink("loop", root.path().join("loop")).unwrap();
        assert!(Pinned::directory(&root.path().join("loop")).is_err());
    }
}
