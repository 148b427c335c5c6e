//! Removes the gate's directory after a `run` that was killed, or that a part of the job outlived.
//!
//! The job lives on, and would print an error at each exec about a preloaded library that has gone. So the sweeper is
//! a process of its own, which waits until no process uses the directory any more.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::Result;
use memchr::memmem::Finder;

use super::gate::Gate;

const SCAN_INTERVAL: Duration = Duration::from_millis(200);
/// One scan of `/proc` can miss a process that is started while it goes on.
const MIN_EMPTY_SCANS: u32 = 2;

/// Starts the sweeper, which does nothing until the returned pipe is closed.
///
/// The sweeper must not become our child, so call this before this process starts to adopt orphans.
pub(super) fn start(directory: &Path) -> Option<ChildStdin> {
    // The first process of a container adopts every orphan, and no process outlives it.
    if std::process::id() == 1 {
        return None;
    }
    let mut starter = Command::new("/proc/self/exe")
        .arg0("npu-trace")
        .arg("sweep")
        .arg(directory)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    let pipe = starter.stdin.take();
    // It exits as soon as it has forked the daemon.
    let _ = starter.wait();
    pipe
}

/// The whole work of the sweeper's process.
pub fn sweep(directory: &Path) -> Result<()> {
    nix::unistd::daemon(false, true)?;
    // Standard input ends when the parent and the tracer have both exited.
    io::copy(&mut io::stdin(), &mut io::sink())?;
    if !directory.exists() {
        return Ok(());
    }
    let mut empty_scans = 0;
    while empty_scans < MIN_EMPTY_SCANS {
        let process = find_process_using(directory)?;
        thread::sleep(SCAN_INTERVAL);
        match process {
            None => empty_scans += 1,
            Some(process) => {
                empty_scans = 0;
                wait_for_exit(&process);
            }
        }
    }
    Ok(Gate::remove(directory)?)
}

/// Returns the folder in `/proc` of a process that has the directory in its variables, or the library mapped.
///
/// A process that has set its title has overwritten its variables, and is found only by the library.
fn find_process_using(directory: &Path) -> io::Result<Option<PathBuf>> {
    let finder = Finder::new(directory.as_os_str().as_bytes());
    let names_directory = |file: PathBuf| fs::read(file).is_ok_and(|bytes| finder.find(&bytes).is_some());
    let mut processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    Ok(processes
        .find(|process| names_directory(process.join("environ")) || names_directory(process.join("maps"))))
}

/// A process that has ended has no program, even while nobody has reaped it.
fn wait_for_exit(process: &Path) {
    while process.join("exe").read_link().is_ok() {
        thread::sleep(SCAN_INTERVAL);
    }
}
