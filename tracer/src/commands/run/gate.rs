//! The tracer's side of the preloaded library: a process that connects is held until its connection is dropped.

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

pub struct Gate {
    pub(super) directory: PathBuf,
    listener: UnixListener,
}

impl Gate {
    pub(super) fn create() -> Result<Self> {
        let runs_code = |path: &&str| statvfs(*path).is_ok_and(|it| !it.flags().contains(FsFlags::ST_NOEXEC));
        let mut attempts = ["/tmp", "/var/tmp", "/dev/shm", "/run"]
            .into_iter()
            .filter(runs_code)
            .map(Self::create_in);
        attempts.find_map(Result::ok).diagnose(|| {
            Diagnostic::new("no temporary directory is writable and allows code to be loaded")
                .with_advice("Start the job yourself, and use attach.")
        })
    }

    /// The job may run as anyone, so all may read the library and connect.
    fn create_in(parent: &str) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("npu-trace-").tempdir_in(parent)?;
        let [library, socket] = [LIBRARY_NAME, SOCKET_NAME].map(|name| directory.path().join(name));
        fs::write(&library, LIBRARY)?;
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        for (path, mode) in [(&*library, 0o755), (&socket, 0o666), (directory.path(), 0o711)] {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(Self {
            directory: directory.keep(),
            listener,
        })
    }

    /// Takes out only what [`Self::create`] put in.
    pub(super) fn remove(directory: &Path) -> io::Result<()> {
        [LIBRARY_NAME, SOCKET_NAME]
            .iter()
            .try_for_each(|name| fs::remove_file(directory.join(name)))?;
        fs::remove_dir(directory)
    }

    pub(super) fn put_before(&self, command: &mut Command, preloaded: Option<&OsStr>) {
        let mut libraries = OsString::from(self.directory.join(LIBRARY_NAME));
        preloaded
            .into_iter()
            .flat_map(|others| [":".as_ref(), others])
            .for_each(|part| libraries.push(part));
        command.env("LD_PRELOAD", libraries);
        command.env(
            OsStr::from_bytes(SOCKET_VARIABLE.to_bytes()),
            Path::new(&self.directory).join(SOCKET_NAME),
        );
    }

    /// The next process that waits, by its pid.
    pub(super) fn accept(&self) -> Option<(u32, UnixStream)> {
        let (stream, _) = self.listener.accept().ok()?;
        Some((
            getsockopt(&stream, PeerCredentials).ok()?.pid().try_into().ok()?,
            stream,
        ))
    }
}
