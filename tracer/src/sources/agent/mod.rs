//! The device side: the agent in the job, and the MSPTI records that it passes on.

mod channel;
mod decode;
mod exit;
mod image;
mod inject;
mod ring;

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tracer_analysis::model::event::{Event, Loss, Source};
use tracer_analysis::model::{Diagnostic, MILLISECOND, Notice, NoticeKind, Time};
use tracer_common::control::{self, Hello, PATH_BYTES, Reply, Request, command, outcome};
use tracer_common::ring::kind;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::channel::{Channel, Received};
use self::decode::Decoder;
pub use self::inject::check_circumstances;
use self::ring::Ring;
use crate::os::Clock;
use crate::target::cann::{self, Mspti};
use crate::target::{Maps, Process};

/// A tracer that has been stopped, say by Ctrl-Z, leaves the job profiling for no longer than this.
const PATIENCE_MS: u32 = 10_000;
pub const GIL_REMEDY: &str = "`npu-trace hang` shows what holds it, and needs no GIL.";
const ENDING: &str = "the job is exiting\nAttach to a job that is under way.";
pub const CHECK_INSTALL: &str =
    "Check that CANN's toolkit, its MSPTI package and the driver are of matching releases.";
const OPEN_TIMEOUT: Duration = Duration::from_secs(15);

/// What MSPTI is asked for. Each kind costs the job something.
#[derive(Clone, Copy, Debug)]
pub struct Activities {
    /// Kernels and collectives, with their launches.
    pub device_work: bool,
    /// The job's mstx markers.
    pub markers: bool,
    /// Also those that torch_npu puts round its collectives.
    pub collective_markers: bool,
    /// How many launches the device may leave unanswered in the job's life. libmspti keeps about 120 bytes of each.
    pub most_lost_launches: u64,
}

impl Activities {
    fn kinds(self) -> u32 {
        let choices = [
            (self.device_work, kind::DEVICE_WORK),
            (self.markers, 1 << kind::MARKER),
            (self.collective_markers, 1 << kind::COLLECTIVE_MARKERS),
        ];
        choices
            .into_iter()
            .filter(|(is_chosen, _)| *is_chosen)
            .map(|(_, kinds)| kinds)
            .sum()
    }
}

pub struct Agent {
    channel: Channel,
    ring: Ring,
    decoder: Decoder,
    /// What the last [`Self::fetch`] took out of the ring.
    fetched: Vec<u8>,
    /// Host records before this time have been fetched.
    watermark: Time,
    dropped_so_far: u64,
    has_gone: bool,
}

/// What the agent has to say.
#[derive(Debug)]
pub enum AgentEvent {
    Started {
        last_stale_id: u64,
        has_kernels: bool,
        has_collectives: bool,
    },
    /// MSPTI stopped as asked, and has passed on all there was.
    Stopped,
    /// The same, because the job is exiting.
    JobExiting,
    /// Its socket closed.
    Gone,
    Failed(Notice),
}

impl Agent {
    /// Loads the agent, or calls on the one that is resident. MSPTI is not touched yet.
    pub fn connect(process: &Process, maps: &Maps, wants_ranges: bool, flush_ms: u32) -> Result<Self> {
        let channel = greet(process, maps)?;
        let ring = Ring::create().context("cannot create the agent's ring")?;
        let (wants_ranges, patience_ms) = (wants_ranges.into(), PATIENCE_MS);
        let request = Request {
            command: command::OPEN,
            wants_ranges,
            flush_ms,
            patience_ms,
            ..Request::new_zeroed()
        };
        let reply = ask(&channel, &request, ring.file())?;
        match reply.outcome {
            outcome::OPENED => {}
            outcome::LOAD_FAILED | outcome::FUNCTION_MISSING => {
                bail!(
                    "this torch does not offer its range callbacks: {}",
                    text_in(&reply.text)
                )
            }
            _ => bail!(Diagnostic::new(explain(&reply).0).with_advice(explain(&reply).1)),
        }
        let (decoder, fetched) = Default::default();
        Ok(Self {
            channel,
            ring,
            decoder,
            fetched,
            watermark: 0,
            dropped_so_far: 0,
            has_gone: false,
        })
    }

    /// Starts MSPTI. The answer comes through [`Self::news`].
    pub fn start(
        &mut self,
        process: &Process,
        mspti: &Mspti,
        activities: Activities,
        now: Time,
    ) -> Result<()> {
        // The agent's exit handler tells of any later exit, but not of one that was under way when it came.
        let maps = Maps::read(process)?;
        ensure!(!exit::is_under_way(process, &maps), "{ENDING}");
        let [log, switchboard, driver] = &mspti.lower_layers;
        let request = Request {
            command: command::START,
            exit_list: exit::handler_list(process, &maps)?,
            most_lost_launches: activities.most_lost_launches,
            kinds: activities.kinds(),
            is_old_generation: mspti.is_old_generation.into(),
            library: c_path(&mspti.library)?,
            lower_layers: [c_path(log)?, c_path(switchboard)?, c_path(driver)?],
            ..Request::new_zeroed()
        };
        if self.watermark == 0 {
            self.watermark = now;
        }
        self.channel
            .send(request.as_bytes(), None)
            .context("the agent has gone")
    }

    /// Stops MSPTI once the device has run what is queued, or has stood still for `patience`.
    /// The answer comes through [`Self::news`], which also tells if the agent has gone.
    pub fn stop(&mut self, patience: Time) {
        let drain_ms = (patience / MILLISECOND).try_into().unwrap_or(u32::MAX);
        self.send_stop(Request {
            drain_ms,
            ..Request::new_zeroed()
        });
    }

    /// Stops it at once, with this many launches that the device is known to have left unanswered.
    pub fn abandon(&mut self, unanswered_launches: u64) {
        let unanswered_launches = unanswered_launches.try_into().unwrap_or(u32::MAX);
        self.send_stop(Request {
            unanswered_launches,
            ..Request::new_zeroed()
        });
    }

    fn send_stop(&mut self, request: Request) {
        let _ = self.channel.send(
            Request {
                command: command::STOP,
                ..request
            }
            .as_bytes(),
            None,
        );
    }

    pub fn news(&mut self) -> Option<AgentEvent> {
        let mut reply = Reply::new_zeroed();
        match self.channel.receive(reply.as_mut_bytes()) {
            Received::Nothing => None,
            Received::End => (!std::mem::replace(&mut self.has_gone, true)).then_some(AgentEvent::Gone),
            Received::Message(_) => Some(interpret(&reply)),
        }
    }

    /// Empties the ring. Every probe hit that precedes these records is by now in the probes' own ring.
    /// Returns the loss since the last call, if any.
    pub fn fetch(&mut self, clock: &Clock) -> Option<Event> {
        let state = self.ring.read_into(&mut self.fetched);
        let (from, now) = (self.watermark, clock.now());
        self.watermark = clock.of_wall(state.flushed_at).clamp(from.min(now), now);
        let count = state
            .dropped
            .saturating_sub(self.dropped_so_far)
            .min(u32::MAX.into());
        self.dropped_so_far = state.dropped;
        (count > 0).then_some(Event::Loss(Loss {
            source: Source::Agent,
            count,
            from,
            to: now,
        }))
    }

    /// Passes on what [`Self::fetch`] took.
    pub fn decode(&mut self, clock: &Clock, emit: impl FnMut(Event)) {
        self.decoder.decode(&self.fetched, clock, emit);
        self.fetched.clear();
    }

    pub fn has_gone(&self) -> bool {
        self.has_gone
    }

    pub fn watermark(&self) -> Time {
        self.watermark
    }
}

/// Has the agent start a thread in the job's Python, which reads its program from the other end of `stream`.
pub fn start_python(process: &Process, maps: &Maps, stream: &impl AsFd) -> Result<()> {
    let request = Request {
        command: command::PYTHON,
        ..Request::new_zeroed()
    };
    let reply = ask(&greet(process, maps)?, &request, stream)?;
    ensure!(
        reply.outcome != outcome::FUNCTION_MISSING,
        "its Python does not offer {} to other libraries",
        text_in(&reply.text)
    );
    ensure!(
        reply.outcome == outcome::OPENED,
        Diagnostic::new(explain(&reply).0).with_advice(explain(&reply).1)
    );
    Ok(())
}

fn greet(process: &Process, maps: &Maps) -> Result<Channel> {
    ensure!(!exit::is_under_way(process, maps), "{ENDING}");
    let channel = inject::invite(process, maps)?;
    let mut message = [0; 512];
    let length = match channel.receive(&mut message) {
        Received::Message(length) => length,
        Received::Nothing => {
            bail!(
                Diagnostic::new("the job's dynamic loader stayed busy")
                    .with_advice("Attach again once the job has finished importing.")
            )
        }
        Received::End => bail!("the job could not load the agent"),
    };
    let Some((hello, _)) = Hello::read_from_prefix(&message[..length])
        .ok()
        .filter(|(it, _)| it.magic == control::MAGIC)
    else {
        // The loader's message begins with the descriptor's path, which tells a user nothing.
        let text = text_in(&message);
        bail!(
            "the job could not load the agent: {}",
            text.split_once(": ").map_or(&*text, |(_, cause)| cause)
        );
    };
    let (theirs, ours) = (hello.version, control::VERSION);
    ensure!(
        theirs == ours,
        "the agent in the job speaks protocol {theirs}, and this npu-trace {ours}"
    );

    Ok(channel)
}

fn ask(channel: &Channel, request: &Request, file: &impl AsFd) -> Result<Reply> {
    channel
        .send(request.as_bytes(), Some(file.as_fd()))
        .context("the agent has gone")?;
    channel.wait(OPEN_TIMEOUT);
    let mut reply = Reply::new_zeroed();
    channel.receive(reply.as_mut_bytes());
    ensure!(
        reply.outcome != 0,
        Diagnostic::new("the agent in the job does not answer")
            .with_advice("MSPTI may be stuck in an earlier capture. Try again later.")
    );
    Ok(reply)
}

fn c_path(path: &Path) -> Result<[u8; PATH_BYTES]> {
    let (bytes, mut padded) = (path.as_os_str().as_bytes(), [0; PATH_BYTES]);
    ensure!(
        bytes.len() < PATH_BYTES,
        "the path {} is too long",
        path.display()
    );
    padded[..bytes.len()].copy_from_slice(bytes);
    Ok(padded)
}

fn text_in(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

fn interpret(reply: &Reply) -> AgentEvent {
    let has = |kind: u16| reply.code & (1 << kind) != 0;
    match reply.outcome {
        outcome::STARTED => AgentEvent::Started {
            last_stale_id: reply.last_stale_id,
            has_kernels: has(kind::KERNEL),
            has_collectives: has(kind::COMMUNICATION),
        },
        outcome::TOO_MANY_LOST => {
            let text = format!(
                "MSPTI stays off: the device has left {} launches unanswered, and libmspti keeps each in the job's memory",
                reply.code
            );
            let advice =
                "Stop any other profiler that uses this device. Steps and host calls are still recorded.";
            AgentEvent::Failed(Notice::warning(NoticeKind::MsptiBacklogFull, text).with_advice(advice))
        }
        outcome::STOPPED => AgentEvent::Stopped,
        outcome::JOB_EXITING => AgentEvent::JobExiting,
        outcome::GAVE_WAY => AgentEvent::Failed(cann::gave_way()),
        _ => AgentEvent::Failed(cann::unusable(explain(reply).0, explain(reply).1)),
    }
}

/// The cause of a refusal, and its remedy.
fn explain(reply: &Reply) -> (String, &'static str) {
    let text = text_in(&reply.text);
    match reply.outcome {
        outcome::DESTRUCTORS_STAY => (
            "libmspti cannot be kept from running its destructors, which could ruin the job's exit".into(),
            "A security module may forbid mprotect. Use --no-agent.",
        ),
        outcome::TRACER_SILENT => (
            format!(
                "the agent stopped, as npu-trace read nothing for {} s",
                PATIENCE_MS / 1000
            ),
            "Do not suspend npu-trace during a capture.",
        ),
        outcome::LOAD_FAILED => (format!("MSPTI does not load: {text}"), CHECK_INSTALL),
        outcome::FUNCTION_MISSING => (
            format!("this CANN is too old or incomplete for MSPTI: it lacks {text}"),
            CHECK_INSTALL,
        ),
        outcome::ALREADY_SUBSCRIBED => (
            "another client is subscribed to MSPTI in this job, and it allows only one".into(),
            "Stop that profiler (msMonitor's npu-monitor, or the job's own), then attach again.",
        ),
        outcome::CALL_FAILED => (format!("{text} failed with result {}", reply.code), CHECK_INSTALL),
        outcome::TOO_MANY_CLIENTS => (
            "eight other captures of this job are running".into(),
            "Wait for one to end.",
        ),
        outcome::OUT_OF_MEMORY => (
            "the job has no memory to spare for MSPTI's buffers".into(),
            "Use --no-agent.",
        ),
        outcome::FORKED => (
            "this process was forked from one that had been traced".into(),
            "Attach to its parent.",
        ),
        outcome::NO_OPEN_DEVICE => (
            "the job has no device open".into(),
            "Attach to a trainer, once it has started.",
        ),
        outcome::PYTHON_NOT_RUNNING => (
            "its Python is starting or ending".into(),
            "Attach to a job that is under way.",
        ),
        outcome::PYTHON_BUSY => (
            "its Python has not let go of the GIL since an earlier attempt".into(),
            GIL_REMEDY,
        ),
        other => (
            format!("the agent gave the unexpected answer {other}"),
            "Please report this.",
        ),
    }
}
