//! Writes and sums up units on a thread of its own, so that a slow disk does not keep the rings from being read.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::Sink;
use crate::analysis::Summary;
use crate::formats::output::{self, Output};
use crate::formats::perfetto::{RankId, Writer};
use crate::timeline::{Ending, Notice, Provenance, Rank, Slice, Time, Track, Unit};

/// When this many slices wait for the disk, the capture waits too, and its sources drop and count.
const MAX_QUEUED_SLICES: usize = 200_000;
/// Units that share a chunk compress better, and a kill loses no more than this.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

pub struct Recorder {
    output: Output,
    units: Sender<Unit>,
    thread: JoinHandle<Desk>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    is_full: AtomicBool,
    queued_slices: AtomicUsize,
}

pub struct Recorded {
    pub path: PathBuf,
    pub bytes: u64,
    pub rank: Rank,
    pub summary: Summary,
    pub ending: Ending,
}

/// What the writing thread owns.
struct Desk {
    writer: Writer<Counted>,
    bytes: Arc<AtomicU64>,
    max_bytes: u64,
    rank: Rank,
    rank_id: Option<RankId>,
    summary: Summary,
    /// How many of the summary's units are surely in the file.
    units_flushed: usize,
    /// A unit was left out, as the file had reached its limit.
    was_over_limit: bool,
    error: Option<io::Error>,
}

struct Counted(File, Arc<AtomicU64>);

impl Write for Counted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.fetch_add(written as u64, Ordering::Relaxed);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Recorder {
    /// Writes the file's head, so that a place that cannot be written is found before the job is touched.
    pub fn create(path: &Path, max_bytes: u64, provenance: &Provenance, rank: Rank) -> Result<Self> {
        let (output, file) = Output::create(path)?;
        let bytes = Arc::new(AtomicU64::new(0));
        let writer = match Writer::new(Counted(file, bytes.clone()), provenance) {
            Ok(writer) => writer,
            Err(error) => {
                output.discard();
                return Err(output::explain(path, &error));
            }
        };
        let (rank_id, summary, units_flushed, was_over_limit, error) = Default::default();
        let desk =
            Desk { writer, bytes, max_bytes, rank, rank_id, summary, units_flushed, was_over_limit, error };
        let (units, queue) = mpsc::channel();
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        let thread =
            thread::Builder::new().name("writer".into()).spawn(move || desk.work(&queue, &theirs))?;
        Ok(Self { output, units, thread, shared })
    }

    /// Removes the file: there is nothing to keep.
    pub fn discard(self) {
        self.output.discard();
    }

    /// If the disk has filled, the units that reached it stay under the unfinished name, where they can be opened.
    /// Any notice that this adds comes last in the ending.
    pub fn finish(self, mut ending: Ending) -> Result<Recorded> {
        drop(self.units);
        let mut desk = self.thread.join().map_err(|_| anyhow!("the trace's writer failed"))?;
        if desk.was_over_limit {
            let text =
                format!("the trace reached its size limit after {} steps or spans", desk.summary.units.len());
            ending.notices.push(
                Notice::missing("size_limit", text).advise("Raise --max-size, or use a lower --level."),
            );
        }
        let start = ending.notices.iter().find_map(|notice| notice.span).map_or(0, |(start, _)| start);
        let outcome = match desk.error.take() {
            Some(error) => Err(error),
            None => desk.rank_id(start).and_then(|_| desk.writer.finish(&ending).map(drop)),
        };

        let path = match outcome {
            Ok(()) => self.output.finish()?,
            Err(error) => {
                let (path, whole) = (self.output.unfinished_path(), desk.units_flushed);
                let explanation = output::explain(&path, &error);
                if whole == 0 {
                    self.output.discard();
                    return Err(explanation);
                }
                let text = explanation.to_string();
                let (cause, remedy) = text.rsplit_once('\n').unwrap_or((&text, ""));
                let text = format!("{cause}; the file holds the first {whole} steps or spans");
                ending.notices.push(Notice::missing("write_failed", text).advise(remedy));
                path
            }
        };
        Ok(Recorded {
            path,
            bytes: desk.bytes.load(Ordering::Relaxed),
            rank: desk.rank,
            summary: desk.summary,
            ending,
        })
    }
}

impl Sink for Recorder {
    fn record(&mut self, unit: Unit) {
        // The thread ends early only by a panic, which `finish` reports.
        while self.shared.queued_slices.load(Ordering::Relaxed) > MAX_QUEUED_SLICES
            && !self.thread.is_finished()
        {
            thread::sleep(Duration::from_millis(1));
        }
        self.shared.queued_slices.fetch_add(unit.slices.len(), Ordering::Relaxed);
        let _ = self.units.send(unit);
    }

    fn is_full(&self) -> bool {
        self.shared.is_full.load(Ordering::Relaxed)
    }
}

impl Desk {
    fn work(mut self, queue: &Receiver<Unit>, shared: &Shared) -> Self {
        let mut flush_at = None;
        loop {
            let timeout =
                flush_at.map_or(Duration::MAX, |at: Instant| at.saturating_duration_since(Instant::now()));
            let received = queue.recv_timeout(timeout);
            if let Ok(unit) = &received {
                self.error = self.error.take().or_else(|| self.write(unit).err());
                shared.queued_slices.fetch_sub(unit.slices.len(), Ordering::Relaxed);
                flush_at.get_or_insert_with(|| Instant::now() + FLUSH_INTERVAL);
            }
            if flush_at.take_if(|at| received.is_err() || *at <= Instant::now()).is_some() {
                self.error = self.error.take().or_else(|| self.writer.flush().err());
                if self.error.is_none() {
                    self.units_flushed = self.summary.units.len();
                }
            }

            shared.is_full.store(self.error.is_some() || self.was_over_limit, Ordering::Relaxed);
            if matches!(received, Err(RecvTimeoutError::Disconnected)) {
                return self;
            }
        }
    }

    fn write(&mut self, unit: &Unit) -> io::Result<()> {
        if self.bytes.load(Ordering::Relaxed) >= self.max_bytes {
            self.was_over_limit = true;
            return Ok(());
        }
        if self.rank_id.is_none() {
            let device = |slice: &Slice| match slice.track {
                Track::Stream { device, .. } => Some(device),
                _ => None,
            };
            self.rank.device = unit.slices.iter().find_map(device).or(self.rank.device);
        }
        let rank_id = self.rank_id(unit.start)?;
        self.summary.add(unit);
        self.writer.write_unit(rank_id, unit)
    }

    /// The rank is described as late as possible, since its first kernels say for sure which device it uses.
    fn rank_id(&mut self, start: Time) -> io::Result<RankId> {
        match self.rank_id {
            Some(id) => Ok(id),
            None => self.writer.add_rank(&self.rank, start).inspect(|id| self.rank_id = Some(*id)),
        }
    }
}
