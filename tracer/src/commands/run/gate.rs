//! The tracer's side of the library that is preloaded into the job.
//!
//! When a process opens an NPU, the library connects to our socket, and waits until the connection is closed.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::statvfs::{FsFlags, statvfs};
use tracer_analysis::model::{Diagnose, Diagnostic};
use tracer_common::gate::SOCKET_VARIABLE;

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/gate.so"));
const LIBRARY_NAME: &str = "libnpu-trace-gate.so";
const SOCKET_NAME: &str = "socket";
/// In order of preference. Hardened hosts mount some of them with `noexec`.
const TEMPORARY_DIRECTORIES: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/run"];

/// A temporary directory with the library, and the socket at which the job's processes wait.
pub struct Gate {
    directory: PathBuf,
    listener: UnixListener,
}

/// A process that waits at the gate.
pub(super) struct HeldProcess {
    pub pid: u32,
    /// The process goes on when this is dropped.
    pub connection: UnixStream,
}

impl Gate {
    /// The directory outlives the gate. [`Self::remove`] removes it.
    pub(super) fn create() -> Result<Self> {
        TEMPORARY_DIRECTORIES
            .into_iter()
            .filter(|parent| allows_code(parent))
            .find_map(|parent| Self::create_in(parent).ok())
            .diagnose(|| {
                Diagnostic::new("no temporary directory is writable and allows code to be loaded")
                    .with_advice("Start the job yourself, and use attach.")
            })
    }

    fn create_in(parent: impl AsRef<Path>) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("npu-trace-").tempdir_in(parent)?;
        let library = directory.path().join(LIBRARY_NAME);
        let socket = directory.path().join(SOCKET_NAME);
        fs::write(&library, LIBRARY)?;
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        // The job may run as any user, so everyone may load the library and connect.
        fs::set_permissions(&library, Permissions::from_mode(0o755))?;
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        fs::set_permissions(directory.path(), Permissions::from_mode(0o711))?;
        Ok(Self {
            directory: directory.keep(),
            listener,
        })
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    /// Removes a gate's directory. It deletes no file but the two that [`Self::create`] made.
    pub(super) fn remove(directory: &Path) -> io::Result<()> {
        fs::remove_file(directory.join(LIBRARY_NAME))?;
        fs::remove_file(directory.join(SOCKET_NAME))?;
        fs::remove_dir(directory)
    }

    /// Makes the command load our library, before those that the user already has in `LD_PRELOAD`.
    pub(super) fn preload_into(&self, command: &mut Command, other_libraries: Option<&OsStr>) {
        let mut libraries = OsString::from(self.directory.join(LIBRARY_NAME));
        if let Some(others) = other_libraries {
            libraries.push(":");
            libraries.push(others);
        }
        command.env("LD_PRELOAD", libraries);
        command.env(
            OsStr::from_bytes(SOCKET_VARIABLE.to_bytes()),
            self.directory.join(SOCKET_NAME),
        );
    }

    /// The next process that waits, if there is one. It never blocks.
    pub(super) fn accept(&self) -> Option<HeldProcess> {
        let (connection, _) = self.listener.accept().ok()?;
        let peer = getsockopt(&connection, PeerCredentials).ok()?;
        let pid = peer.pid().try_into().ok()?;
        Some(HeldProcess { pid, connection })
    }
}

fn allows_code(directory: &str) -> bool {
    statvfs(directory).is_ok_and(|file_system| !file_system.flags().contains(FsFlags::ST_NOEXEC))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_connects_is_known_by_its_pid() {
        let parent = tempfile::tempdir().unwrap();
        let gate = Gate::create_in(&parent).unwrap();
        assert!(gate.accept().is_none());

        let _waiting = UnixStream::connect(gate.directory.join(SOCKET_NAME)).unwrap();

        assert_eq!(gate.accept().unwrap().pid, std::process::id());
    }

    #[test]
    fn the_users_own_preloaded_libraries_stay() {
        let parent = tempfile::tempdir().unwrap();
        let gate = Gate::create_in(&parent).unwrap();
        let mut command = Command::new("python");

        gate.preload_into(&mut command, Some("libjemalloc.so".as_ref()));

        let expected = format!("{}/{LIBRARY_NAME}:libjemalloc.so", gate.directory.display());
        let mut variables = command.get_envs();
        assert!(variables.any(|(name, value)| name == "LD_PRELOAD" && value == Some(expected.as_ref())));
    }

    #[test]
    fn removing_a_gate_deletes_no_other_file() {
        let parent = tempfile::tempdir().unwrap();
        let gate = Gate::create_in(&parent).unwrap();
        let other = gate.directory.join("other");
        fs::write(&other, "").unwrap();

        assert!(Gate::remove(&gate.directory).is_err());

        assert!(other.exists());
    }
}
