//! Writes the steps of all ranks on a thread of its own, so that a slow disk does not keep the sources from
//! being read.
//!
//! The queue to that thread is limited. When it is full the captures wait, and their sources drop and count
//! events. When the thread ends for any reason, even a panic, every sink reports that it is full, so that no
//! capture waits for ever.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{Rank, StepData};

use super::sink::StepSink;
use crate::os::threads;

/// When more slices than this wait for the disk, the captures wait too.
const MAX_QUEUED_SLICES: usize = 20_000;
/// When more than this wait, the writer is told that it is behind.
const BEHIND_SLICES: usize = MAX_QUEUED_SLICES / 4;
/// How often a waiting capture checks for room in the queue.
const QUEUE_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Steps that are flushed together compress better. If the tracer is killed, no more than this is lost.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

/// The thread that writes one trace, and the source of a sink for each rank in it.
pub struct Recorder {
    queue: Sender<WriteRequest>,
    thread: JoinHandle<Result<TraceWriter>>,
    state: Arc<QueueState>,
    last_sink_id: usize,
}

/// The sink through which one rank's capture sends its steps to a [`Recorder`].
pub struct RankSink {
    id: usize,
    queue: Sender<WriteRequest>,
    state: Arc<QueueState>,
}

enum WriteRequest {
    ExpectRank(u32),
    AddRank { sink_id: usize, rank: Box<Rank> },
    Write { sink_id: usize, step: StepData },
    Stop,
}

/// What the writer's thread and the sinks share.
#[derive(Default)]
struct QueueState {
    /// No more steps will be written.
    is_full: AtomicBool,
    queued_slices: AtomicUsize,
}

impl Recorder {
    pub fn start(writer: TraceWriter) -> Result<Self> {
        let (queue, requests) = mpsc::channel();
        let state = Arc::new(QueueState::default());
        let thread_state = Arc::clone(&state);
        let thread = threads::spawn("writer", move || {
            let result = threads::catch_panic(|| Ok(write_until_stopped(writer, &requests, &thread_state)));
            // This also runs after a panic, so that no capture waits for room in the queue.
            thread_state.is_full.store(true, Ordering::Relaxed);
            result
        })?;
        Ok(Self {
            queue,
            thread,
            state,
            last_sink_id: 0,
        })
    }

    /// Makes the sink for one rank of a job whose ranks go up to `highest_rank`.
    pub fn sink(&mut self, highest_rank: u32) -> RankSink {
        let _ = self.queue.send(WriteRequest::ExpectRank(highest_rank));
        self.last_sink_id += 1;
        RankSink {
            id: self.last_sink_id,
            queue: self.queue.clone(),
            state: Arc::clone(&self.state),
        }
    }

    /// Waits until all that the sinks have been given is written, and returns the writer.
    pub fn stop(self) -> Result<TraceWriter> {
        let _ = self.queue.send(WriteRequest::Stop);
        self.thread
            .join()
            .map_err(|_| anyhow!("the trace's writer failed"))?
    }
}

// A send fails only when the writer's thread has ended. `is_full` and `Recorder::stop` report that.
impl StepSink for RankSink {
    fn introduce(&mut self, rank: &Rank) {
        let _ = self.queue.send(WriteRequest::AddRank {
            sink_id: self.id,
            rank: Box::new(rank.clone()),
        });
    }

    fn record(&mut self, step: StepData) {
        let queued_slices = &self.state.queued_slices;
        while queued_slices.load(Ordering::Relaxed) > MAX_QUEUED_SLICES && !self.is_full() {
            thread::sleep(QUEUE_POLL_INTERVAL);
        }
        queued_slices.fetch_add(step.slices.len(), Ordering::Relaxed);
        let _ = self.queue.send(WriteRequest::Write {
            sink_id: self.id,
            step,
        });
    }

    fn is_full(&self) -> bool {
        self.state.is_full.load(Ordering::Relaxed)
    }
}

fn write_until_stopped(
    mut writer: TraceWriter,
    requests: &Receiver<WriteRequest>,
    state: &QueueState,
) -> TraceWriter {
    let mut flush_at: Option<Instant> = None;
    let mut rank_index_by_sink = HashMap::default();
    loop {
        let timeout = flush_at.map_or(Duration::MAX, |time| {
            time.saturating_duration_since(Instant::now())
        });
        match requests.recv_timeout(timeout) {
            Ok(WriteRequest::ExpectRank(rank)) => writer.expect_rank(rank),
            Ok(WriteRequest::AddRank { sink_id, rank }) => {
                rank_index_by_sink.insert(sink_id, writer.add_rank(*rank));
            }
            Ok(WriteRequest::Write { sink_id, step }) => {
                if let Some(rank_index) = rank_index_by_sink.get(&sink_id) {
                    writer.write(*rank_index, &step);
                }
                let queued_before = state
                    .queued_slices
                    .fetch_sub(step.slices.len(), Ordering::Relaxed);
                writer.set_behind(queued_before.saturating_sub(step.slices.len()) > BEHIND_SLICES);
                flush_at.get_or_insert_with(|| Instant::now() + FLUSH_INTERVAL);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Ok(WriteRequest::Stop) | Err(RecvTimeoutError::Disconnected) => {
                state.is_full.store(true, Ordering::Relaxed);
                writer.flush();
                return writer;
            }
        }
        if flush_at.is_some_and(|time| time <= Instant::now()) {
            flush_at = None;
            writer.flush();
        }
        state.is_full.store(writer.is_full(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};

    use tracer_analysis::model::{Category, Provenance, Slice, Track};

    use super::*;

    /// A file that panics at the first write after its flag has been set.
    struct PanickingFile(Arc<AtomicBool>);

    impl Write for PanickingFile {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            assert!(!self.0.swap(false, Ordering::Relaxed), "a fault in the writer");
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn step_that_fills_the_queue() -> StepData {
        let slice = Slice::new(Category::Health, "filler".into(), Track::Health, 0, 1);
        StepData {
            end: 1,
            slices: vec![slice; MAX_QUEUED_SLICES + 1],
            ..StepData::default()
        }
    }

    #[test]
    fn a_panic_in_the_writer_leaves_no_capture_waiting() {
        let should_panic = Arc::new(AtomicBool::new(false));
        let file = Box::new(PanickingFile(Arc::clone(&should_panic)));
        let writer = TraceWriter::streaming_to(file, u64::MAX, &Provenance::default()).unwrap();
        should_panic.store(true, Ordering::Relaxed);
        let mut recorder = Recorder::start(writer).unwrap();
        let mut sink = recorder.sink(0);

        let (done, capture_ended) = mpsc::channel();
        thread::spawn(move || {
            sink.introduce(&Rank::default());
            while !sink.is_full() {
                sink.record(step_that_fills_the_queue());
            }
            done.send(()).unwrap();
        });

        capture_ended
            .recv_timeout(Duration::from_secs(60))
            .expect("the capture is still waiting");
        let error = recorder.stop().err().expect("the panic was not reported");
        assert_eq!(error.to_string(), "internal error: a fault in the writer");
    }
}
