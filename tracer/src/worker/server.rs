//! `npu-trace serve`: a worker that takes its requests from standard input.
//!
//! It exits as soon as the coordinator is gone or silent, which leaves the job as it was.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};

use anyhow::{Context, Result, bail};
use serde_json::value::{RawValue, to_raw_value};
use tracer_analysis::model::Diagnostic;

use super::capture::Capture;
use super::discover::Discover;
use super::doctor::Examine;
use super::hang::TakeSnapshot;
use super::kept_trace::{SendOutline, SendRanks, SendSummaries};
use super::logs::{ReadHostLogs, ReadTrainerLogs};
use super::monitor::MonitorHost;
use super::protocol::{self, FromWorker, HEARTBEAT_INTERVAL, SILENCE_TIMEOUT, ToWorker};
use super::tensors::SampleTensors;
use super::watch::WatchTrainers;
use super::{Replies, Request, shared_streams};
use crate::os::{Clock, threads};

/// Decodes a command and passes it to the request that is running.
type CommandHandler = Box<dyn Fn(&RawValue) -> Result<()>>;

/// The lines that wait for standard output.
#[derive(Clone)]
struct Outbox {
    lines: Sender<Vec<u8>>,
    backlog_bytes: Arc<AtomicUsize>,
}

/// This thread never waits for the connection to take output, so that it always notices silence.
///
/// `task` is the worker's number in a Slurm step.
pub fn serve(task: Option<u32>) -> Result<()> {
    let outbox = Outbox::start(task.is_some())?;
    let (sender, lines) = mpsc::channel();
    threads::spawn("requests", move || match task {
        Some(task) => shared_streams::read_messages(task, io::stdin().lock(), &sender),
        None => io::stdin().lines().try_for_each(|line| Ok(sender.send(line?)?)),
    })?;

    let mut handle_command: CommandHandler = Box::new(|_| Ok(()));
    while let Ok(line) = lines.recv_timeout(SILENCE_TIMEOUT) {
        match serde_json::from_str(&line).context("this command is for another npu-trace to call")? {
            ToWorker::Heartbeat => {}
            ToWorker::Ping => outbox.send(&FromWorker::Time(Clock::start().now())),
            ToWorker::Start { name, request } => handle_command = dispatch(&name, &request, &outbox)?,
            ToWorker::Command(command) => handle_command(&command)?,
        }
    }
    Ok(())
}

fn dispatch(name: &str, request: &RawValue, outbox: &Outbox) -> Result<CommandHandler> {
    match name {
        Capture::NAME => start::<Capture>(request, outbox),
        Discover::NAME => start::<Discover>(request, outbox),
        Examine::NAME => start::<Examine>(request, outbox),
        MonitorHost::NAME => start::<MonitorHost>(request, outbox),
        ReadHostLogs::NAME => start::<ReadHostLogs>(request, outbox),
        ReadTrainerLogs::NAME => start::<ReadTrainerLogs>(request, outbox),
        SampleTensors::NAME => start::<SampleTensors>(request, outbox),
        SendOutline::NAME => start::<SendOutline>(request, outbox),
        SendRanks::NAME => start::<SendRanks>(request, outbox),
        SendSummaries::NAME => start::<SendSummaries>(request, outbox),
        TakeSnapshot::NAME => start::<TakeSnapshot>(request, outbox),
        WatchTrainers::NAME => start::<WatchTrainers>(request, outbox),
        _ => bail!("there is no request {name}"),
    }
}

fn start<R: Request>(request: &RawValue, outbox: &Outbox) -> Result<CommandHandler> {
    let request: R = serde_json::from_str(request.get())?;
    let (sender, commands) = mpsc::channel();
    let replies = outbox.replies::<R>();
    let outbox = outbox.clone();
    threads::spawn(R::NAME, move || {
        match threads::catch_panic(|| request.run(commands, replies)) {
            Ok(()) => outbox.send(&FromWorker::Done),
            Err(error) => outbox.send(&FromWorker::Failed(Diagnostic::of(&error))),
        }
    })?;
    Ok(Box::new(move |command| {
        // A request that has ended needs no more commands.
        let _ = sender.send(serde_json::from_str(command.get())?);
        Ok(())
    }))
}

impl Outbox {
    fn start(is_shared: bool) -> io::Result<Self> {
        let (sender, lines) = mpsc::channel();
        let outbox = Self {
            lines: sender,
            backlog_bytes: Arc::default(),
        };
        let backlog_bytes = outbox.backlog_bytes.clone();
        threads::spawn("replies", move || write_lines(&lines, &backlog_bytes, is_shared))?;
        // The first heartbeat tells the coordinator that the shell has become a worker.
        outbox.send(&FromWorker::Heartbeat);
        Ok(outbox)
    }

    fn send(&self, message: &FromWorker) {
        let line = protocol::line(message);
        self.backlog_bytes.fetch_add(line.len(), Ordering::Relaxed);
        let _ = self.lines.send(line);
    }

    fn replies<R: Request>(&self) -> Replies<R::Reply> {
        let outbox = self.clone();
        let deliver = move |reply: R::Reply| match to_raw_value(&reply) {
            Ok(reply) => outbox.send(&FromWorker::Reply(reply)),
            Err(error) => outbox.send(&FromWorker::Failed(
                format!("cannot encode a reply: {error}").into(),
            )),
        };
        Replies::new(deliver, self.backlog_bytes.clone())
    }
}

fn write_lines(lines: &Receiver<Vec<u8>>, backlog_bytes: &AtomicUsize, is_shared: bool) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let mut write = |line: &[u8]| {
        if is_shared {
            shared_streams::write_line(line, &mut stdout)?;
        } else {
            stdout.write_all(line)?;
        }
        stdout.flush()
    };
    loop {
        match lines.recv_timeout(HEARTBEAT_INTERVAL) {
            Ok(line) => {
                write(&line)?;
                backlog_bytes.fetch_sub(line.len(), Ordering::Relaxed);
            }
            Err(RecvTimeoutError::Timeout) => write(&protocol::line(&FromWorker::Heartbeat))?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
