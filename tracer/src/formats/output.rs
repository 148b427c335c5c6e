//! An output file that is `FILE.partial` while it is written, and gets its name only when it is finished.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

pub struct Output {
    path: PathBuf,
    /// `None` for a device such as `/dev/null`, which is written as it is and must never be replaced.
    partial: Option<PathBuf>,
}

impl Output {
    /// Never writes through a link: the tracer is root, and the directory may be somebody else's.
    pub fn create(path: &Path) -> Result<(Self, File)> {
        let refuse =
            |what: &str| anyhow!("cannot write {}: it is {what}\nName a file with -o.", path.display());
        match fs::symlink_metadata(path).map(|found| found.file_type()) {
            Ok(kind) if kind.is_char_device() => {
                let file =
                    OpenOptions::new().write(true).open(path).map_err(|error| explain(path, &error))?;
                return Ok((Self { path: path.into(), partial: None }, file));
            }
            Ok(kind) if kind.is_symlink() => return Err(refuse("a symbolic link")),
            Ok(kind) if !kind.is_file() => return Err(refuse("not a regular file")),
            _ => {}
        }

        let mut partial = path.as_os_str().to_owned();
        partial.push(".partial");
        let partial = PathBuf::from(partial);
        if let Ok(earlier) =
            OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&partial)
            && matches!(earlier.try_lock(), Err(fs::TryLockError::WouldBlock))
        {
            bail!("another npu-trace is writing {}\nChoose another name with -o.", path.display());
        }
        // What is there is the remains of a capture that was killed, and this one replaces it.
        let _ = fs::remove_file(&partial);
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .open(&partial)
            .map_err(|error| explain(path, &error))?;
        // Both are courtesies, which some file systems refuse.
        let _ = file.try_lock();
        let _ = fchown(&file, sudo_id("SUDO_UID"), sudo_id("SUDO_GID"));
        Ok((Self { path: path.into(), partial: Some(partial) }, file))
    }

    /// Where the bytes are until [`Self::finish`].
    pub fn unfinished_path(&self) -> &Path {
        self.partial.as_deref().unwrap_or(&self.path)
    }

    pub fn finish(self) -> Result<PathBuf> {
        if let Some(partial) = &self.partial {
            fs::rename(partial, &self.path)
                .with_context(|| format!("the trace is in {}, which cannot be renamed", partial.display()))?;
        }
        Ok(self.path)
    }

    /// Removes a file that holds nothing of use. An earlier file of the same name stays as it was.
    pub fn discard(self) {
        if let Some(partial) = self.partial {
            let _ = fs::remove_file(partial);
        }
    }
}

fn sudo_id(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The cause of a failure to write `path` on the first line, and its remedy on the second.
pub fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    let (cause, remedy) = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            ("the disk is full".into(), "Free some space, or write to another disk with -o.")
        }
        ErrorKind::NotFound => {
            ("its directory does not exist".into(), "Create it, or choose another with -o.")
        }
        _ => (error.to_string(), "Choose a writable place with -o, such as -o /var/tmp/job.pftrace."),
    };
    anyhow!("cannot write {}: {cause}\n{remedy}", path.display())
}
