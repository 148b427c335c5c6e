//! The queue and the thread of one exporter, and the count of what it loses.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};

use super::exporter::{Exporter, item_count};
use super::health::ExporterHealth;
use crate::os::threads;

/// The size of a queue above which records are dropped. The unit is one record, which takes about 70 bytes.
const MAX_SIZE_FOR_RECORDS: usize = 300_000;
/// Other messages still find room for a while after records are dropped.
const MAX_SIZE: usize = MAX_SIZE_FOR_RECORDS * 9 / 8;
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);

/// The sending end of an exporter's queue.
pub(super) struct ExporterQueue {
    name: String,
    pub wants_records: bool,
    /// `None` once the queue is closed.
    sender: Option<Sender<Arc<MonitorMessage>>>,
    counts: SharedCounts,
    thread: JoinHandle<()>,
    has_reported_loss: bool,
}

/// What the sending end and the exporter's thread both count.
#[derive(Default)]
struct Counts {
    /// The sum of [`size_in_queue`] over the messages that wait.
    queue_size: usize,
    /// The items that are in the queue or in the exporter's buffer.
    unwritten_items: u64,
    lost_items: u64,
    last_error: Option<Diagnostic>,
    /// After a panic the exporter is gone, and all further messages are lost.
    has_panicked: bool,
}

/// A handle to the counts. The lock is never held while the exporter runs.
#[derive(Clone, Default)]
struct SharedCounts(Arc<Mutex<Counts>>);

impl ExporterQueue {
    /// Starts the exporter's thread.
    pub fn start(name: String, mut exporter: impl Exporter + 'static) -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let wants_records = exporter.wants_records();
        let counts = SharedCounts::default();
        let thread_counts = counts.clone();
        let thread = threads::spawn("exporter", move || {
            let counts = &thread_counts;
            let outcome = threads::catch_panic(move || {
                export_until_closed(&mut exporter, &messages, counts);
                Ok(())
            });
            if let Err(panic) = outcome {
                counts.lock().on_panic(&panic);
            }
        })?;
        Ok(Self {
            name,
            wants_records,
            sender: Some(sender),
            counts,
            thread,
            has_reported_loss: false,
        })
    }

    /// Never waits for the exporter. A message that does not fit is counted as lost.
    pub fn send(&self, message: &Arc<MonitorMessage>) {
        let max_size = match **message {
            MonitorMessage::Records(..) if !self.wants_records => return,
            MonitorMessage::Records(..) => MAX_SIZE_FOR_RECORDS,
            _ => MAX_SIZE,
        };
        let mut counts = self.counts.lock();
        if counts.queue_size <= max_size
            && let Some(sender) = &self.sender
            && sender.send(message.clone()).is_ok()
        {
            counts.queue_size += size_in_queue(message);
            counts.unwritten_items += item_count(message);
        } else {
            counts.lost_items += item_count(message);
        }
    }

    /// Lets the thread end once it has written what is in the queue.
    pub fn close(&mut self) {
        self.sender = None;
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    /// The size of the messages that wait, in records.
    pub fn size(&self) -> usize {
        self.counts.lock().queue_size
    }

    pub fn health(&self) -> ExporterHealth {
        let counts = self.counts.lock();
        ExporterHealth {
            name: self.name.clone(),
            lost: counts.lost_items,
            error: counts.last_error.clone(),
        }
    }

    /// Returns a notice the first time that it is called after a loss.
    pub fn new_failure(&mut self) -> Option<Notice> {
        let counts = self.counts.lock();
        if self.has_reported_loss || counts.lost_items == 0 {
            return None;
        }
        self.has_reported_loss = true;
        let advice = if counts.has_panicked {
            "This output has stopped. The other outputs go on."
        } else {
            "The job and the other outputs go on, and it is tried again."
        };
        Some(self.loss_notice(&counts).with_advice(advice))
    }

    /// Gives up on whatever is still unwritten. Returns a notice if the user has something more to learn.
    pub fn last_failure(mut self) -> Option<Notice> {
        if self.is_running() {
            let counts = self.counts.lock();
            // Even with no item left, the exporter has not completed its file.
            let lost = counts.lost_items + counts.unwritten_items.max(1);
            let advice =
                format!("It did not finish in time. Records and other messages lost in all: {lost}.");
            return Some(self.loss_notice(&counts).with_advice(advice));
        }
        // The earlier notice may have gone to this very exporter, if it is the terminal.
        if self.counts.lock().has_panicked {
            self.has_reported_loss = false;
        }
        self.new_failure()
    }

    fn loss_notice(&self, counts: &Counts) -> Notice {
        let cause = counts.last_error.clone().unwrap_or("it is too slow".into());
        let diagnostic = cause.prefixed(format!("{} is losing data", self.name));
        Notice::warning(NoticeKind::SinkFailed, diagnostic)
    }
}

impl SharedCounts {
    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Counts {
    /// `items` have left the exporter in one call: they were written if it succeeded, and are lost if it failed.
    fn settle(&mut self, items: u64, outcome: Result<()>) {
        self.unwritten_items = self.unwritten_items.saturating_sub(items);
        if let Err(error) = outcome {
            self.on_error(items, &error);
        }
    }

    /// Every error counts as a loss, even if the exporter cannot say how much it has lost.
    fn on_error(&mut self, items: u64, error: &anyhow::Error) {
        self.lost_items += items.max(1);
        self.last_error = Some(Diagnostic::of(error));
    }

    fn on_panic(&mut self, panic: &anyhow::Error) {
        let items = std::mem::take(&mut self.unwritten_items);
        self.on_error(items, panic);
        self.queue_size = 0;
        self.has_panicked = true;
    }
}

/// About how much memory a message takes, in records.
fn size_in_queue(message: &MonitorMessage) -> usize {
    match message {
        MonitorMessage::Records(_, records) => records.len() + 4,
        MonitorMessage::Tensors { rows, .. } => rows.len() / 4 + 4,
        MonitorMessage::Interval(interval) => 16 * (interval.ranks.len() + 1),
        _ => 8,
    }
}

fn export_until_closed(
    exporter: &mut dyn Exporter,
    messages: &Receiver<Arc<MonitorMessage>>,
    counts: &SharedCounts,
) {
    let mut flush_at: Option<Instant> = None;
    loop {
        let timeout = flush_at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        match messages.recv_timeout(timeout) {
            Ok(message) => {
                export(exporter, &message, counts);
                if matches!(*message, MonitorMessage::Interval(_)) {
                    flush_at = Some(Instant::now());
                } else if flush_at.is_none() {
                    flush_at = Some(Instant::now() + FLUSH_INTERVAL);
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return flush(exporter, counts),
        }
        if flush_at.is_some_and(|at| at <= Instant::now()) {
            flush_at = None;
            flush(exporter, counts);
        }
    }
}

fn export(exporter: &mut dyn Exporter, message: &MonitorMessage, counts: &SharedCounts) {
    let held = exporter.buffered_items() + item_count(message);
    let outcome = exporter.export(message);
    let settled = held.saturating_sub(exporter.buffered_items());
    let mut counts = counts.lock();
    counts.settle(settled, outcome);
    counts.queue_size -= size_in_queue(message);
}

fn flush(exporter: &mut dyn Exporter, counts: &SharedCounts) {
    let held = exporter.buffered_items();
    let outcome = exporter.flush();
    let settled = held.saturating_sub(exporter.buffered_items());
    counts.lock().settle(settled, outcome);
}
