//! The trace that a worker keeps after a capture, and the requests that read it.
//!
//! The file has no name, so it is gone when the worker ends.

use std::fs::File;
use std::io::Write;
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tracer_analysis::merge::{HostOutline, Selection, TracePart, TraceWriter, merge, summarise};
use tracer_analysis::model::{Diagnose, Diagnostic, RangeSet, Rank, Time};

use super::chunks::ChunkSender;
use super::{NoCommand, Replies, Request};

static KEPT: Mutex<Option<File>> = Mutex::new(None);

/// The request for what the coordinator needs to plan the summaries.
#[derive(Deserialize, Serialize)]
pub struct SendOutline;

/// The request for the summary of each rank.
#[derive(Deserialize, Serialize)]
pub struct SendSummaries {
    /// `None` is everything that was recorded.
    pub steps: Option<RangeSet>,
    /// What puts this host's times on the clock of the job's first host.
    pub offset: Time,
}

/// A piece of one rank's summary.
#[derive(Deserialize, Serialize)]
pub enum SummaryReply {
    /// The next bytes of the packed summary, in Base64.
    Chunk(String),
    /// The summary is complete, and is this rank's.
    Rank(Box<Rank>),
}

/// The request for a trace of some ranks. Each reply has its next bytes, in Base64.
#[derive(Deserialize, Serialize)]
pub struct SendRanks {
    pub ranks: Vec<u32>,
}

/// Makes a file that takes the place of the kept trace.
pub fn create() -> Result<File> {
    let file = tempfile::tempfile().diagnose(|| {
        Diagnostic::new("cannot make a temporary file for the trace").with_advice("Free some space in /tmp.")
    })?;
    *KEPT.lock().unwrap_or_else(PoisonError::into_inner) = Some(file.try_clone()?);
    Ok(file)
}

fn open() -> Result<TracePart> {
    let kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    let file = kept.as_ref().context("it has made no capture")?.try_clone()?;
    Ok(TracePart::new("its trace".into(), file))
}

impl Request for SendOutline {
    const NAME: &str = "outline";
    type Command = NoCommand;
    type Reply = HostOutline;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<HostOutline>) -> Result<()> {
        replies.send(HostOutline::read(&open()?)?);
        Ok(())
    }
}

impl Request for SendSummaries {
    const NAME: &str = "summaries";
    type Command = NoCommand;
    type Reply = SummaryReply;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<SummaryReply>) -> Result<()> {
        let mut chunks = ChunkSender {
            replies: replies.clone(),
            as_reply: SummaryReply::Chunk,
        };
        for rank in summarise(&open()?, self.steps, self.offset)? {
            chunks.write_all(&rank.summary.pack()?)?;
            replies.send(SummaryReply::Rank(Box::new(rank.rank)));
        }
        Ok(())
    }
}

impl Request for SendRanks {
    const NAME: &str = "ranks";
    type Command = NoCommand;
    type Reply = String;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<String>) -> Result<()> {
        let parts = [open()?];
        let selection = Selection {
            ranks: Some(RangeSet::of_ranks(self.ranks)),
            steps: None,
        };
        let merger = merge(&parts, &selection)?;
        let chunks = ChunkSender {
            replies,
            as_reply: String::from,
        };
        let mut writer = TraceWriter::streaming_to(Box::new(chunks), u64::MAX, &merger.provenance())?;
        let outcome = merger.write(&mut writer)?;
        writer.finish(outcome)?;
        Ok(())
    }
}
