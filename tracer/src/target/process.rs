//! A process, seen through `/proc`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::sys::time::TimeValLike;
use nix::time::ClockId;
use nix::unistd::Pid;
use tracer_analysis::model::{Diagnostic, NotRunning};

/// The kernel's own limit on the symbolic links in one path.
const MAX_LINKS: u32 = 40;
const MAX_TEXT_BYTES: u64 = 64 << 10;

/// A process on this host, which was running when it was opened.
#[derive(Clone, Debug)]
pub struct Process {
    pid: u32,
    inner_pid: u32,
    /// Tells this process from a later one with its pid.
    start_time: u64,
}

/// A `status` file. Its fields differ from kernel to kernel, so they are looked up by name.
pub struct Status(String);

impl Status {
    pub fn read(directory: &Path) -> io::Result<Self> {
        fs::read(directory.join("status")).map(|bytes| Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
            .map(str::trim)
    }

    /// The last number of a field. For `NSpid`, that is the id in the task's own namespace.
    pub fn number(&self, name: &str) -> Option<u32> {
        self.field(name)?.split_whitespace().next_back()?.parse().ok()
    }

    pub fn name(&self) -> &str {
        self.field("Name").unwrap_or_default()
    }

    pub fn has_shadow_stack(&self) -> bool {
        self.field("x86_Thread_features")
            .is_some_and(|features| features.contains("shstk"))
    }

    pub fn state(&self) -> char {
        self.field("State")
            .and_then(|state| state.chars().next())
            .unwrap_or('?')
    }
}

impl Process {
    pub fn open(pid: u32) -> Result<Self> {
        let status = match Status::read(Path::new(&format!("/proc/{pid}"))) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!(NotRunning(
                    Diagnostic::new(format!("there is no process {pid}")).with_advice(
                        "Find the trainer with `npu-trace list`. From the host, use its pid on the host, \
                 not the one that it has in its container."
                    )
                ))
            }
            status => status.with_context(|| format!("cannot read /proc/{pid}/status"))?,
        };
        if let Some(owner) = status.number("Tgid").filter(|owner| *owner != pid) {
            bail!(
                Diagnostic::new(format!("{pid} is a thread, not a process"))
                    .with_advice(format!("Try: npu-trace attach --pid {owner}"))
            );
        }
        let Some(start_time) = start_time_if_alive(pid) else {
            bail!(
                Diagnostic::new(format!("process {pid} has exited"))
                    .with_advice("Attach to a trainer that is still running.")
            );
        };
        Ok(Self {
            pid,
            inner_pid: status.number("NSpid").unwrap_or(pid),
            start_time,
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Opens a process that was found earlier. It is `None` if that has exited, even if another now has its pid.
    pub fn open_again(pid: u32, start_time: u64) -> Option<Self> {
        Self::open(pid)
            .ok()
            .filter(|process| process.start_time == start_time)
    }

    pub fn start_time(&self) -> u64 {
        self.start_time
    }

    /// The pid in the process's own namespace.
    pub fn inner_pid(&self) -> u32 {
        self.inner_pid
    }

    pub fn path(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.pid).into()
    }

    pub fn status(&self) -> io::Result<Status> {
        Status::read(&self.path(""))
    }

    pub fn is_alive(&self) -> bool {
        start_time_if_alive(self.pid) == Some(self.start_time)
    }

    /// The CPU time of all its threads, in nanoseconds.
    pub fn cpu_time(&self) -> Option<i64> {
        let time = ClockId::pid_cpu_clock_id(Pid::from_raw(self.pid as i32))
            .and_then(ClockId::now)
            .ok()?;
        Some(time.num_nanoseconds())
    }

    /// The ids of its threads, as we see them.
    pub fn threads(&self) -> Vec<u32> {
        let entries = fs::read_dir(self.path("task")).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect()
    }

    /// The paths of its open files, as it knows them.
    pub(super) fn open_files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = fs::read_dir(self.path("fd")).into_iter().flatten().flatten();
        entries.filter_map(|entry| fs::read_link(entry.path()).ok())
    }

    /// A number that processes share if they share a network. It is 0 if it cannot be read.
    pub(super) fn network_namespace(&self) -> u64 {
        self.path("ns/net")
            .metadata()
            .map_or(0, |metadata| metadata.ino())
    }

    /// The text of `/proc/PID/task/TID/NAME`.
    pub fn thread_text(&self, tid: u32, name: &str) -> Option<String> {
        let bytes = fs::read(self.path(&format!("task/{tid}/{name}"))).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_end().into())
    }

    pub fn thread_status(&self, tid: u32) -> io::Result<Status> {
        Status::read(&self.path(&format!("task/{tid}")))
    }

    pub fn memory(&self) -> io::Result<File> {
        File::open(self.path("mem"))
    }

    pub fn read_memory<const N: usize>(&self, address: u64) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.memory()?.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    /// Follows the links in `path` as the process would, inside its own root. The result has none.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let parts = |path: &Path| -> Vec<OsString> {
            let named = path
                .components()
                .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
            named.rev().map(|part| part.as_os_str().into()).collect()
        };
        let mut resolved = PathBuf::from("/");
        // The parts that are still to be followed, with the next one last.
        let mut rest = parts(path);
        let mut links = 0;
        while let Some(part) = rest.pop() {
            if part == ".." {
                resolved.pop();
                continue;
            }
            resolved.push(part);
            match fs::read_link(self.in_root(&resolved)) {
                Ok(_) if links == MAX_LINKS => return None,
                Ok(target) => {
                    links += 1;
                    resolved.pop();
                    if target.is_absolute() {
                        resolved = "/".into();
                    }
                    rest.extend(parts(&target));
                }
                // This part exists, and is not a link.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                Err(_) => return None,
            }
        }
        Some(resolved)
    }

    /// Opens a regular file by the path that the process knows it by.
    pub fn open_file(&self, path: &Path) -> Option<File> {
        open_regular(&self.in_root(&self.resolve(path)?)).ok()
    }

    /// The start of a text file, by the path that the process knows it by.
    pub fn read_text(&self, path: &Path) -> Option<String> {
        let mut bytes = Vec::new();
        self.open_file(path)?
            .take(MAX_TEXT_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The path by which we reach what the process calls `path`.
    pub fn in_root(&self, path: &Path) -> PathBuf {
        self.path("root").join(path.strip_prefix("/").unwrap_or(path))
    }
}

/// Opens for reading only what is a regular file: opening a device or a pipe of the job's could act or block.
pub(super) fn open_regular(path: &Path) -> io::Result<File> {
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

fn start_time_if_alive(pid: u32) -> Option<u64> {
    let stat = procfs::process::Process::new(pid.try_into().ok()?)
        .and_then(|process| process.stat())
        .ok()?;
    (!matches!(stat.state, 'Z' | 'X')).then_some(stat.starttime)
}
