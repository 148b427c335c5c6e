//! Removes the gate's directory after a `run` that was killed, or that a part of the job outlived.
//!
//! The job lives on, and would complain at each exec of a preloaded library that has gone. So the sweeper is a process
//! of its own, which waits until nothing names the directory any more.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::Result;

use super::Gate;

const PAUSE: Duration = Duration::from_millis(200);

/// The sweeper does nothing while this is held. It is no child of ours, so it must start before we adopt orphans.
pub(super) fn start(directory: &Path) -> Option<ChildStdin> {
    // The first process of a container adopts all, and nothing outlives it.
    if std::process::id() == 1 {
        return None;
    }
    let mut command = Command::new("/proc/self/exe");
    command.arg0("npu-trace").arg("sweep").arg(directory);
    let mut starter = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    let leash = starter.stdin.take();
    let _ = starter.wait();
    leash
}

pub fn sweep(directory: &Path) -> Result<()> {
    nix::unistd::daemon(false, true)?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    if !directory.exists() {
        return Ok(());
    }
    // One look can miss a process that is started while it goes on.
    let mut empty_looks = 0;
    while empty_looks < 2 {
        let user = find_user(directory)?;
        empty_looks = if user.is_none() { empty_looks + 1 } else { 0 };
        thread::sleep(PAUSE);
        // A process that has ended has no program, also while nobody has reaped it.
        while user
            .as_ref()
            .is_some_and(|process| process.join("exe").read_link().is_ok())
        {
            thread::sleep(PAUSE);
        }
    }
    Ok(Gate::remove(directory)?)
}

/// The folder in `/proc` of a process that has the directory in its variables. One that set its title has wiped
/// those, and still has the library mapped.
fn find_user(directory: &Path) -> io::Result<Option<PathBuf>> {
    let name = memchr::memmem::Finder::new(directory.as_os_str().as_bytes());
    let names_it = |file: PathBuf| fs::read(file).is_ok_and(|bytes| name.find(&bytes).is_some());
    let mut processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    Ok(processes.find(|process| names_it(process.join("environ")) || names_it(process.join("maps"))))
}
