//! Gives each task of a Slurm step a connection of its own, over the streams that all tasks share.
//!
//! [`shared`] describes those streams.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::DeflateEncoder;
use tokio::io::{self, AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::sync::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::bootstrap::MARKER;
use super::connection::{Connection, Inbox, OUTPUT_BUFFER_BYTES, Outbox};
use crate::worker::protocol::shared;

/// What a task runs. Nothing else would show on which node it is, or that it has ended.
pub const SCRIPT: &str =
    r#"echo "npu-trace is on $SLURMD_NODENAME"; sh 2>&1; echo; echo "npu-trace has left""#;
const ARRIVAL: &[u8] = b"npu-trace is on ";
const DEPARTURE: &[u8] = b"npu-trace has left\n";

/// A task that has started.
pub struct Task {
    pub node: String,
    /// Its outbox reaches only a worker. A shell is reached through the outbox of the step.
    pub connection: Connection,
}

/// Where one task's lines go. Neither way ever waits, so that no task holds up the others.
struct TaskStreams {
    output: UnboundedSender<Vec<u8>>,
    errors: UnboundedSender<Vec<u8>>,
}

/// Returns the tasks as they start. The channel closes when the step ends.
pub fn of_step(step: &Connection) -> UnboundedReceiver<Task> {
    let (arrivals, tasks) = mpsc::unbounded_channel();
    let (messages, to_send) = mpsc::unbounded_channel();
    tokio::spawn(send_compressed(to_send, step.outbox.clone()));
    tokio::spawn(sort_output(step.inbox.clone(), arrivals, messages));
    tasks
}

async fn sort_output(
    inbox: Arc<Mutex<Inbox>>,
    arrivals: UnboundedSender<Task>,
    messages: UnboundedSender<Vec<u8>>,
) {
    let mut inbox = inbox.lock().await;
    let mut tasks: HashMap<u32, TaskStreams> = HashMap::new();
    let end = loop {
        let line = match inbox.any_line().await {
            Ok(line) => line,
            Err(error) => break error,
        };
        let Some((number, text)) = split_label(&line) else {
            continue;
        };
        if let Some(task) = tasks.get(&number) {
            task.deliver(text);
            if text == DEPARTURE {
                tasks.remove(&number);
            }
        } else if let Some(node) = text.strip_prefix(ARRIVAL) {
            let (streams, connection) = connect(number, messages.clone());
            tasks.insert(number, streams);
            let node = String::from_utf8_lossy(node.trim_ascii()).into();
            let _ = arrivals.send(Task { node, connection });
        }
    };
    for task in tasks.values() {
        let _ = task.errors.send(format!("srun has ended: {end}\n").into());
    }
}

/// srun writes ` 7: text`.
fn split_label(line: &[u8]) -> Option<(u32, &[u8])> {
    let colon = memchr::memchr(b':', line)?;
    let number = str::from_utf8(&line[..colon]).ok()?.trim().parse().ok()?;
    Some((number, line.get(colon + 2..)?))
}

impl TaskStreams {
    fn deliver(&self, line: &[u8]) {
        let _ = if let Some(piece) = line.strip_prefix(shared::PIECE) {
            self.output
                .send(piece.strip_suffix(b"\n").unwrap_or(piece).into())
        } else if let Some(piece) = line.strip_prefix(shared::LAST_PIECE) {
            self.output.send(piece.into())
        } else if line.starts_with(MARKER.as_bytes()) {
            self.output.send(line.into())
        } else if line == DEPARTURE {
            Ok(())
        } else {
            self.errors.send(line.into())
        };
    }
}

fn connect(number: u32, messages: UnboundedSender<Vec<u8>>) -> (TaskStreams, Connection) {
    let (input, lines) = io::duplex(OUTPUT_BUFFER_BYTES);
    tokio::spawn(address_lines(lines, number, messages));
    let (output, readable_output) = stream();
    let (errors, readable_errors) = stream();
    (
        TaskStreams { output, errors },
        Connection::over(input, readable_output, readable_errors),
    )
}

/// A stream whose writer never waits.
fn stream() -> (UnboundedSender<Vec<u8>>, DuplexStream) {
    let (sender, mut queue) = mpsc::unbounded_channel::<Vec<u8>>();
    let (readable, mut writable) = io::duplex(OUTPUT_BUFFER_BYTES);
    tokio::spawn(async move {
        while let Some(bytes) = queue.recv().await {
            writable.write_all(&bytes).await?;
        }
        io::Result::Ok(())
    });
    (sender, readable)
}

async fn address_lines(input: DuplexStream, number: u32, messages: UnboundedSender<Vec<u8>>) {
    let mut lines = BufReader::new(input).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        let _ = messages.send(format!("{number} {line}\n").into());
    }
    let _ = messages.send(format!("{number} \n").into());
}

/// Every node gets every message. The messages for different nodes are much alike, so little is left of them.
async fn send_compressed(mut messages: UnboundedReceiver<Vec<u8>>, step: Outbox) -> std::io::Result<()> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
    while let Some(first) = messages.recv().await {
        encoder.write_all(&first)?;
        while let Ok(next) = messages.try_recv() {
            encoder.write_all(&next)?;
        }
        encoder.flush()?;
        step.send_bytes(std::mem::take(encoder.get_mut()));
    }
    Ok(())
}
