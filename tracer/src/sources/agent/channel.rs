//! The control socket. It is abstract and lives in the job's network namespace, so it needs no file in the job's
//! container, and it closes when the tracer dies.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};

use crate::target::Process;

/// How often a wait for a connection checks that the job is still alive.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(50);

/// A socket that listens in the job's network namespace.
pub struct Listener(OwnedFd);

/// A connection to the agent. It carries whole messages.
pub struct Channel(OwnedFd);

/// The result of a read that does not wait.
pub enum Received {
    /// A message of this many bytes.
    Message(usize),
    Nothing,
    /// The agent has closed the connection.
    End,
}

impl Listener {
    pub fn bind(process: &Process, name: &[u8]) -> io::Result<Self> {
        let namespace = File::open(process.path("ns/net"))?;
        let is_ours = namespace.metadata()?.ino() == std::fs::metadata("/proc/self/ns/net")?.ino();
        // A socket stays in the namespace that it was made in, so a short-lived thread enters that one and makes it.
        let create = || {
            if !is_ours {
                setns(&namespace, CloneFlags::CLONE_NEWNET)?;
            }
            socket::socket(
                AddressFamily::Unix,
                SockType::SeqPacket,
                SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
                None,
            )
        };
        let socket = thread::scope(|scope| scope.spawn(create).join()).unwrap_or(Err(Errno::EAGAIN))?;
        socket::bind(socket.as_raw_fd(), &UnixAddr::new_abstract(name)?)?;
        socket::listen(&socket, Backlog::MAXCONN)?;
        Ok(Self(socket))
    }

    /// Waits for the process itself to connect. A connection from any other process is closed.
    pub fn accept_from(&self, process: &Process, timeout: Duration) -> Option<Channel> {
        let deadline = Instant::now() + timeout;
        loop {
            let time_left = deadline.saturating_duration_since(Instant::now());
            if is_readable(&self.0, time_left.min(LIVENESS_INTERVAL))
                && let Ok(socket) = socket::accept4(&self.0, SockFlag::SOCK_CLOEXEC)
                && socket::getsockopt(&socket, sockopt::PeerCredentials)
                    .is_ok_and(|peer| peer.pid() as u32 == process.pid())
            {
                return Some(Channel(socket));
            }
            if Instant::now() >= deadline || !process.is_alive() {
                return None;
            }
        }
    }
}

impl Channel {
    /// Sends one message, and with it perhaps a file descriptor. It never waits.
    pub fn send(&self, message: &[u8], file: Option<BorrowedFd>) -> io::Result<()> {
        let descriptors = file.map(|file| [file.as_raw_fd()]);
        let rights = descriptors
            .as_ref()
            .map(|descriptors| ControlMessage::ScmRights(descriptors));
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        socket::sendmsg::<()>(
            self.0.as_raw_fd(),
            &[IoSlice::new(message)],
            rights.as_slice(),
            flags,
            None,
        )?;
        Ok(())
    }

    /// Waits until there is something to receive.
    pub fn wait(&self, timeout: Duration) {
        is_readable(&self.0, timeout);
    }

    pub fn receive(&self, message: &mut [u8]) -> Received {
        match socket::recv(self.0.as_raw_fd(), message, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => Received::Nothing,
            Ok(0) | Err(_) => Received::End,
            Ok(length) => Received::Message(length),
        }
    }
}

fn is_readable(socket: &OwnedFd, timeout: Duration) -> bool {
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], timeout).is_ok_and(|ready| ready > 0)
}
