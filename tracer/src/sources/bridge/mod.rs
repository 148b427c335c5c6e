//! The bridge to the job's Python: our end of the conversation that tracer-agent/python/bridge.py describes.

mod news;
mod operators;

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tracer_analysis::model::Diagnostic;

pub use self::news::{Head, PythonEvent, Saved, Shape, Sheet, Structure, TensorStep};
use self::operators::Operators;
use super::agent::{self, GIL_REMEDY};
use super::stacks::Python;
use crate::target::{Maps, Process};

macro_rules! sources {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../tracer-agent/python/", $name, ".py")))),*]
    };
}

const SOURCES: [(&str, &str); 27] = sources!(
    "activations",
    "bridge",
    "clipping",
    "collectives",
    "compiler",
    "count",
    "cycle",
    "evidence",
    "figures",
    "layout",
    "marker",
    "memory",
    "models",
    "modules",
    "operators",
    "origins",
    "parameters",
    "patches",
    "profiler",
    "shards",
    "sheet",
    "slot",
    "statistics",
    "steps",
    "tensors",
    "turns",
    "waits"
);
const LOADER: &str = include_str!("../../../../tracer-agent/python/loader.py");
/// For the interpreter to run our first line.
const PATIENCE: Duration = Duration::from_secs(10);
const BEAT: Duration = Duration::from_secs(1);
const LARGEST_FRAME: usize = 256 << 20;

pub struct Bridge {
    stream: UnixStream,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    operators: Operators,
    connected_at: Instant,
    beaten_at: Instant,
    /// By the job's wall clock, all that happened before has been read. `None` until the first word from it.
    pub until: Option<u64>,
    /// Events that the job had no room for.
    pub dropped: u64,
}

#[derive(Deserialize)]
struct Batch {
    until: u64,
    dropped: u64,
    events: Vec<PythonEvent>,
}

impl Bridge {
    /// Does not wait for the GIL. Dropping it has the job remove all that it was told to start.
    pub fn connect(process: &Process, maps: &Maps) -> Result<Self> {
        Python::open(process, maps)?;
        let (stream, theirs) = UnixStream::pair()?;
        stream.set_nonblocking(true)?;
        agent::start_python(process, maps, &theirs)?;
        // A JSON object of strings is Python too, and the loader's future import must come first.
        let (head, rest) = LOADER
            .split_once("import builtins")
            .context("the loader has changed")?;
        let unsent = format!(
            "{head}SOURCES = {}\nimport builtins{rest}\0",
            json!(BTreeMap::from(SOURCES))
        )
        .into_bytes();
        let (unread, operators, now) = (Vec::new(), Operators::default(), Instant::now());
        Ok(Self {
            stream,
            unsent,
            unread,
            operators,
            connected_at: now,
            beaten_at: now,
            until: None,
            dropped: 0,
        })
    }

    pub fn start(&mut self, part: &str, settings: Value) {
        self.order(json!({ "part": part, "start": settings }));
    }

    pub fn tell(&mut self, part: &str, order: Value) {
        self.order(json!({ "part": part, "tell": order }));
    }

    pub fn stop(&mut self, part: &str) {
        self.order(json!({ "part": part, "stop": true }));
    }

    fn order(&mut self, order: Value) {
        self.unsent.extend(format!("{order}\n").bytes());
        self.flush();
    }

    /// Whatever follows the program must not be read with it.
    fn flush(&mut self) {
        let program = self
            .unsent
            .iter()
            .position(|byte| *byte == 0)
            .map_or(0, |end| end + 1);
        let due = if self.until.is_some() {
            self.unsent.len()
        } else {
            program
        };
        let sent = (&self.stream).write(&self.unsent[..due]).unwrap_or(0);
        self.unsent.drain(..sent);
    }

    /// Adds what has come. After an error, nothing more will.
    pub fn poll(&mut self, news: &mut Vec<PythonEvent>) -> Result<()> {
        if self.unsent.is_empty() && self.beaten_at.elapsed() > BEAT {
            self.beaten_at = Instant::now();
            self.unsent.push(b'\n');
        }
        self.flush();
        let is_open = match (&self.stream)
            .take(LARGEST_FRAME as u64)
            .read_to_end(&mut self.unread)
        {
            Ok(length) => length == LARGEST_FRAME,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        };
        self.read_frames(news)
            .context("what the job's Python sent is damaged")?;
        match (is_open, self.until) {
            (false, None) => bail!("the job's Python could not run our code"),
            (false, _) => {
                bail!(
                    Diagnostic::new("the job's Python has hung up")
                        .with_advice("It does so when npu-trace has been suspended for 10 s.")
                )
            }
            (true, None) if self.connected_at.elapsed() > PATIENCE => {
                bail!(Diagnostic::new("timed out: the job's Python did not run our code within 10 s, as a thread keeps the GIL").with_advice(GIL_REMEDY))
            }
            (true, _) => Ok(()),
        }
    }

    fn read_frames(&mut self, news: &mut Vec<PythonEvent>) -> Result<()> {
        let mut rest = &self.unread[..];
        while let Some((&[letter, a, b, c, d], after)) = rest.split_first_chunk() {
            let length = u32::from_le_bytes([a, b, c, d]) as usize;
            ensure!(length <= LARGEST_FRAME, "a frame is too long");
            let Some((payload, after)) = after.split_at_checked(length) else {
                break;
            };
            if letter == b'O' {
                self.operators.decode(payload, news);
            } else {
                let batch: Batch = serde_json::from_str(&mend(payload))?;
                (self.until, self.dropped) = (Some(batch.until), batch.dropped);
                news.extend(batch.events);
            }
            rest = after;
        }
        self.unread.drain(..self.unread.len() - rest.len());
        Ok(())
    }
}

/// Python spells a byte of a file's name that is not UTF-8 as half a surrogate pair, which is not JSON.
fn mend(payload: &[u8]) -> String {
    let text = String::from_utf8_lossy(payload);
    let mut pieces = text.split("\\udc");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |all, piece| {
        let is_paired = all
            .len()
            .checked_sub(6)
            .and_then(|at| all.get(at..at + 4))
            .is_some_and(|it| ["\\ud8", "\\ud9", "\\uda", "\\udb"].contains(&it));
        all + if is_paired { "\\udc" } else { "\\u00" } + piece
    })
}
