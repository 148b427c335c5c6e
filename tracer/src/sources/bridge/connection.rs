//! The socket to the job's Python. Commands go one way and events the other, and neither side waits.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tracer_analysis::model::Diagnostic;

use super::events::PythonEvent;
use super::frames::{Frame, MAX_FRAME_BYTES, take_frame};
use super::operators::OperatorDecoder;
use super::program::program;
use crate::sources::agent::{self, GIL_ADVICE};
use crate::sources::stacks::PythonReader;
use crate::target::{Maps, Process};

/// How long the interpreter may take to run our first line.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// Compiling our code takes a twentieth of a server's time, for as long as it lasts.
const SERVER_PAUSE_FACTOR: u32 = 20;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// A connection to our code in one process's Python. Dropping it makes the job stop every part that was started.
///
/// A part is one file of tracer-agent/python/ that can be switched on, such as `tensors` or `memory`.
pub struct Bridge {
    stream: UnixStream,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    operators: OperatorDecoder,
    connected_at: Instant,
    last_heartbeat: Instant,
    /// Everything before this time, on the job's wall clock, has been read. It is `None` until the first events come.
    pub until: Option<u64>,
    /// How many events the job has had no room for.
    pub dropped: u64,
}

impl Bridge {
    /// Has the agent start our code. It does not wait for the GIL.
    pub fn connect(process: &Process, maps: &Maps) -> Result<Self> {
        Self::connect_with_pauses(process, maps, 0)
    }

    /// Like [`Self::connect`], for a job whose steps are too short to wait while all our code is compiled.
    pub fn connect_to_server(process: &Process, maps: &Maps) -> Result<Self> {
        Self::connect_with_pauses(process, maps, SERVER_PAUSE_FACTOR)
    }

    fn connect_with_pauses(process: &Process, maps: &Maps, pause_factor: u32) -> Result<Self> {
        PythonReader::open(process, maps)?;
        let (stream, job_stream) = UnixStream::pair()?;
        stream.set_nonblocking(true)?;
        agent::start_python(process, maps, &job_stream)?;
        let unsent = program(pause_factor)?;
        let now = Instant::now();
        Ok(Self {
            stream,
            unsent,
            unread: Vec::new(),
            operators: OperatorDecoder::default(),
            connected_at: now,
            last_heartbeat: now,
            until: None,
            dropped: 0,
        })
    }

    /// Starts a part, which answers with `Started` or `Failed`.
    pub fn start(&mut self, part: &str, settings: Value) {
        self.send(json!({ "part": part, "start": settings }));
    }

    /// Gives a command to a part that is running.
    pub fn send_command(&mut self, part: &str, command: Value) {
        self.send(json!({ "part": part, "tell": command }));
    }

    /// Stops a part, which answers with `Stopped` once its hooks are removed.
    pub fn stop(&mut self, part: &str) {
        self.send(json!({ "part": part, "stop": true }));
    }

    /// Appends the events that have arrived. After an error, no more will come.
    pub fn poll(&mut self, events: &mut Vec<PythonEvent>) -> Result<()> {
        if self.unsent.is_empty() && self.last_heartbeat.elapsed() > HEARTBEAT_INTERVAL {
            self.last_heartbeat = Instant::now();
            self.unsent.push(b'\n');
        }
        self.flush();
        let is_open = self.receive();
        self.decode_frames(events)
            .context("what the job's Python sent is damaged")?;

        if !is_open && !self.has_started() {
            bail!("the job's Python could not run our code");
        }
        if !is_open {
            let advice = "It does so when npu-trace has been suspended for 10 s.";
            bail!(Diagnostic::new("the job's Python has hung up").with_advice(advice));
        }
        if !self.has_started() && self.connected_at.elapsed() > START_TIMEOUT {
            let text =
                "timed out: the job's Python did not run our code within 10 s, as a thread keeps the GIL";
            bail!(Diagnostic::new(text).with_advice(GIL_ADVICE));
        }
        Ok(())
    }

    fn has_started(&self) -> bool {
        self.until.is_some()
    }

    fn send(&mut self, message: Value) {
        self.unsent.extend(format!("{message}\n").bytes());
        self.flush();
    }

    /// Commands are held back until the program runs. Otherwise boot.py would read them as a part of the program.
    fn flush(&mut self) {
        let sendable = if self.has_started() {
            self.unsent.len()
        } else {
            let program_end = self.unsent.iter().position(|byte| *byte == 0);
            program_end.map_or(0, |index| index + 1)
        };
        let sent = (&self.stream).write(&self.unsent[..sendable]).unwrap_or(0);
        self.unsent.drain(..sent);
    }

    /// Reads what has arrived, and returns whether the socket is still open.
    fn receive(&mut self) -> bool {
        let mut limited = (&self.stream).take(MAX_FRAME_BYTES as u64);
        match limited.read_to_end(&mut self.unread) {
            Ok(length) => length == MAX_FRAME_BYTES,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        }
    }

    fn decode_frames(&mut self, events: &mut Vec<PythonEvent>) -> Result<()> {
        let mut rest = &self.unread[..];
        while let Some(frame) = take_frame(&mut rest)? {
            match frame {
                Frame::Operators(records) => self.operators.decode(records, events),
                Frame::Events(batch) => {
                    self.until = Some(batch.until);
                    self.dropped = batch.dropped;
                    events.extend(batch.events);
                }
            }
        }
        let decoded = self.unread.len() - rest.len();
        self.unread.drain(..decoded);
        Ok(())
    }
}
