//! A connection to another host: a child such as ssh, whose standard input and output lead to a shell, and later to
//! a worker. Everything here runs on the runtime of [`crate::os::runtime`].

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{self, Instant};
use tracer_analysis::model::Diagnostic;

use super::destination::cannot_run;
use crate::os::Caller;
use crate::worker::protocol::{self, FromWorker, HEARTBEAT_INTERVAL, ToWorker};

pub const OUTPUT_BUFFER_BYTES: usize = 16 << 10;
const MAX_LINE_BYTES: u64 = 16 << 20;
/// ssh ends with two lines of its own, after those that tell why its jump host failed.
const KEPT_ERROR_LINES: usize = 4;
const MAX_ERROR_CHARACTERS: usize = 300;
/// How long the child gets to end by itself.
const EXIT_TIMEOUT: Duration = Duration::from_millis(1500);

type Reader = BufReader<Box<dyn AsyncRead + Send + Unpin>>;

/// Both directions of a connection, and the child behind them.
pub struct Connection {
    pub outbox: Outbox,
    /// The request that is running holds the lock.
    pub inbox: Arc<Mutex<Inbox>>,
    errors: watch::Receiver<VecDeque<String>>,
    child: Option<Child>,
}

/// The way to the host. Sending never waits.
#[derive(Clone)]
pub struct Outbox {
    queue: mpsc::UnboundedSender<Outgoing>,
    is_closed: Arc<AtomicBool>,
}

enum Outgoing {
    Bytes(Arc<[u8]>),
    StartHeartbeat,
    Close,
}

/// The way from the host.
pub struct Inbox {
    output: Reader,
    /// The last lines of standard error. The channel closes when that ends.
    errors: watch::Receiver<VecDeque<String>>,
    /// It has ended, or has been silent for too long.
    pub has_failed: bool,
}

impl Connection {
    /// Starts a command as the calling user. Its pipes belong to the runtime `pipes`.
    pub async fn open(words: &[String], caller: &Caller, pipes: &Handle) -> Result<Self> {
        let program = words[0].clone();
        let mut command = caller.command(&program);
        // In a group of its own, it does not get the Ctrl-C after which the trace is still to be fetched.
        command.args(&words[1..]).process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        pipes
            .spawn(async move { Self::of_child(command, &program) })
            .await?
    }

    /// No pipe leaves the tasks of the current runtime, whose thread may have its own table of open files.
    fn of_child(mut command: Command, program: &str) -> Result<Self> {
        // A child of tokio's would take one more descriptor for each host.
        let mut child = command.spawn().map_err(|error| cannot_run(program, error))?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("{program} has no pipes");
        };
        let mut stdout = pipe::Receiver::from_owned_fd(stdout.into())?;
        let (output, mut copy) = tokio::io::duplex(OUTPUT_BUFFER_BYTES);
        tokio::spawn(async move { tokio::io::copy(&mut stdout, &mut copy).await });
        let connection = Self::over(
            pipe::Sender::from_owned_fd(stdin.into())?,
            output,
            pipe::Receiver::from_owned_fd(stderr.into())?,
        );
        Ok(Self {
            child: Some(child),
            ..connection
        })
    }

    /// A connection over the standard streams of something that is already running.
    pub fn over(
        stdin: impl AsyncWrite + Send + Unpin + 'static,
        stdout: impl AsyncRead + Send + Unpin + 'static,
        stderr: impl AsyncRead + Send + Unpin + 'static,
    ) -> Self {
        let (sender, outgoing) = mpsc::unbounded_channel();
        let (error_sender, errors) = watch::channel(VecDeque::new());
        tokio::spawn(write_all(stdin, outgoing));
        tokio::spawn(keep_last_errors(BufReader::new(Box::new(stderr)), error_sender));
        let inbox = Inbox {
            output: BufReader::new(Box::new(stdout)),
            errors: errors.clone(),
            has_failed: false,
        };
        Self {
            outbox: Outbox {
                queue: sender,
                is_closed: Arc::default(),
            },
            inbox: Arc::new(Mutex::new(inbox)),
            errors,
            child: None,
        }
    }

    /// Returns the rest of the first line that has `marker` in it. A login may print anything before it.
    pub async fn line_with(&self, marker: &str, since: Instant, timeout: Duration) -> Result<String> {
        let mut inbox = self.inbox.lock().await;
        let deadline = since + timeout;
        loop {
            let line = inbox.line(deadline, timeout).await?;
            if let Some((_, rest)) = String::from_utf8_lossy(&line).split_once(marker) {
                return Ok(rest.trim().into());
            }
        }
    }

    /// Closes it, and returns what the child has said on standard error, or else `otherwise`.
    pub async fn close_for_cause(self, otherwise: &str) -> Diagnostic {
        let lines = Vec::from(self.errors.borrow().clone());
        self.close().await;
        Diagnostic::new(if lines.is_empty() {
            otherwise.into()
        } else {
            lines.join(" ")
        })
    }

    /// Tells the other side to go, and waits a moment for the child. Returns its exit code, if it ended by itself.
    pub async fn close(self) -> Option<i32> {
        self.outbox.close();
        let mut child = self.child?;
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while Instant::now() < deadline {
            match child.try_wait().ok()? {
                Some(status) => return status.code(),
                None => time::sleep(Duration::from_millis(5)).await,
            }
        }
        // It has not been reaped, so the group is still its own. srun cancels its step on this signal.
        let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
        None
    }
}

impl Outbox {
    pub fn send(&self, message: &ToWorker) {
        self.send_bytes(protocol::line(message));
    }

    pub fn send_bytes(&self, bytes: impl Into<Arc<[u8]>>) {
        let _ = self.queue.send(Outgoing::Bytes(bytes.into()));
    }

    /// From now on there is a worker at the other side, which must be told that we are still here.
    pub fn start_heartbeat(&self) {
        let _ = self.queue.send(Outgoing::StartHeartbeat);
    }

    /// Closes the other side's standard input, which ends a worker or a shell.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        let _ = self.queue.send(Outgoing::Close);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }
}

impl Inbox {
    /// Returns the next message that is not a heartbeat. It fails after `timeout` without any line.
    pub async fn receive(&mut self, timeout: Duration) -> Result<FromWorker> {
        loop {
            let line = self.line(Instant::now() + timeout, timeout).await?;
            match serde_json::from_slice(&line) {
                Ok(FromWorker::Heartbeat) => {}
                Ok(message) => return Ok(message),
                // The connection closed within the line, which the next read reports.
                Err(_) if !line.ends_with(b"\n") => {}
                Err(error) => return Err(error).context("its answer is damaged"),
            }
        }
    }

    /// Returns the next line, however long that takes. The end of the stream is an error that tells its cause.
    pub async fn any_line(&mut self) -> Result<Vec<u8>> {
        match read_line(&mut self.output).await {
            Some(line) => Ok(line),
            None => {
                let _ = time::timeout(EXIT_TIMEOUT, self.errors.wait_for(|_| false)).await;
                Err(self.error("the connection closed"))
            }
        }
    }

    /// `timeout` is only for the error's text.
    async fn line(&mut self, deadline: Instant, timeout: Duration) -> Result<Vec<u8>> {
        let line = time::timeout_at(deadline, self.any_line()).await;
        let line = line.unwrap_or_else(|_| Err(self.error(&no_answer(timeout))));
        self.has_failed |= line.is_err();
        line
    }

    /// Adds the last lines of standard error, which usually tell the cause.
    fn error(&self, text: &str) -> Error {
        let lines: Vec<String> = self.errors.borrow().iter().cloned().collect();
        if lines.is_empty() {
            anyhow!("{text}")
        } else {
            anyhow!("{text}: {}", lines.join(" "))
        }
    }
}

/// The words for a time-out.
pub fn no_answer(timeout: Duration) -> String {
    format!("no answer for {} s", timeout.as_secs_f64())
}

/// Returns `None` at the end of the stream.
async fn read_line(reader: &mut Reader) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let length = reader
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut line)
        .await
        .ok()?;
    (length > 0).then_some(line)
}

async fn keep_last_errors(mut stderr: Reader, errors: watch::Sender<VecDeque<String>>) {
    while let Some(line) = read_line(&mut stderr).await {
        let text: String = String::from_utf8_lossy(line.trim_ascii())
            .chars()
            .take(MAX_ERROR_CHARACTERS)
            .collect();
        if text.is_empty() {
            continue;
        }
        errors.send_modify(|lines| {
            lines.push_back(text);
            if lines.len() > KEPT_ERROR_LINES {
                lines.pop_front();
            }
        });
    }
}

async fn write_all(
    mut stdin: impl AsyncWrite + Unpin,
    mut outgoing: mpsc::UnboundedReceiver<Outgoing>,
) -> io::Result<()> {
    let mut sends_heartbeats = false;
    loop {
        match time::timeout(HEARTBEAT_INTERVAL, outgoing.recv()).await {
            Ok(Some(Outgoing::Bytes(bytes))) => stdin.write_all(&bytes).await?,
            Ok(Some(Outgoing::StartHeartbeat)) => sends_heartbeats = true,
            Ok(Some(Outgoing::Close) | None) => return stdin.shutdown().await,
            Err(_) if sends_heartbeats => stdin.write_all(&protocol::line(&ToWorker::Heartbeat)).await?,
            Err(_) => {}
        }
    }
}
