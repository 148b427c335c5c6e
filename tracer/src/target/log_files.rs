//! Where CANN writes its logs, and the logs of one trainer, which stay readable after it has died.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::environment::Environment;
use super::maps::Maps;
use super::process::{Process, open_regular};

/// The folder of CANN's logs, for a process with these variables.
pub fn cann_log_folder(variable: impl Fn(&str) -> Option<PathBuf>) -> Option<PathBuf> {
    variable("ASCEND_PROCESS_LOG_PATH")
        .or_else(|| Some(variable("ASCEND_WORK_PATH")?.join("log")))
        .or_else(|| Some(variable("HOME")?.join("ascend/log")))
}

/// The places that one trainer logs to.
pub struct LogFiles {
    /// The root directory of its container.
    root: OwnedFd,
    folder: Option<PathBuf>,
    /// Its standard output and error, where those are files.
    consoles: Vec<(PathBuf, File)>,
    inner_pid: u32,
    owner: u32,
    /// Files that were last written before this Unix time are those of an earlier process with its pid.
    started_at: i64,
}

impl LogFiles {
    pub fn of(process: &Process) -> Option<Self> {
        let environment = Environment::read(process, &Maps::read(process).ok()?);
        let working_directory = process.path("cwd").read_link().unwrap_or_default();
        let folder = cann_log_folder(|name| environment.get(name).map(PathBuf::from));
        let open_console = |descriptor: &str| {
            let link = process.path(descriptor);
            Some((link.read_link().ok()?, open_regular(&link).ok()?))
        };
        let uptime = process.start_time() / procfs::ticks_per_second();
        Some(Self {
            root: rustix::fs::open(
                process.path("root"),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .ok()?,
            folder: folder.map(|folder| working_directory.join(folder)),
            consoles: ["fd/1", "fd/2"].into_iter().filter_map(open_console).collect(),
            inner_pid: process.inner_pid(),
            owner: process.path("").metadata().ok()?.uid(),
            started_at: (procfs::boot_time_secs().ok()? + uptime) as i64 - 1,
        })
    }

    /// Its consoles, by the paths that it knows them by.
    pub fn consoles(&self) -> impl Iterator<Item = (PathBuf, File)> {
        let reopen = |(path, file): &(PathBuf, File)| Some((path.clone(), File::open(path_of(file)).ok()?));
        self.consoles.iter().filter_map(reopen)
    }

    /// Its plog files and its device's files.
    pub fn cann_logs(&self) -> Vec<(PathBuf, File)> {
        let kinds = self
            .folder
            .iter()
            .flat_map(|folder| ["run", "debug"].map(|kind| folder.join(kind)));
        let files = kinds
            .flat_map(|kind| self.list(&kind))
            .flat_map(|folder| self.list(&folder));
        let own_part = format!("-{}_", self.inner_pid);
        let is_own = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|name| name.to_string_lossy().contains(&own_part))
        };
        let open = |path: PathBuf| {
            let file = open_regular(&path_of(&self.find(&path)?)).ok()?;
            let metadata = file.metadata().ok()?;
            // The job chooses these paths, so it must not lead us to another user's file.
            let may_read = self.owner == 0 || metadata.uid() == self.owner;
            (may_read && metadata.mtime() >= self.started_at).then_some((path, file))
        };
        files.filter(is_own).filter_map(open).collect()
    }

    /// Follows the links in a path as the trainer would.
    fn find(&self, path: &Path) -> Option<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        rustix::fs::openat2(&self.root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()
    }

    fn list(&self, folder: &Path) -> Vec<PathBuf> {
        let entries = self
            .find(folder)
            .and_then(|found| path_of(&found).read_dir().ok());
        let names = entries
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name());
        let mut paths: Vec<PathBuf> = names.map(|name| folder.join(name)).collect();
        paths.sort();
        paths
    }
}

fn path_of(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}
