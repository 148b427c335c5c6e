//! Gets from a destination to a host with a worker on it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tracer_analysis::model::Diagnostic;

use super::bootstrap::Shells;
use super::connection::Connection;
use super::destination::Destination;
use super::dial::dial;
use super::host::Host;
use crate::os::Caller;
use crate::worker::protocol::SILENCE_TIMEOUT;

/// A host that has not answered for this long lets the next one begin, so that dead hosts do not hold up the rest.
const MAX_SILENT_TURN: Duration = Duration::from_secs(5);

/// How other hosts are connected to.
#[derive(Clone, Copy)]
pub struct ConnectOptions {
    /// How many are connected to at a time.
    pub parallel: usize,
    /// How long each of a host's answers may take, until its worker runs.
    pub timeout: Duration,
    /// Whether a worker must run as root. Otherwise it runs as the user who logs in.
    pub needs_root: bool,
}

impl ConnectOptions {
    pub fn without_root(self) -> Self {
        Self {
            needs_root: false,
            ..self
        }
    }
}

/// What is the same for all hosts of a job.
#[derive(Clone)]
pub(super) struct Connector {
    pub caller: Arc<Caller>,
    options: ConnectOptions,
    turns: Arc<Semaphore>,
}

impl Connector {
    pub fn new(options: ConnectOptions) -> Self {
        Self {
            caller: Arc::new(Caller::find()),
            options,
            turns: Arc::new(Semaphore::new(options.parallel)),
        }
    }

    /// Runs the destination's command, whose pipes belong to the runtime `pipes`.
    pub async fn connect(self, to: Destination, pipes: Handle) -> Result<Host> {
        let timeout = self.options.timeout;
        let mut turn = self.turns.acquire().await?;
        let mut dialling = pin!(dial(&to, &self.caller, &pipes, timeout));
        let (connection, answer) = match tokio::time::timeout(MAX_SILENT_TURN, &mut dialling).await {
            Ok(dialled) => dialled?,
            Err(_) => {
                drop(turn);
                let dialled = dialling.await?;
                turn = self.turns.acquire().await?;
                dialled
            }
        };
        let mut shell = Shells::greeted(&connection, answer, timeout);
        shell.start_workers(self.options.needs_root, "").await;
        if let Some(failure) = shell.into_failures().pop().flatten() {
            connection.close().await;
            bail!(failure);
        }
        connection.outbox.start_heartbeat();
        let host = Host::remote(&to, connection, timeout, SILENCE_TIMEOUT).await;
        drop(turn);
        host
    }

    /// Takes over a worker that a Slurm step has just started.
    pub async fn meet(self, to: Destination, connection: Result<Connection, Diagnostic>) -> Result<Host> {
        let connection = connection?;
        let _turn = self.turns.acquire().await?;
        Host::remote(&to, connection, self.options.timeout, SILENCE_TIMEOUT).await
    }
}
