//! The device side: the agent in the job, and the MSPTI records that it passes on.

mod channel;
mod decode;
mod image;
mod inject;
mod ring;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tracer_common::control::{self, Hello, PATH_BYTES, Reply, Request, command, outcome};
use tracer_common::ring::kind;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::channel::{Channel, Received};
use self::decode::Decoder;
use self::ring::Ring;
use super::Clock;
use crate::target::cann::{self, Mspti};
use crate::target::{Maps, Process};
use crate::timeline::event::{Event, Loss, Source};
use crate::timeline::{Notice, Time};

const FLUSH_MS: u32 = 20;
/// A tracer that has been stopped, say by Ctrl-Z, leaves the job profiling for no longer than this.
const PATIENCE_MS: u32 = 10_000;
const KINDS: [u16; 5] = [kind::KERNEL, kind::COMMUNICATION, kind::API, kind::RUNTIME_API, kind::MARKER];

pub struct Agent {
    channel: Channel,
    ring: Ring,
    decoder: Decoder,
    /// What the last [`Self::fetch`] took out of the ring.
    fetched: Vec<u8>,
    /// Host records before this time have been fetched.
    watermark: Time,
    dropped_so_far: u64,
}

/// What the agent has to say.
#[derive(Debug)]
pub enum News {
    Started {
        last_stale_id: u64,
        has_collectives: bool,
    },
    /// It stopped as asked, or because the job is exiting, and has passed on all there was.
    Stopped,
    /// Its socket closed.
    Gone,
    Failed(Notice),
}

impl Agent {
    /// Loads the agent, or calls on the one that is resident. MSPTI is not touched yet.
    pub fn connect(process: &Process, maps: &Maps) -> Result<Self> {
        let channel = inject::invite(process, maps)?;
        let mut message = [0; 512];
        let length = match channel.receive(&mut message) {
            Received::Message(length) => length,
            Received::Nothing => bail!(
                "the job's dynamic loader stayed busy\nAttach again once the job has finished importing."
            ),
            Received::End => bail!("the job could not load the agent"),
        };
        let Some((hello, _)) =
            Hello::read_from_prefix(&message[..length]).ok().filter(|(it, _)| it.magic == control::MAGIC)
        else {
            // The loader's message begins with the descriptor's path, which tells a user nothing.
            let text = text_in(&message);
            bail!(
                "the job could not load the agent: {}",
                text.split_once(": ").map_or(&*text, |(_, cause)| cause)
            );
        };
        let (theirs, ours) = (hello.version, control::VERSION);
        ensure!(theirs == ours, "the agent in the job speaks protocol {theirs}, and this npu-trace {ours}");
        let ring = Ring::create().context("cannot create the agent's ring")?;
        Ok(Self {
            channel,
            ring,
            decoder: Decoder::default(),
            fetched: Vec::new(),
            watermark: 0,
            dropped_so_far: 0,
        })
    }

    /// The answer comes through [`Self::news`].
    pub fn start(&mut self, mspti: &Mspti, now: Time) -> Result<()> {
        let [log, switchboard, driver] = &mspti.lower_layers;
        let request = Request {
            command: command::START,
            kinds: KINDS.iter().map(|kind| 1 << kind).sum(),
            flush_ms: FLUSH_MS,
            patience_ms: PATIENCE_MS,
            is_old_generation: mspti.is_old_generation.into(),
            library: c_path(&mspti.library)?,
            lower_layers: [c_path(log)?, c_path(switchboard)?, c_path(driver)?],
        };
        self.watermark = now;
        self.channel.send(request.as_bytes(), Some(self.ring.file())).context("the agent has gone")
    }

    /// The answer comes through [`Self::news`], which also tells if the agent has gone.
    pub fn stop(&mut self) {
        let _ =
            self.channel.send(Request { command: command::STOP, ..Request::new_zeroed() }.as_bytes(), None);
    }

    pub fn news(&mut self) -> Option<News> {
        let mut reply = Reply::new_zeroed();
        match self.channel.receive(reply.as_mut_bytes()) {
            Received::Nothing => None,
            Received::End => Some(News::Gone),
            Received::Message(_) => Some(interpret(&reply)),
        }
    }

    /// Empties the ring. Every probe hit that precedes these records is by now in the probes' own ring.
    /// Returns the loss since the last call, if any.
    pub fn fetch(&mut self, clock: &Clock) -> Option<Event> {
        let state = self.ring.read_into(&mut self.fetched);
        let (from, now) = (self.watermark, clock.now());
        self.watermark = clock.of_monotonic(state.flushed_at).clamp(from.min(now), now);
        let count = state.dropped.saturating_sub(self.dropped_so_far).min(u32::MAX.into());
        self.dropped_so_far = state.dropped;
        (count > 0).then_some(Event::Loss(Loss { source: Source::Agent, count, from, to: now }))
    }

    /// Passes on what [`Self::fetch`] took.
    pub fn decode(&mut self, clock: &Clock, emit: impl FnMut(Event)) {
        self.decoder.decode(&self.fetched, clock, emit);
        self.fetched.clear();
    }

    pub fn watermark(&self) -> Time {
        self.watermark
    }
}

fn c_path(path: &Path) -> Result<[u8; PATH_BYTES]> {
    let (bytes, mut padded) = (path.as_os_str().as_bytes(), [0; PATH_BYTES]);
    ensure!(bytes.len() < PATH_BYTES, "the path {} is too long", path.display());
    padded[..bytes.len()].copy_from_slice(bytes);
    Ok(padded)
}

fn text_in(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

fn interpret(reply: &Reply) -> News {
    const CHECK_INSTALL: &str =
        "Check that CANN's toolkit, its MSPTI package and the driver are of matching releases.";
    let (text, has) = (text_in(&reply.text), |kind: u16| reply.code & (1 << kind) != 0);
    let failed = |reason: &str, advice: &str| News::Failed(cann::unusable(reason, advice));
    match reply.outcome {
        outcome::STARTED if !has(kind::KERNEL) => failed("MSPTI refused to record kernels", CHECK_INSTALL),
        outcome::STARTED => {
            News::Started { last_stale_id: reply.last_stale_id, has_collectives: has(kind::COMMUNICATION) }
        }
        outcome::STOPPED | outcome::JOB_EXITING => News::Stopped,
        outcome::TRACER_SILENT => failed(
            &format!("the agent stopped MSPTI, as npu-trace read nothing for {} s", PATIENCE_MS / 1000),
            "Do not suspend npu-trace during a capture.",
        ),
        outcome::LOAD_FAILED => failed(&format!("MSPTI does not load: {text}"), CHECK_INSTALL),
        outcome::FUNCTION_MISSING => {
            failed(&format!("this CANN is too old or incomplete for MSPTI: it lacks {text}"), CHECK_INSTALL)
        }
        outcome::ALREADY_SUBSCRIBED => failed(
            "another client is subscribed to MSPTI in this job, and it allows only one",
            "Stop that profiler (msMonitor's npu-monitor, or the job's own), then attach again.",
        ),
        outcome::CALL_FAILED => failed(&format!("{text} failed with result {}", reply.code), CHECK_INSTALL),
        outcome::TOO_MANY_CLIENTS => {
            failed("eight other captures of this job are running", "Wait for one to end.")
        }
        outcome::OUT_OF_MEMORY => {
            failed("the job has no memory to spare for MSPTI's buffers", "Use --no-agent.")
        }
        outcome::FORKED => {
            failed("this process is a fork of one in which MSPTI has run", "Attach to its parent.")
        }
        other => failed(&format!("the agent gave the unexpected answer {other}"), "Please report this."),
    }
}
