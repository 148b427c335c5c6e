//! The near end of a connection: a child whose standard input and output lead to a shell, and later to a server.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::Destination;
use super::engine::cannot_run;
use super::protocol::{self, BEAT, Reply, Request, SILENCE};
use crate::caller::Caller;
use crate::sources::Clock;
use crate::timeline::Time;

const MAX_LINE_BYTES: u64 = 16 << 20;
/// ssh ends with two lines of its own after those that tell why its jump host failed.
const COMPLAINT_LINES: usize = 4;
/// How long the child gets to end by itself.
const FAREWELL: Duration = Duration::from_millis(1500);

pub struct Connection {
    child: Child,
    outbox: Outbox,
    /// Each with the time at which it came.
    lines: Receiver<(Vec<u8>, Time)>,
    /// The last lines of standard error. It ends when that does.
    complaints: Receiver<Vec<String>>,
    complaints_so_far: Arc<Mutex<Vec<String>>>,
    closed_at: OnceLock<Instant>,
}

/// Sending never waits.
#[derive(Clone)]
pub struct Outbox(Sender<Outgoing>);

enum Outgoing {
    Bytes(Arc<[u8]>),
    StartBeating,
    Close,
}

impl Outbox {
    pub fn send(&self, request: &Request) {
        let _ = self.0.send(Outgoing::Bytes(protocol::line(request).into()));
    }
}

impl Connection {
    pub fn open(to: &Destination, caller: &Caller) -> Result<Self> {
        let program = &to.command[0];
        let mut command = caller.command(program);
        // In a group of its own, it does not get the Ctrl-C after which the trace is still to be fetched.
        command.args(&to.command[1..]).process_group(0);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| cannot_run(program, error))?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("{program} has no pipes");
        };

        let (outbox, outgoing) = mpsc::channel();
        start_thread(program, move || write_all(stdin, &outgoing))?;
        let ((incoming, lines), clock) = (mpsc::sync_channel(256), Clock::start());
        start_thread(program, move || {
            lines_of(stdout).try_for_each(|line| incoming.send((line, clock.now())))
        })?;
        let ((last_words, complaints), complaints_so_far) =
            (mpsc::channel(), Arc::new(Mutex::new(Vec::new())));
        let tail = complaints_so_far.clone();
        start_thread(program, move || {
            for line in lines_of(stderr).filter(|line| !line.trim_ascii().is_empty()) {
                let Ok(mut tail) = tail.lock() else { return };
                tail.push(String::from_utf8_lossy(line.trim_ascii()).chars().take(300).collect());
                if tail.len() > COMPLAINT_LINES {
                    tail.remove(0);
                }
            }
            let _ = tail.lock().map(|tail| last_words.send(tail.clone()));
        })?;
        Ok(Self {
            child,
            outbox: Outbox(outbox),
            lines,
            complaints,
            complaints_so_far,
            closed_at: OnceLock::new(),
        })
    }

    pub fn outbox(&self) -> Outbox {
        self.outbox.clone()
    }

    pub fn send(&self, request: &Request) {
        self.outbox.send(request);
    }

    pub fn send_bytes(&self, bytes: impl Into<Arc<[u8]>>) {
        let _ = self.outbox.0.send(Outgoing::Bytes(bytes.into()));
    }

    /// From now on there is a server at the other end, which must be told that we are still here.
    pub fn start_beating(&self) {
        let _ = self.outbox.0.send(Outgoing::StartBeating);
    }

    /// The rest of the first line that has `marker` in it. A login may print anything before it.
    pub fn line_with(&self, marker: &str, timeout: Duration) -> Result<String> {
        let deadline = Instant::now() + timeout;
        loop {
            let (line, _) = self.line(deadline.saturating_duration_since(Instant::now()), timeout)?;
            if let Some((_, rest)) = String::from_utf8_lossy(&line).split_once(marker) {
                return Ok(rest.trim().into());
            }
        }
    }

    /// The next reply, however long the server works on it, and when it came.
    pub fn receive(&self) -> Result<(Reply, Time)> {
        self.receive_within(Duration::MAX)
    }

    pub fn ask(&self, request: &Request, timeout: Duration) -> Result<(Reply, Time)> {
        self.send(request);
        self.receive_within(timeout)
    }

    fn receive_within(&self, timeout: Duration) -> Result<(Reply, Time)> {
        let started = Instant::now();
        loop {
            let (line, time) =
                self.line(SILENCE.min(timeout.saturating_sub(started.elapsed())), SILENCE.min(timeout))?;
            match serde_json::from_slice(&line) {
                Ok(Reply::Beat) => {}
                Ok(Reply::Error(error)) => bail!(error),
                Ok(reply) => return Ok((reply, time)),
                Err(_) if !line.ends_with(b"\n") => {}
                Err(error) => return Err(error).context("its answer is damaged"),
            }
        }
    }

    fn line(&self, wait: Duration, allowed: Duration) -> Result<(Vec<u8>, Time)> {
        self.lines.recv_timeout(wait).map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                self.failure(&format!("no answer for {} s", allowed.as_secs_f64()), Duration::ZERO)
            }
            RecvTimeoutError::Disconnected => self.failure("the connection closed", FAREWELL),
        })
    }

    fn failure(&self, what: &str, wait: Duration) -> Error {
        let so_far = |_| self.complaints_so_far.lock().map(|tail| tail.clone()).unwrap_or_default();
        match self.complaints.recv_timeout(wait).unwrap_or_else(so_far).join(" ") {
            complaint if complaint.is_empty() => anyhow!("{what}"),
            complaint => anyhow!("{what}: {complaint}"),
        }
    }

    /// Tells the far end to go, and does not wait for it.
    pub fn close(&self) {
        self.closed_at.get_or_init(Instant::now);
        let _ = self.outbox.0.send(Outgoing::Close);
    }

    /// The child's exit status, once its output has ended.
    pub fn exit_code(&mut self) -> Option<i32> {
        let deadline = Instant::now() + FAREWELL;
        let has_ended = matches!(self.lines.try_recv(), Err(TryRecvError::Disconnected));
        has_ended.then(|| self.wait_until(deadline)).flatten()?.code()
    }

    fn wait_until(&mut self, deadline: Instant) -> Option<ExitStatus> {
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        self.child.try_wait().ok().flatten()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
        self.wait_until(*self.closed_at.get_or_init(Instant::now) + FAREWELL);
        if matches!(self.child.try_wait(), Ok(None)) {
            // It has not been reaped, so the group is still its own. srun cancels its step on this signal.
            let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM);
        }
    }
}

fn start_thread<T: Send + 'static>(program: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<()> {
    thread::Builder::new().spawn(work).map(drop).map_err(|error| cannot_run(program, error))
}

fn write_all(mut stdin: impl Write, outgoing: &Receiver<Outgoing>) -> std::io::Result<()> {
    let mut pause = Duration::MAX;
    loop {
        match outgoing.recv_timeout(pause) {
            Ok(Outgoing::Bytes(bytes)) => stdin.write_all(&bytes)?,
            Ok(Outgoing::StartBeating) => pause = BEAT,
            Err(RecvTimeoutError::Timeout) => stdin.write_all(&protocol::line(&Request::Beat))?,
            Ok(Outgoing::Close) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

fn lines_of(pipe: impl Read) -> impl Iterator<Item = Vec<u8>> {
    let mut pipe = BufReader::new(pipe);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        (&mut pipe)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
            .ok()
            .filter(|length| *length > 0)
            .map(|_| line)
    })
}
