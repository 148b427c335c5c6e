//! What the coordinator and a worker on another host send each other.
//!
//! Each message is one line of JSON, because srun passes output on by lines.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracer_analysis::model::{Diagnostic, Time};

/// Each side sends something at least this often.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// Each side takes the other for gone when it has received nothing for this long.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);

/// Two binaries can work together if this is the same for both.
///
/// It has a checksum of the sources, so it changes with any request, and it is equal on both architectures.
pub fn identity() -> String {
    format!(
        "npu-trace {} protocol {}",
        env!("CARGO_PKG_VERSION"),
        env!("NPU_TRACE_SOURCE_CHECKSUM")
    )
}

/// A line from the coordinator.
#[derive(Deserialize, Serialize)]
pub enum ToWorker {
    Heartbeat,
    /// Asks for the worker's time.
    Ping,
    /// Starts the [`super::Request`] of this name.
    Start {
        name: String,
        request: Box<RawValue>,
    },
    /// A command for the request that is running.
    Command(Box<RawValue>),
}

/// A line from a worker. A request ends with `Done` or `Failed`.
#[derive(Deserialize, Serialize)]
pub enum FromWorker {
    Heartbeat,
    /// The answer to a ping.
    Time(Time),
    Reply(Box<RawValue>),
    Done,
    Failed(Diagnostic),
}

/// Encodes a message.
pub fn line(message: &impl Serialize) -> Vec<u8> {
    // The two types above hold only strings, numbers and JSON that is already encoded, so this cannot fail.
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

/// How the tasks of a Slurm step share its streams.
///
/// Every task gets all of the input. That is one deflate stream of lines, each of which is a task's number, a space and a
/// message. An empty message ends the task. srun puts a task's number before each line of the output, and would cut long
/// lines. So a message is sent in pieces, each after one of these marks.
pub mod shared {
    /// More pieces of this message follow.
    pub const PIECE: &[u8] = b"+|";
    pub const LAST_PIECE: &[u8] = b".|";
    /// Slurm keeps a line whole up to 1,024 bytes.
    pub const PIECE_BYTES: usize = 1000;
}
