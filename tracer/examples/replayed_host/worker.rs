//! Answers the coordinator's requests from the recording.

use std::io::{self, Read, Seek, Write};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use npu_trace::os::Clock;
use npu_trace::worker::Request;
use npu_trace::worker::capture::Capture;
use npu_trace::worker::discover::Discover;
use npu_trace::worker::hang::TakeSnapshot;
use npu_trace::worker::kept_trace::{SendOutline, SendRanks, SendSummaries, SummaryReply};
use npu_trace::worker::protocol::{self, FromWorker, HEARTBEAT_INTERVAL, ToWorker};
use npu_trace::worker::watch::{WatchTrainers, Watched};
use serde::Serialize;
use serde_json::value::to_raw_value;
use tracer_analysis::model::Diagnostic;

use crate::capture;
use crate::recording::ReplayedHost;

/// A real worker watches its ranks for this long.
const SNAPSHOT_TIME: Duration = Duration::from_secs(1);
const CHUNK_BYTES: usize = 48 << 10;

pub fn serve(host: ReplayedHost) -> Result<()> {
    let mut lines = io::stdin().lines();
    // The first two lines are for the shell: the greeting, and the command that starts the worker.
    lines.next();
    println!(
        "npu-trace says: {}/0/{}",
        std::env::consts::ARCH,
        protocol::identity()
    );
    lines.next();
    thread::spawn(|| {
        loop {
            send(&FromWorker::Heartbeat);
            thread::sleep(HEARTBEAT_INTERVAL);
        }
    });

    let mut commands = mpsc::channel().0;
    for line in lines {
        match serde_json::from_str(&line?)? {
            ToWorker::Heartbeat => {}
            ToWorker::Ping => send(&FromWorker::Time(Clock::start().now())),
            ToWorker::Command(command) => drop(commands.send(command.get().to_owned())),
            ToWorker::Start { name, request } => {
                let (sender, receiver) = mpsc::channel();
                commands = sender;
                let host = host.clone();
                thread::spawn(move || match answer(&host, &name, request.get(), &receiver) {
                    Ok(()) => send(&FromWorker::Done),
                    Err(error) => send(&FromWorker::Failed(Diagnostic::of(&error))),
                });
            }
        }
    }
    Ok(())
}

fn send(message: &FromWorker) {
    let _ = io::stdout().lock().write_all(&protocol::line(message));
}

fn reply(reply: impl Serialize) {
    send(&FromWorker::Reply(to_raw_value(&reply).expect("a reply is JSON")));
}

fn answer(host: &ReplayedHost, name: &str, request: &str, commands: &Receiver<String>) -> Result<()> {
    match name {
        Discover::NAME => reply(host.discovered()?),
        WatchTrainers::NAME => reply(Watched::default()),
        TakeSnapshot::NAME => {
            thread::sleep(SNAPSHOT_TIME);
            reply(host.snapshot()?);
        }
        Capture::NAME => capture::play(host, &serde_json::from_str(request)?, commands, reply)?,
        SendOutline::NAME => reply(host.outline()?),
        SendSummaries::NAME => {
            let SendSummaries { steps, offset } = serde_json::from_str(request)?;
            for (rank, packed) in host.summaries(steps, offset)? {
                for chunk in packed.chunks(CHUNK_BYTES) {
                    reply(SummaryReply::Chunk(BASE64_STANDARD.encode(chunk)));
                }
                reply(SummaryReply::Rank(Box::new(rank)));
            }
        }
        SendRanks::NAME => {
            let mut file = tempfile::tempfile()?;
            host.write_trace(
                &serde_json::from_str::<SendRanks>(request)?.ranks,
                file.try_clone()?,
            )?;
            let mut trace = Vec::new();
            file.rewind()?;
            file.read_to_end(&mut trace)?;
            for chunk in trace.chunks(CHUNK_BYTES) {
                reply(BASE64_STANDARD.encode(chunk));
            }
        }
        _ => bail!("the recording has no answer to the request {name}"),
    }
    Ok(())
}
