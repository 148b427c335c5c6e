//! Where the messages of `monitor` and `tensors` go. Each outlet has a thread and a queue of its own, so that one which is slow or fails
//! loses only its own messages, and those are counted.

mod csv;
mod file;
mod jsonl;
mod per_process;
mod prometheus;
mod sqlite;
mod tensorboard;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};

pub use self::csv::Csv;
pub use self::file::Directory;
pub use self::jsonl::{Jsonl, Rotation};
pub use self::per_process::PerProcess;
pub use self::prometheus::Prometheus;
pub use self::sqlite::Sqlite;
pub use self::tensorboard::TensorBoard;

/// In records, of which one takes about 70 bytes. What is not a record still finds room for a while after that.
const MAX_QUEUED: usize = 300_000;
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// At the end, for an outlet that gets no further.
const LAST_WAIT: Duration = Duration::from_secs(5);

pub trait Exporter: Send {
    fn take(&mut self, message: &MonitorMessage) -> Result<()>;

    /// Called after each interval, and within a second of any other message.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn wants_records(&self) -> bool {
        false
    }
}

#[derive(Default)]
pub struct Exporters(Vec<ExporterQueue>);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ExporterHealth {
    pub name: String,
    /// Records and other messages that it had no room for, or failed to write.
    pub lost: u64,
    /// The last.
    pub error: Option<String>,
}

struct ExporterQueue {
    name: String,
    wants_records: bool,
    queue: Sender<Arc<MonitorMessage>>,
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
    has_complained: bool,
}

#[derive(Default)]
struct Shared {
    queued: AtomicUsize,
    lost: AtomicU64,
    error: Mutex<Option<String>>,
}

/// How many things it holds, and about how many records' room it takes.
fn measure(message: &MonitorMessage) -> (u64, usize) {
    match message {
        MonitorMessage::Records(_, records) => (records.len() as u64, records.len() + 4),
        MonitorMessage::Tensors { rows, .. } => (rows.len() as u64, rows.len() / 4 + 4),
        MonitorMessage::Interval(interval) => (1, 16 * (interval.ranks.len() + 1)),
        _ => (1, 8),
    }
}

impl Exporters {
    pub fn add(&mut self, name: String, mut outlet: impl Exporter + 'static) -> Result<()> {
        let ((queue, messages), shared) = (mpsc::channel(), Arc::new(Shared::default()));
        let (theirs, wants_records) = (shared.clone(), outlet.wants_records());
        let thread = thread::Builder::new()
            .name("outlet".into())
            .spawn(move || work(&mut outlet, &messages, &theirs))?;
        self.0.push(ExporterQueue {
            name,
            wants_records,
            queue,
            shared,
            thread,
            has_complained: false,
        });
        Ok(())
    }

    pub fn want_records(&self) -> bool {
        self.0.iter().any(|lane| lane.wants_records)
    }

    /// Never waits.
    pub fn send(&self, message: MonitorMessage) {
        let ((count, room), is_records) = (measure(&message), matches!(message, MonitorMessage::Records(..)));
        let (message, limit) = (
            Arc::new(message),
            if is_records {
                MAX_QUEUED
            } else {
                MAX_QUEUED * 9 / 8
            },
        );
        for ExporterQueue { queue, shared, .. } in
            self.0.iter().filter(|lane| lane.wants_records || !is_records)
        {
            if shared.queued.load(Relaxed) > limit {
                shared.lost.fetch_add(count, Relaxed);
            } else {
                shared.queued.fetch_add(room, Relaxed);
                let _ = queue.send(message.clone());
            }
        }
    }

    pub fn health(&self) -> Vec<ExporterHealth> {
        self.0.iter().map(|lane| lane.shared.health(&lane.name)).collect()
    }

    /// One for each outlet, when it first loses something.
    pub fn new_failures(&mut self) -> Vec<Notice> {
        let new = self.0.iter_mut().filter(|lane| !lane.has_complained);
        new.filter_map(|lane| {
            lane.shared
                .health(&lane.name)
                .notice()
                .inspect(|_| lane.has_complained = true)
        })
        .collect()
    }

    /// Waits for them to finish. Returns the complaints that have not been made.
    pub fn finish(self) -> Vec<Notice> {
        let (mut deadline, mut queued) = (Instant::now() + LAST_WAIT, usize::MAX);
        let lanes: Vec<_> = self
            .0
            .into_iter()
            .map(|it| (it.name, it.shared, it.thread, it.has_complained))
            .collect();
        while lanes.iter().any(|it| !it.2.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
            let now = lanes.iter().map(|it| it.1.queued.load(Relaxed)).sum();
            if now < std::mem::replace(&mut queued, now) {
                deadline = Instant::now() + LAST_WAIT;
            }
        }
        let complaint = |(name, shared, thread, _): (String, Arc<Shared>, JoinHandle<()>, bool)| {
            shared.lost.fetch_add((!thread.is_finished()).into(), Relaxed);
            shared.health(&name).notice()
        };
        lanes
            .into_iter()
            .filter(|it| !it.3)
            .filter_map(complaint)
            .collect()
    }
}

impl Shared {
    fn health(&self, name: &str) -> ExporterHealth {
        let error = self.error.lock().unwrap_or_else(PoisonError::into_inner).clone();
        ExporterHealth {
            name: name.into(),
            lost: self.lost.load(Relaxed),
            error,
        }
    }

    fn note(&self, outcome: Result<()>, count: u64) {
        if let Err(error) = outcome {
            *self.error.lock().unwrap_or_else(PoisonError::into_inner) = Some(Diagnostic::of(&error).text);
            self.lost.fetch_add(count, Relaxed);
        }
    }
}

impl ExporterHealth {
    fn notice(&self) -> Option<Notice> {
        let cause = self.error.as_deref().unwrap_or("it is too slow");
        let text = format!(
            "{} is losing data: {cause}\nThe job and the other outputs go on, and it is tried again.",
            self.name
        );
        (self.lost > 0).then(|| Notice::warning(NoticeKind::SinkFailed, text))
    }
}

fn work(outlet: &mut dyn Exporter, messages: &Receiver<Arc<MonitorMessage>>, shared: &Shared) {
    let mut flush_at: Option<Instant> = None;
    loop {
        match messages
            .recv_timeout(flush_at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now())))
        {
            Ok(message) => {
                let (count, room) = measure(&message);
                shared.note(outlet.take(&message), count);
                shared.queued.fetch_sub(room, Relaxed);
                let is_interval = matches!(*message, MonitorMessage::Interval(_));
                flush_at = Some(if is_interval {
                    Instant::now()
                } else {
                    flush_at.unwrap_or(Instant::now() + FLUSH_INTERVAL)
                });
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return shared.note(outlet.flush(), 1),
        }
        if flush_at.take_if(|at| *at <= Instant::now()).is_some() {
            shared.note(outlet.flush(), 1);
        }
    }
}
