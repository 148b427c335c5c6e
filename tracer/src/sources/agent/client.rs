//! The tracer's side of the agent's protocol: starts and stops MSPTI, and reads its records.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tracer_analysis::model::event::{Event, Loss, LossSource};
use tracer_analysis::model::{MILLISECOND, Time};
use tracer_common::control::{PATH_BYTES, Reply, Request, command, outcome};
use tracer_common::ring::kind;
use zerocopy::{FromZeros, IntoBytes};

use super::channel::{Channel, Received};
use super::exit;
use super::handshake::{self, ensure_not_exiting};
use super::replies::{AgentEvent, SILENT_TRACER_TIMEOUT_MS, explain_refusal, text_before_nul};
use super::ring::Ring;
use crate::os::Clock;
use crate::target::cann::Mspti;
use crate::target::{Maps, Process};

/// The kinds of record that MSPTI is asked for. Each kind costs the job some time.
#[derive(Clone, Copy, Debug)]
pub struct Activities {
    /// Kernels and collectives, with their launches.
    pub device_work: bool,
    /// The job's mstx markers.
    pub markers: bool,
    /// Also the markers that torch_npu puts around its collectives.
    pub collective_markers: bool,
    /// How many launches the device may leave unanswered in the job's life. libmspti keeps about 120 bytes of each.
    pub max_lost_launches: u64,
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

/// A connection to the agent in one process, and the ring through which its records come.
pub struct Agent {
    channel: Channel,
    ring: Ring,
    /// Host records before this time have been fetched.
    watermark: Time,
    dropped_so_far: u64,
    has_gone: bool,
}

impl Agent {
    /// Loads the agent, or connects to the one that is loaded already. MSPTI is not touched yet.
    pub fn connect(process: &Process, maps: &Maps, wants_ranges: bool, flush_ms: u32) -> Result<Self> {
        let channel = handshake::connect(process, maps)?;
        let ring = Ring::create().context("cannot create the agent's ring")?;
        let request = Request {
            command: command::OPEN,
            wants_ranges: wants_ranges.into(),
            flush_ms,
            heartbeat_timeout_ms: SILENT_TRACER_TIMEOUT_MS,
            ..Request::new_zeroed()
        };
        let reply = handshake::exchange(&channel, &request, ring.file())?;
        match reply.outcome {
            outcome::OPENED => {}
            outcome::LOAD_FAILED | outcome::FUNCTION_MISSING => {
                bail!(
                    "this torch does not offer its range callbacks: {}",
                    text_before_nul(&reply.text)
                )
            }
            _ => bail!(explain_refusal(&reply)),
        }
        Ok(Self {
            channel,
            ring,
            watermark: 0,
            dropped_so_far: 0,
            has_gone: false,
        })
    }

    /// Starts MSPTI. The answer comes through [`Self::next_event`].
    pub fn start(
        &mut self,
        process: &Process,
        mspti: &Mspti,
        activities: Activities,
        now: Time,
    ) -> Result<()> {
        // The agent's exit handler reports any later exit, but not one that had begun before the agent was loaded.
        let maps = Maps::read(process)?;
        ensure_not_exiting(process, &maps)?;
        let [log, profapi, driver] = &mspti.lower_layers;
        let request = Request {
            command: command::START,
            exit_list: exit::handler_list(process, &maps)?,
            max_lost_launches: activities.max_lost_launches,
            kinds: activities.kinds(),
            is_old_generation: mspti.is_old_generation.into(),
            library: c_path(&mspti.library)?,
            lower_layers: [c_path(log)?, c_path(profapi)?, c_path(driver)?],
            ..Request::new_zeroed()
        };
        if self.watermark == 0 {
            self.watermark = now;
        }
        self.channel
            .send(request.as_bytes(), None)
            .context("the agent has gone")
    }

    /// Stops MSPTI once the device has run what is queued, or has made no progress for `stall_timeout`.
    /// The answer comes through [`Self::next_event`], which also reports if the agent has gone.
    pub fn stop(&mut self, stall_timeout: Time) {
        let drain_ms = (stall_timeout / MILLISECOND).try_into().unwrap_or(u32::MAX);
        self.send_stop(Request {
            drain_ms,
            ..Request::new_zeroed()
        });
    }

    /// Stops MSPTI at once. The device is known to have left `unanswered_launches` without a record.
    pub fn abandon(&mut self, unanswered_launches: u64) {
        let unanswered_launches = unanswered_launches.try_into().unwrap_or(u32::MAX);
        self.send_stop(Request {
            unanswered_launches,
            ..Request::new_zeroed()
        });
    }

    fn send_stop(&mut self, request: Request) {
        let request = Request {
            command: command::STOP,
            ..request
        };
        // If the agent has gone, the next read of the socket shows that.
        let _ = self.channel.send(request.as_bytes(), None);
    }

    /// The agent's next event, if there is one. It never waits.
    pub fn next_event(&mut self) -> Option<AgentEvent> {
        let mut reply = Reply::new_zeroed();
        match self.channel.receive(reply.as_mut_bytes()) {
            Received::Nothing => None,
            Received::End if self.has_gone => None,
            Received::End => {
                self.has_gone = true;
                Some(AgentEvent::Gone)
            }
            Received::Message(_) => Some(AgentEvent::from_reply(&reply)),
        }
    }

    /// Empties the ring. Every probe hit that precedes these records is by now in the probes' own ring.
    /// Returns the loss since the last call, if any.
    pub fn fetch(&mut self, clock: &Clock) -> Option<Event> {
        let status = self.ring.read();
        let from = self.watermark;
        let now = clock.now();
        self.watermark = clock.of_wall(status.flushed_at).clamp(from.min(now), now);
        let count = status
            .dropped
            .saturating_sub(self.dropped_so_far)
            .min(u32::MAX.into());
        self.dropped_so_far = status.dropped;
        (count > 0).then_some(Event::Loss(Loss {
            source: LossSource::Agent,
            count,
            from,
            to: now,
        }))
    }

    /// How many bytes of records wait to be fetched.
    pub fn waiting_bytes(&self) -> usize {
        self.ring.unread_bytes()
    }

    /// The records that the last [`Self::fetch`] took.
    pub fn fetched(&self) -> &[u8] {
        self.ring.last_read()
    }

    pub fn has_gone(&self) -> bool {
        self.has_gone
    }

    /// The time before which all host records have been fetched.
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
    let channel = handshake::connect(process, maps)?;
    let reply = handshake::exchange(&channel, &request, stream)?;
    ensure!(
        reply.outcome != outcome::FUNCTION_MISSING,
        "its Python does not offer {} to other libraries",
        text_before_nul(&reply.text)
    );
    ensure!(reply.outcome == outcome::OPENED, explain_refusal(&reply));
    Ok(())
}

fn c_path(path: &Path) -> Result<[u8; PATH_BYTES]> {
    let bytes = path.as_os_str().as_bytes();
    ensure!(
        bytes.len() < PATH_BYTES,
        "the path {} is too long",
        path.display()
    );
    let mut padded = [0; PATH_BYTES];
    padded[..bytes.len()].copy_from_slice(bytes);
    Ok(padded)
}
