//! The control socket, through which a later command reaches a running monitor.
//!
//! A connection carries one line of JSON each way. The request is a [`MonitorCommand`], or `null` for the status alone.
//! The answer is the [`MonitorStatus`]. This format stays, so that a new release can stop the monitor of an old one.
//!
//! The socket is abstract, so it needs no directory and leaves nothing behind. It belongs to a network namespace.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time;
use tracer_analysis::model::Diagnostic;

use super::status::MonitorStatus;
use crate::os::runtime;
use crate::worker::monitor::MonitorCommand;

/// A monitor's socket has this name, followed by a random number.
const NAME_PREFIX: &str = "npu-trace-monitor-";
/// How long either end waits for the other.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(50);
const MAX_LINE_BYTES: u64 = 64 << 20;

/// Carries out a command, if there is one, and returns the status. It runs on the runtime, so it must not block.
type RequestHandler = Arc<dyn Fn(Option<MonitorCommand>) -> MonitorStatus + Send + Sync>;

/// The name of a monitor's control socket.
pub(super) struct MonitorAddress(String);

/// A connection to a monitor, which is good for one request.
pub(super) struct MonitorConnection(UnixStream);

/// Opens this process's control socket, and serves it until the process ends. `handler` must not block.
pub(super) fn listen(
    handler: impl Fn(Option<MonitorCommand>) -> MonitorStatus + Send + Sync + 'static,
) -> Result<()> {
    let name = format!("{NAME_PREFIX}{:016x}", RandomState::new().hash_one(0));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    let runtime = runtime::handle()?;
    let _context = runtime.enter();
    let listener = tokio::net::UnixListener::from_std(listener)?;
    let poll_accept =
        move |context: &mut task::Context| listener.poll_accept(context).map_ok(|(stream, _)| stream);
    runtime.spawn(accept_clients(poll_accept, Arc::new(handler)));
    Ok(())
}

async fn accept_clients(
    mut poll_accept: impl FnMut(&mut task::Context) -> Poll<io::Result<tokio::net::UnixStream>>,
    handler: RequestHandler,
) {
    loop {
        match std::future::poll_fn(&mut poll_accept).await {
            Ok(stream) if check_peer(&stream).is_ok() => {
                // A failure concerns this client alone, which reports it.
                tokio::spawn(time::timeout(
                    ANSWER_TIMEOUT,
                    serve_client(stream, handler.clone()),
                ));
            }
            Ok(_) => {}
            // The cause may pass, such as a lack of descriptors. `--stop` must work again after that.
            Err(_) => time::sleep(ACCEPT_RETRY_PAUSE).await,
        }
    }
}

async fn serve_client(mut stream: tokio::net::UnixStream, handler: RequestHandler) -> Result<()> {
    let mut request = String::new();
    tokio::io::BufReader::new((&mut stream).take(MAX_LINE_BYTES))
        .read_line(&mut request)
        .await?;
    let status = handler(serde_json::from_str(&request)?);
    Ok(stream.write_all(&json_line(&status)?).await?)
}

/// Any user can bind or connect to an abstract name. So each end accepts only root and its own user.
fn check_peer(stream: &impl AsFd) -> Result<()> {
    let peer = getsockopt(stream, sockopt::PeerCredentials)?.uid();
    ensure!(
        peer == 0 || peer == nix::unistd::geteuid().as_raw(),
        "it is another user's"
    );
    Ok(())
}

fn json_line(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

impl MonitorAddress {
    /// The addresses of the monitors in this network namespace.
    pub fn all() -> Result<Vec<Self>> {
        let table = fs::read("/proc/net/unix").context("cannot list the sockets")?;
        let table = String::from_utf8_lossy(&table);
        // The table also has a line with the same name for each open connection.
        let names: BTreeSet<&str> = table
            .lines()
            .filter_map(|line| line.rsplit_once(" @").map(|(_, name)| name))
            .filter(|name| name.starts_with(NAME_PREFIX))
            .collect();
        Ok(names.into_iter().map(|name| Self(name.into())).collect())
    }

    pub fn connect(&self) -> Result<MonitorConnection> {
        let address = SocketAddr::from_abstract_name(&self.0)?;
        let stream = UnixStream::connect_addr(&address).context("the monitor has ended")?;
        check_peer(&stream)?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        stream.set_write_timeout(Some(ANSWER_TIMEOUT))?;
        Ok(MonitorConnection(stream))
    }

    pub fn is_listening(&self) -> bool {
        self.connect().is_ok()
    }
}

impl MonitorConnection {
    /// Sends a command, if there is one, and returns the status. The monitor answers before the command has any effect.
    pub fn request(self, command: Option<MonitorCommand>) -> Result<MonitorStatus, Diagnostic> {
        self.send_and_receive(command).map_err(|_| {
            Diagnostic::new(format!("{} does not answer", self.monitor_name()))
                .with_advice("It may be of another version, or stopped: `kill -CONT` lets it go on.")
        })
    }

    fn send_and_receive(&self, command: Option<MonitorCommand>) -> Result<MonitorStatus> {
        let mut stream = &self.0;
        stream.write_all(&json_line(&command)?)?;
        let mut answer = String::new();
        io::BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut answer)?;
        Ok(serde_json::from_str(&answer)?)
    }

    fn monitor_name(&self) -> String {
        match getsockopt(&self.0, sockopt::PeerCredentials) {
            // The kernel gives 0 for a process outside our PID namespace.
            Ok(peer) if peer.pid() > 0 => format!("monitor {}", peer.pid()),
            _ => "a monitor".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::sync::mpsc;

    use serde_json::{Value, json};

    use super::*;

    /// A status as every release writes it.
    fn status_json() -> Value {
        json!({
            "pid": 7,
            "started_ns": 1,
            "tuning": { "interval": 2, "kinds": ["Kernel"], "filter": {} },
            "has_agent": true,
            "flight": {
                "keep_steps": 5,
                "slow_step": { "TimesTheMedian": 1.5 },
                "hang": 3,
                "directory": ".",
                "pause": 4,
                "max_bytes": 6,
            },
            "sinks": [{ "name": "out", "lost": 1, "error": "cause\nadvice" }],
            "ranks": [],
            "figures": [],
            "dumps": 0,
            "last_dump": null,
        })
    }

    fn status() -> MonitorStatus {
        serde_json::from_value(status_json()).unwrap()
    }

    #[test]
    fn the_names_on_the_wire_stay() {
        assert_eq!(json!(status()), status_json());
        let commands = [
            MonitorCommand::Update(status().live),
            MonitorCommand::Dump,
            MonitorCommand::Stop,
        ];
        assert_eq!(
            json!(commands),
            json!([{ "Tune": status_json()["tuning"] }, "Dump", "Stop"])
        );
    }

    #[test]
    fn a_monitor_can_be_stopped_after_an_accept_error() {
        let runtime = runtime::handle().unwrap();
        let _context = runtime.enter();
        let (client, server) = UnixStream::pair().unwrap();
        server.set_nonblocking(true).unwrap();
        let mut accepts = VecDeque::from([
            Err(io::Error::from_raw_os_error(libc::EMFILE)),
            tokio::net::UnixStream::from_std(server),
        ]);
        let poll_accept = move |_: &mut task::Context| accepts.pop_front().map_or(Poll::Pending, Poll::Ready);
        let (sender, commands) = mpsc::channel();
        let handler = move |command| {
            sender.send(command).unwrap();
            status()
        };
        runtime.spawn(accept_clients(poll_accept, Arc::new(handler)));

        let answer = MonitorConnection(client).request(Some(MonitorCommand::Stop));

        assert_eq!(answer.unwrap().pid, 7);
        assert!(matches!(commands.try_recv(), Ok(Some(MonitorCommand::Stop))));
    }
}
