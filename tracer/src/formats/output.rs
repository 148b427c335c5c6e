//! An output file that is `FILE.partial` while it is written, and gets its name only when it is finished.
//!
//! The tracer is root, and may write where others can too. So the directory is opened once, through no link of
//! another user's, and everything happens in that very directory, through no link at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown, lchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

pub struct Output {
    path: PathBuf,
    directory: File,
    /// A device such as `/dev/null` is written as it is, and must never be replaced.
    is_device: bool,
}

impl Output {
    pub fn create(path: &Path) -> Result<(Self, File)> {
        let refuse =
            |what: &str| anyhow!("cannot write {}: it is {what}\nName a file with -o.", path.display());
        let ends_in_a_name =
            !path.as_os_str().as_encoded_bytes().ends_with(b"/") && path.file_name().is_some();
        let parent = if ends_in_a_name { path.parent().unwrap_or(path) } else { path };
        let directory = open_directory(Path::new("."), parent, 16).map_err(|error| explain(path, &error))?;
        let mut output = Self { path: path.into(), directory, is_device: false };

        let existing =
            open_in_place(&output.pinned(path)).and_then(|file| Ok((file.metadata()?.file_type(), file)));
        let file = match existing {
            _ if !ends_in_a_name => return Err(refuse("a directory")),
            Ok((kind, device)) if kind.is_char_device() => {
                output.is_device = true;
                File::options().write(true).open(handle(&device))
            }
            Ok((kind, _)) if kind.is_symlink() => return Err(refuse("a symbolic link")),
            Ok((kind, _)) if !kind.is_file() => return Err(refuse("not a regular file")),
            _ if output.is_being_written() => {
                bail!("another npu-trace is writing {}\nChoose another name with -o.", path.display())
            }
            _ => output.create_partial(),
        };
        Ok((output, file.map_err(|error| explain(path, &error))?))
    }

    fn is_being_written(&self) -> bool {
        let partial = open_in_place(&self.pinned(&self.unfinished_path())).ok();
        let partial = partial.filter(|file| file.metadata().is_ok_and(|metadata| metadata.is_file()));
        let partial = partial.and_then(|file| File::open(handle(&file)).ok());
        partial.is_some_and(|file| matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)))
    }

    /// Anything that is there is the remains of a capture that was killed, and this one replaces it.
    fn create_partial(&self) -> io::Result<File> {
        let partial = self.pinned(&self.unfinished_path());
        let _ = fs::remove_file(&partial);
        let file = File::options().write(true).create_new(true).open(&partial)?;
        // Both are courtesies, which some file systems refuse.
        let _ = file.try_lock();
        let _ = fchown(&file, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
        Ok(file)
    }

    /// A file with no name on the output's disk, for what is still to be merged into it.
    pub fn scratch_file(&self) -> io::Result<File> {
        if self.is_device { tempfile::tempfile() } else { tempfile::tempfile_in(handle(&self.directory)) }
    }

    /// The file of this name in the directory that was opened, whatever has happened to the path since.
    fn pinned(&self, path: &Path) -> PathBuf {
        handle(&self.directory).join(path.file_name().unwrap_or_default())
    }

    /// Where the bytes are until [`Self::finish`].
    pub fn unfinished_path(&self) -> PathBuf {
        if self.is_device { self.path.clone() } else { self.path.with_added_extension("partial") }
    }

    pub fn finish(self) -> Result<PathBuf> {
        if !self.is_device {
            let partial = self.unfinished_path();
            fs::rename(self.pinned(&partial), self.pinned(&self.path))
                .with_context(|| format!("the trace is in {}, which cannot be renamed", partial.display()))?;
        }
        Ok(self.path)
    }

    /// Removes a file that holds nothing of use. An earlier file of the same name stays as it was.
    pub fn discard(self) {
        if !self.is_device {
            let _ = fs::remove_file(self.pinned(&self.unfinished_path()));
        }
    }
}

pub fn handle(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Takes hold of whatever has this name, a link too, without acting on it.
pub fn open_in_place(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)
}

/// Follows only links that belong to root or to the user who called sudo.
pub fn open_directory(from: &Path, path: &Path, links_left: u32) -> io::Result<File> {
    let mut directory = open_in_place(&from.join("."))?;
    for part in path.components().filter(|part| *part != Component::CurDir) {
        let place = handle(&directory).join(part);
        let next = open_in_place(&place)?;
        let metadata = next.metadata()?;
        directory = if !metadata.is_symlink() {
            next
        } else if links_left > 0 && [Some(0), sudo_id("SUDO_UID")].contains(&Some(metadata.uid())) {
            let target = nix::fcntl::readlinkat(&next, "")?;
            open_directory(&handle(&directory), Path::new(&target), links_left - 1)?
        } else {
            let name = part.as_os_str().display();
            return Err(io::Error::other(format!(
                "{name} is a symbolic link that belongs to another user, or a loop"
            )));
        };
    }
    Ok(directory)
}

/// Makes the directories of a path that are not there, for the user who called sudo.
pub fn create_directories(path: &Path) -> io::Result<()> {
    let mut directory = open_in_place(Path::new("."))?;
    for part in path.components() {
        let place = handle(&directory).join(part);
        if open_in_place(&place).is_err() {
            fs::create_dir(&place)?;
            let _ = lchown(&place, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
        }
        directory = open_directory(&handle(&directory), part.as_ref(), 16)?;
    }
    if directory.metadata()?.is_dir() { Ok(()) } else { Err(ErrorKind::NotADirectory.into()) }
}

pub fn sudo_id(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The cause of a failure to write `path` on the first line, and its remedy on the second.
pub fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    let (cause, remedy) = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            ("the disk is full".into(), "Free some space, or write to another disk with -o.")
        }
        ErrorKind::NotFound if !path.parent().is_some_and(Path::exists) => {
            ("its directory does not exist".into(), "Create it, or choose another with -o.")
        }
        _ => (error.to_string(), "Choose a writable place with -o, such as -o /var/tmp/job.pftrace."),
    };
    anyhow!("cannot write {}: {cause}\n{remedy}", path.display())
}
