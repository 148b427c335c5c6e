//! The request that captures a window of steps on a host's trainers.

use std::io::Write;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{CaptureOutcome, Provenance, Time};

use super::chunks::ChunkSender;
use super::{ForRank, Replies, Request, kept_trace, rank_captures};
use crate::capture::{CaptureCommand, CaptureEvent, CaptureOptions, RankSink, Recorder};
use crate::target::Trainer;

/// Captures these trainers.
#[derive(Deserialize, Serialize)]
pub struct Capture {
    pub trainers: Vec<Trainer>,
    pub options: CaptureOptions,
    pub output: CaptureOutput,
}

/// Where the steps go.
#[derive(Deserialize, Serialize)]
pub enum CaptureOutput {
    /// Straight to the coordinator's trace writer, with a sink for each trainer. Only its own host can do that.
    #[serde(skip)]
    Sinks(Vec<RankSink>),
    /// Into a trace of this host's ranks, which is sent in chunks while it is written.
    Chunks { provenance: Provenance, max_bytes: u64 },
    /// Into such a trace, which the worker keeps for the requests of [`kept_trace`].
    Kept { provenance: Provenance, max_bytes: u64 },
}

/// What a host sends during a capture.
#[derive(Deserialize, Serialize)]
#[allow(clippy::large_enum_variant, reason = "a reply is sent as soon as it is made")]
pub enum CaptureReply {
    Event(ForRank<CaptureEvent>),
    /// The next bytes of the host's trace, in Base64.
    Chunk(String),
    /// Every step has been delivered. The request itself ends later, when the last probe is out of the job.
    Finished,
}

impl Request for Capture {
    const NAME: &str = "capture";
    type Command = ForRank<CaptureCommand>;
    type Reply = CaptureReply;

    fn run(self, commands: Receiver<Self::Command>, replies: Replies<CaptureReply>) -> Result<()> {
        let record_into = |out: Box<dyn Write + Send>, provenance, max_bytes| {
            let mut recorder = Recorder::start(TraceWriter::streaming_to(out, max_bytes, &provenance)?)?;
            let sinks = self.trainers.iter().map(|_| recorder.sink(0)).collect();
            anyhow::Ok((sinks, Some(recorder)))
        };
        let (sinks, recorder) = match self.output {
            CaptureOutput::Sinks(sinks) => (sinks, None),
            CaptureOutput::Chunks {
                provenance,
                max_bytes,
            } => {
                let chunks = ChunkSender {
                    replies: replies.clone(),
                    as_reply: CaptureReply::Chunk,
                };
                record_into(Box::new(chunks), provenance, max_bytes)?
            }
            CaptureOutput::Kept {
                provenance,
                max_bytes,
            } => record_into(Box::new(kept_trace::create()?), provenance, max_bytes)?,
        };
        let events = replies.clone();
        let send_event = move |event| events.send(CaptureReply::Event(event));
        let captures = rank_captures::run(&self.trainers, sinks, &self.options, commands, send_event)?;
        if let Some(recorder) = recorder {
            recorder.stop()?.finish(CaptureOutcome::default())?;
        }
        replies.send(CaptureReply::Finished);
        for capture in captures {
            let _ = capture.thread.join();
        }
        Ok(())
    }

    fn shift_times(&mut self, offset: Time) {
        self.options.start_time = self.options.start_time.map(|time| time + offset);
    }

    fn shift_command(command: &mut Self::Command, offset: Time) {
        command.value.shift(offset);
    }

    fn shift_reply(reply: &mut CaptureReply, offset: Time) {
        if let CaptureReply::Event(event) = reply {
            event.value.shift(offset);
        }
    }
}
