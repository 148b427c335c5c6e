//! How a later command reaches a running monitor: one line of JSON each way, between two processes of root's.
//!
//! The socket is abstract, so nothing is left behind and no directory is needed. It belongs to a network namespace.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::Time;
use tracer_analysis::model::metrics::{Dump, RankLabel, RankMetrics};

use crate::exporters::ExporterHealth;
use crate::worker::monitor::{FlightRecorderSettings, LiveSettings, MonitorCommand};

const PREFIX: &str = "npu-trace-monitor-";
const PATIENCE: Duration = Duration::from_secs(5);

/// What a monitor answers with, after it has passed a command on.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MonitorStatus {
    pub pid: u32,
    pub started_ns: Time,
    pub tuning: LiveSettings,
    pub has_agent: bool,
    pub flight: FlightRecorderSettings,
    pub sinks: Vec<ExporterHealth>,
    pub ranks: BTreeSet<RankLabel>,
    /// The newest of each rank.
    pub figures: Vec<RankMetrics>,
    pub dumps: u64,
    pub last_dump: Option<Dump>,
}

/// A running monitor.
pub struct Handle(String);

fn send(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())?)
}

fn receive<T: DeserializeOwned>(stream: &UnixStream) -> Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(64 << 20)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// Anyone can bind or call such a name.
fn check_peer(stream: &UnixStream) -> Result<()> {
    let peer = getsockopt(stream, sockopt::PeerCredentials)?.uid();
    ensure!(
        peer == 0 || peer == nix::unistd::geteuid().as_raw(),
        "it is another user's"
    );
    Ok(stream
        .set_read_timeout(Some(PATIENCE))
        .and(stream.set_write_timeout(Some(PATIENCE)))?)
}

/// `obey` gets `None` for a mere question.
pub fn listen(obey: impl Fn(Option<MonitorCommand>) -> Option<MonitorStatus> + Send + 'static) -> Result<()> {
    let name = format!("{PREFIX}{:016x}", RandomState::new().hash_one(0));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    thread::Builder::new().name("control".into()).spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            let _ = check_peer(&stream).and_then(|()| send(&stream, &obey(receive(&stream)?)));
        }
    })?;
    Ok(())
}

/// With their states, the oldest first. One that is there and does not answer is an error.
pub fn running() -> Result<Vec<(Handle, Result<MonitorStatus>)>> {
    let sockets =
        String::from_utf8_lossy(&fs::read("/proc/net/unix").context("cannot list the sockets")?).into_owned();
    let names = sockets
        .lines()
        .filter_map(|line| line.rsplit_once(" @"))
        .map(|it| it.1)
        .filter(|it| it.starts_with(PREFIX));
    let handles = names
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(|name| Handle(name.into()));
    let mut all: Vec<_> = handles
        .filter_map(|it| it.connect().ok().map(|stream| (it, ask(&stream, None))))
        .collect();
    // One that has ended meanwhile is no longer there.
    all.retain(|(handle, status)| status.is_ok() || handle.is_running());
    all.sort_by_key(|(_, status)| status.as_ref().ok().map(|it| it.started_ns));
    Ok(all)
}

fn ask(stream: &UnixStream, command: Option<MonitorCommand>) -> Result<MonitorStatus> {
    let answer = send(stream, &command).and_then(|()| receive::<Option<MonitorStatus>>(stream));
    answer.ok().flatten().with_context(|| {
        // The kernel gives 0 for a process outside our PID namespace.
        let pid = getsockopt(stream, sockopt::PeerCredentials)
            .map(|it| it.pid())
            .ok()
            .filter(|it| *it > 0);
        let who = pid.map_or("a monitor".into(), |pid| format!("monitor {pid}"));
        format!(
            "{who} does not answer\nIt may be of another version, or stopped: `kill -CONT` lets it go on."
        )
    })
}

impl Handle {
    fn connect(&self) -> Result<UnixStream> {
        let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&self.0)?)
            .context("the monitor has ended")?;
        check_peer(&stream).map(|()| stream)
    }

    pub fn ask(&self, command: Option<MonitorCommand>) -> Result<MonitorStatus> {
        ask(&self.connect()?, command)
    }

    pub fn is_running(&self) -> bool {
        self.connect().is_ok()
    }
}
