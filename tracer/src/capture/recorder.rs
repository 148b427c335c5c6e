//! Works at a desk on a thread of its own, so that a slow disk does not keep the rings from being read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{Rank, StepData};

use crate::os::threads;

/// When this many slices wait for the disk, the captures wait too, and their sources drop and count.
const MAX_QUEUED_SLICES: usize = 100_000;
/// Units that share a chunk compress better, and a kill loses no more than this.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

/// Where one rank's sealed units go.
pub trait Sink {
    /// Called once, before any unit.
    fn introduce(&mut self, rank: &Rank);
    fn record(&mut self, unit: StepData);
    /// Whether it takes no more.
    fn is_full(&self) -> bool;
}

pub struct Recorder {
    queue: Sender<Entry>,
    thread: JoinHandle<Result<TraceWriter>>,
    shared: Arc<Shared>,
    sinks: usize,
}

pub struct RankSink {
    number: usize,
    queue: Sender<Entry>,
    shared: Arc<Shared>,
}

enum Entry {
    Expect(u32),
    Rank(usize, Rank),
    Unit(usize, StepData),
    End,
}

#[derive(Default)]
struct Shared {
    is_full: AtomicBool,
    queued_slices: AtomicUsize,
}

impl Recorder {
    pub fn start(desk: TraceWriter) -> Result<Self> {
        let ((queue, entries), shared) = (mpsc::channel(), Arc::new(Shared::default()));
        let theirs = shared.clone();
        let thread = thread::Builder::new().name("writer".into()).spawn(move || {
            let writer = threads::catch_panic(|| Ok(work(desk, &entries, &theirs)));
            // Also after a panic, so that no capture waits for room in the queue.
            theirs.is_full.store(true, Ordering::Relaxed);
            writer
        })?;
        Ok(Self {
            queue,
            thread,
            shared,
            sinks: 0,
        })
    }

    /// For a rank of a job that has those up to `highest_rank`.
    pub fn sink(&mut self, highest_rank: u32) -> RankSink {
        let _ = self.queue.send(Entry::Expect(highest_rank));
        self.sinks += 1;
        RankSink {
            number: self.sinks,
            queue: self.queue.clone(),
            shared: self.shared.clone(),
        }
    }

    /// Returns the desk, once all that has been given to the sinks is written.
    pub fn stop(self) -> Result<TraceWriter> {
        let _ = self.queue.send(Entry::End);
        self.thread
            .join()
            .map_err(|_| anyhow!("the trace's writer failed"))?
    }
}

impl Sink for RankSink {
    fn introduce(&mut self, rank: &Rank) {
        let _ = self.queue.send(Entry::Rank(self.number, rank.clone()));
    }

    fn record(&mut self, unit: StepData) {
        while self.shared.queued_slices.load(Ordering::Relaxed) > MAX_QUEUED_SLICES && !self.is_full() {
            thread::sleep(Duration::from_millis(1));
        }
        self.shared
            .queued_slices
            .fetch_add(unit.slices.len(), Ordering::Relaxed);
        let _ = self.queue.send(Entry::Unit(self.number, unit));
    }

    fn is_full(&self) -> bool {
        self.shared.is_full.load(Ordering::Relaxed)
    }
}

fn work(mut desk: TraceWriter, entries: &Receiver<Entry>, shared: &Shared) -> TraceWriter {
    let (mut flush_at, mut indices) = (None, HashMap::default());
    loop {
        let timeout = flush_at.map_or(Duration::MAX, |at: Instant| {
            at.saturating_duration_since(Instant::now())
        });
        match entries.recv_timeout(timeout) {
            Ok(Entry::Expect(rank)) => desk.expect_rank(rank),
            Ok(Entry::Rank(number, rank)) => drop(indices.insert(number, desk.add_rank(rank))),
            Ok(Entry::Unit(number, unit)) => {
                indices
                    .get(&number)
                    .into_iter()
                    .for_each(|index| desk.write(*index, &unit));
                let queued = shared
                    .queued_slices
                    .fetch_sub(unit.slices.len(), Ordering::Relaxed);
                desk.set_behind(queued.saturating_sub(unit.slices.len()) > MAX_QUEUED_SLICES / 4);
                flush_at.get_or_insert_with(|| Instant::now() + FLUSH_INTERVAL);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Entry::End) | Err(RecvTimeoutError::Disconnected) => {
                shared.is_full.store(true, Ordering::Relaxed);
                desk.flush();
                return desk;
            }
        }
        if flush_at.take_if(|at| *at <= Instant::now()).is_some() {
            desk.flush();
        }
        shared.is_full.store(desk.is_full(), Ordering::Relaxed);
    }
}
