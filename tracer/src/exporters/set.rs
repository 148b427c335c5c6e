//! All the exporters of one command.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracer_analysis::model::Notice;
use tracer_analysis::model::metrics::MonitorMessage;

use super::exporter::Exporter;
use super::health::ExporterHealth;
use super::queue::ExporterQueue;

/// At the end, exporters are abandoned once their queues have not shrunk for this long.
const NO_PROGRESS_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A set of running exporters. Each message goes to all of them.
#[derive(Default)]
pub struct Exporters {
    queues: Vec<ExporterQueue>,
}

impl Exporters {
    /// Starts an exporter. `name` is what messages to the user call it.
    pub fn add(&mut self, name: String, exporter: impl Exporter + 'static) -> Result<()> {
        self.queues.push(ExporterQueue::start(name, exporter)?);
        Ok(())
    }

    /// Whether any exporter wants [`MonitorMessage::Records`].
    pub fn want_records(&self) -> bool {
        self.queues.iter().any(|queue| queue.wants_records)
    }

    /// Never waits for an exporter.
    pub fn send(&self, message: MonitorMessage) {
        let message = Arc::new(message);
        for queue in &self.queues {
            queue.send(&message);
        }
    }

    pub fn health(&self) -> Vec<ExporterHealth> {
        self.queues.iter().map(ExporterQueue::health).collect()
    }

    /// Returns a notice for each exporter that has had its first loss since the last call.
    pub fn new_failures(&mut self) -> Vec<Notice> {
        self.queues
            .iter_mut()
            .filter_map(ExporterQueue::new_failure)
            .collect()
    }

    /// Waits for the exporters to write what they have. Returns notices of the losses that have not been reported.
    pub fn finish(self) -> Vec<Notice> {
        self.finish_within(NO_PROGRESS_TIMEOUT)
    }

    pub(super) fn finish_within(mut self, no_progress_timeout: Duration) -> Vec<Notice> {
        for queue in &mut self.queues {
            queue.close();
        }
        let mut deadline = Instant::now() + no_progress_timeout;
        let mut last_backlog = usize::MAX;
        while self.queues.iter().any(ExporterQueue::is_running) && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
            let backlog: usize = self.queues.iter().map(ExporterQueue::size).sum();
            if backlog < last_backlog {
                deadline = Instant::now() + no_progress_timeout;
            }
            last_backlog = backlog;
        }
        self.queues
            .into_iter()
            .filter_map(ExporterQueue::last_failure)
            .collect()
    }
}
