//! An output file that is `FILE.partial` while it is written, and gets its name only when it is finished.
//! Until then all that was there stays, also the `FILE.partial` of a run that was killed: this one is then `FILE.2.partial`.
//!
//! The tracer is root, and may write where others can too. So the directory is opened once, through no link of
//! another user's, and everything happens in that very directory, through no link at all.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::authorship::{Author, has_written};
use crate::model::Diagnostic;

pub struct Output {
    path: PathBuf,
    directory: File,
    /// `None` for a device such as `/dev/null`, which is written as it is, and must never be replaced.
    partial: Option<(PathBuf, File)>,
    author: Author,
}

impl Output {
    pub fn create(path: &Path) -> Result<(Self, File)> {
        Self::create_as(Author::current().clone(), path)
    }

    pub fn create_as(author: Author, path: &Path) -> Result<(Self, File)> {
        let refuse = |what: &str| {
            anyhow!(
                Diagnostic::new(format!("cannot write {}: it is {what}", path.display()))
                    .with_advice("Name a file with -o.")
            )
        };
        let ends_in_a_name =
            !path.as_os_str().as_encoded_bytes().ends_with(b"/") && path.file_name().is_some();
        let parent = if ends_in_a_name {
            path.parent().unwrap_or(path)
        } else {
            path
        };
        let directory = open_directory(Path::new("."), parent, 16).map_err(|error| explain(path, &error))?;
        let mut output = Self {
            path: path.into(),
            directory,
            partial: None,
            author,
        };

        let existing =
            open_in_place(&output.pinned(path)).and_then(|file| Ok((file.metadata()?.file_type(), file)));
        let file = match existing {
            _ if !ends_in_a_name => return Err(refuse("a directory")),
            Ok((kind, device)) if kind.is_char_device() => File::options().write(true).open(handle(&device)),
            Ok((kind, _)) if kind.is_symlink() => return Err(refuse("a symbolic link")),
            Ok((kind, _)) if !kind.is_file() => return Err(refuse("not a regular file")),
            _ if !output.may_take_its_name() => bail!(output.author.refusal(path)),
            _ if output
                .other_partials()
                .iter()
                .any(|(_, held)| is_being_written(held)) =>
            {
                bail!(
                    Diagnostic::new(format!("another npu-trace is writing {}", path.display()))
                        .with_advice("Choose another name with -o.")
                )
            }
            _ => output.create_partial(),
        };
        Ok((output, file.map_err(|error| explain(path, &error))?))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file that has its name now.
    fn earlier(&self) -> Option<File> {
        hold_regular(&self.pinned(&self.path))
    }

    fn may_take_its_name(&self) -> bool {
        self.earlier()
            .is_none_or(|held| self.author.may_replace(&handle(&held)))
    }

    fn other_partials(&self) -> Vec<(PathBuf, File)> {
        let own = self.pinned(&self.unfinished_path());
        let entries = fs::read_dir(handle(&self.directory))
            .into_iter()
            .flatten()
            .flatten();
        entries
            .map(|entry| entry.path())
            .filter(|path| *path != own && is_partial_of(path, &self.path))
            .filter_map(|path| hold_regular(&path).map(|held| (path, held)))
            .collect()
    }

    /// What killed runs of this command have left.
    fn remains(&self) -> impl Iterator<Item = PathBuf> {
        let is_left =
            |held: &File| has_written(&self.author.command, &handle(held)) && !is_being_written(held);
        self.other_partials()
            .into_iter()
            .filter(move |(_, held)| is_left(held))
            .map(|(path, _)| path)
    }

    /// A file with something in it that [`Self::finish`] would do away with.
    pub fn superseded(&self) -> Option<PathBuf> {
        let is_filled = self
            .earlier()
            .is_some_and(|it| it.metadata().is_ok_and(|it| it.len() > 0));
        let remains = || Some(self.path.with_file_name(self.remains().next()?.file_name()?));
        is_filled.then(|| self.path.clone()).or_else(remains)
    }

    fn create_partial(&mut self) -> io::Result<File> {
        let mut nth = 1;
        let (path, file) = loop {
            let ending = if nth == 1 {
                "partial".into()
            } else {
                format!("{nth}.partial")
            };
            let path = self.path.with_added_extension(ending);
            match File::create_new(self.pinned(&path)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => nth += 1,
                outcome => break (path, outcome?),
            }
        };
        // These are courtesies, which some file systems refuse. What was private stays so.
        let _ = file.try_lock();
        let _ = fchown(&file, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
        if let Some(earlier) = self.earlier() {
            let mode = earlier.metadata()?.mode() & file.metadata()?.mode();
            let _ = file.set_permissions(Permissions::from_mode(mode));
        }
        self.partial = Some((path, file.try_clone()?));
        Ok(file)
    }

    /// A file with no name on the output's disk, for what is still to be merged into it.
    pub fn scratch_file(&self) -> io::Result<File> {
        if self.partial.is_none() {
            tempfile::tempfile()
        } else {
            tempfile::tempfile_in(handle(&self.directory))
        }
    }

    /// The file of this name in the directory that was opened, whatever has happened to the path since.
    fn pinned(&self, path: &Path) -> PathBuf {
        handle(&self.directory).join(path.file_name().unwrap_or_default())
    }

    /// Where the bytes are until [`Self::finish`].
    pub fn unfinished_path(&self) -> PathBuf {
        self.partial.as_ref().map_or(&self.path, |(path, _)| path).clone()
    }

    pub fn finish(self) -> Result<PathBuf> {
        let Some((partial, file)) = &self.partial else {
            return Ok(self.path);
        };
        // A network's disk may tell only now that it is full, and the earlier file must outlive that.
        if let Some(error) = file
            .sync_data()
            .err()
            .filter(|it| it.kind() != ErrorKind::InvalidInput)
        {
            return Err(explain(partial, &error));
        }
        ensure!(
            self.may_take_its_name(),
            Diagnostic::new(format!(
                "the result is in {}, as something else has written {} meanwhile",
                partial.display(),
                self.path.display()
            ))
            .with_advice("Rename it.")
        );
        fs::rename(self.pinned(partial), self.pinned(&self.path))
            .with_context(|| format!("the result is in {}, which cannot be renamed", partial.display()))?;
        self.remains().for_each(|path| _ = fs::remove_file(path));
        Ok(self.path)
    }

    /// Removes a file that holds nothing of use. An earlier file of the same name stays as it was.
    pub fn discard(self) {
        if let Some((partial, _)) = &self.partial {
            let _ = fs::remove_file(self.pinned(partial));
        }
    }
}

/// By their names alone: whether `path` is `FILE.partial` or `FILE.2.partial`, where `finished` is `FILE`.
pub fn is_partial_of(path: &Path, finished: &Path) -> bool {
    let [name, finished] = [path, finished].map(|it| it.file_name().unwrap_or_default().as_encoded_bytes());
    match name
        .strip_prefix(finished)
        .and_then(|rest| rest.strip_suffix(b".partial"))
    {
        Some([]) => true,
        Some([b'.', number @ ..]) => !number.is_empty() && number.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}

fn hold_regular(path: &Path) -> Option<File> {
    open_in_place(path)
        .ok()
        .filter(|file| file.metadata().is_ok_and(|metadata| metadata.is_file()))
}

fn is_being_written(held: &File) -> bool {
    File::open(handle(held)).is_ok_and(|file| matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)))
}

pub fn handle(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Takes hold of whatever has this name, a link too, without acting on it.
pub fn open_in_place(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
        .open(path)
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
    if directory.metadata()?.is_dir() {
        Ok(())
    } else {
        Err(ErrorKind::NotADirectory.into())
    }
}

pub fn sudo_id(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The cause of a failure to write `path` on the first line, and its remedy on the second.
pub fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    let (cause, remedy) = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => (
            "the disk is full".into(),
            "Free some space, or write to another disk with -o.",
        ),
        ErrorKind::NotFound if !path.parent().is_some_and(Path::exists) => (
            "its directory does not exist".into(),
            "Create it, or choose another with -o.",
        ),
        _ => (
            error.to_string(),
            "Choose a writable place with -o, such as -o /var/tmp/job.pftrace.",
        ),
    };
    anyhow!(Diagnostic::new(format!("cannot write {}: {cause}", path.display())).with_advice(remedy))
}
