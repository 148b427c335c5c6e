//! The interface between the coordinator, where the user types the command, and a worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::Time;

/// One kind of work that a worker does. A worker has one request at a time.
///
/// To add a kind, implement this trait and add a line to `server::dispatch`.
pub trait Request: Serialize + DeserializeOwned + Send + 'static {
    /// Its name in the protocol.
    const NAME: &str;
    /// What the coordinator can send while it runs.
    type Command: Serialize + DeserializeOwned + Send + 'static;
    /// What it sends back, any number of times.
    type Reply: Serialize + DeserializeOwned + Send + 'static;

    /// Does the work, on a thread of its own.
    fn run(self, commands: Receiver<Self::Command>, replies: Replies<Self::Reply>) -> Result<()>;

    /// Adds `offset` to its times, to put them on the worker's clock.
    fn shift_times(&mut self, _offset: Time) {}

    /// Adds `offset` to a command's times, to put them on the worker's clock.
    fn shift_command(_command: &mut Self::Command, _offset: Time) {}

    /// Adds `offset` to those times of a reply that are compared between hosts.
    fn shift_reply(_reply: &mut Self::Reply, _offset: Time) {}
}

/// The command of a request that takes none.
#[derive(Deserialize, Serialize)]
pub enum NoCommand {}

/// A command for one of a request's trainers, or an event from one.
#[derive(Deserialize, Serialize)]
pub struct ForRank<T> {
    /// The trainer's index in the request.
    pub index: usize,
    pub value: T,
}

/// Where a request sends its replies.
pub struct Replies<T> {
    deliver: Arc<dyn Fn(T) + Send + Sync>,
    backlog_bytes: Arc<AtomicUsize>,
}

impl<T> Replies<T> {
    /// `deliver` must never wait. Whoever queues its replies counts them in `backlog_bytes`.
    pub fn new(deliver: impl Fn(T) + Send + Sync + 'static, backlog_bytes: Arc<AtomicUsize>) -> Self {
        Self {
            deliver: Arc::new(deliver),
            backlog_bytes,
        }
    }

    /// Never waits. A request that sends much must watch [`Self::backlog_bytes`].
    pub fn send(&self, reply: T) {
        (self.deliver)(reply);
    }

    /// How much has been sent that the connection has not taken yet. On the coordinator's own host it is 0.
    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes.load(Ordering::Relaxed)
    }
}

impl<T> Clone for Replies<T> {
    fn clone(&self) -> Self {
        Self {
            deliver: self.deliver.clone(),
            backlog_bytes: self.backlog_bytes.clone(),
        }
    }
}
