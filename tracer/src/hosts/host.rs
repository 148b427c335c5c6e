//! One host, this one or another. It takes a typed request, and gives that request's typed replies.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::value::to_raw_value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracer_analysis::model::{Diagnostic, Time};

use super::connection::{Connection, Inbox, no_answer};
use super::destination::Destination;
use crate::os::{Clock, runtime, threads};
use crate::target::Scope;
use crate::worker::discover::{Discover, Discovered};
use crate::worker::protocol::{FromWorker, ToWorker};
use crate::worker::{Replies, Request};

const PINGS: usize = 8;

/// A host with a worker on it.
pub struct Host {
    /// What the user calls it.
    pub name: String,
    /// Where its trainers were looked for.
    pub scope: Scope,
    pub discovered: Discovered,
    pub clock: ClockEstimate,
    /// `None` for this host, whose worker runs in this process.
    pub(super) connection: Option<Connection>,
    pub(super) silence_timeout: Duration,
}

/// How a host's clock relates to ours.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClockEstimate {
    /// What to add to its times for ours.
    pub offset: Time,
    /// How far that may be wrong.
    pub error: Time,
}

/// What comes from a host during a request. The last is `Done` or `Failed`.
pub enum HostEvent<Reply> {
    /// Its times are on our clock.
    Reply(Reply),
    Done,
    /// The request failed, or the host was lost.
    Failed(Diagnostic),
}

/// Sends a command to a request that is running. It never waits.
pub(super) type CommandSender<Command> = Arc<dyn Fn(Command) + Send + Sync>;

/// An event on its way to the command.
pub(super) struct Delivery<Reply> {
    /// The host's index in the session.
    pub host: usize,
    pub event: HostEvent<Reply>,
    /// While too many of these are held, no more is read from other hosts.
    _permit: Option<OwnedSemaphorePermit>,
}

/// Where one host's events go.
pub(super) struct EventSender<Reply> {
    pub host: usize,
    pub deliveries: Sender<Delivery<Reply>>,
    pub permits: Arc<Semaphore>,
}

impl Host {
    /// This host, with its trainers.
    pub(super) fn local(scope: Scope) -> Result<Self> {
        let discovered = Discover::new(scope.clone(), None).find()?;
        Ok(Self {
            name: discovered.host_name.clone(),
            scope,
            discovered,
            clock: ClockEstimate::default(),
            connection: None,
            silence_timeout: Duration::MAX,
        })
    }

    /// Another host, on which a worker has just started. If that fails, the connection is closed.
    pub(super) async fn remote(
        to: &Destination,
        connection: Connection,
        timeout: Duration,
        silence_timeout: Duration,
    ) -> Result<Self> {
        let handshake = async {
            let clock = estimate_clock(&connection, timeout).await?;
            let discovered =
                tokio::time::timeout(2 * timeout, discover(&connection, to, silence_timeout)).await;
            anyhow::Ok((clock, discovered.map_err(|_| anyhow!(no_answer(2 * timeout)))??))
        };
        match handshake.await {
            Ok((clock, discovered)) => Ok(Self {
                name: to.name.clone(),
                scope: to.scope.clone(),
                discovered,
                clock,
                connection: Some(connection),
                silence_timeout,
            }),
            Err(error) => {
                connection.close().await;
                Err(error)
            }
        }
    }

    pub fn is_local(&self) -> bool {
        self.connection.is_none()
    }

    /// Whether its connection has failed, or has been given up.
    pub(super) fn is_lost(&self) -> bool {
        self.connection
            .as_ref()
            .is_some_and(|connection| connection.outbox.is_closed())
    }

    pub(super) fn is(&self, host_name: &str, boot_id: &str) -> bool {
        self.discovered.host_name == host_name && self.discovered.boot_id == boot_id
    }

    /// Starts a request. The one before it must have ended.
    pub(super) fn start<R: Request>(
        &self,
        request: R,
        events: EventSender<R::Reply>,
    ) -> Result<CommandSender<R::Command>> {
        match &self.connection {
            None => start_in_process(request, events),
            Some(_) if self.is_lost() => {
                events.end(Err(anyhow!("it was lost earlier")));
                Ok(Arc::new(|_| {}))
            }
            Some(connection) => self.start_over(connection, request, events),
        }
    }

    fn start_over<R: Request>(
        &self,
        connection: &Connection,
        mut request: R,
        events: EventSender<R::Reply>,
    ) -> Result<CommandSender<R::Command>> {
        let offset = self.clock.offset;
        let silence_timeout = self.silence_timeout;
        request.shift_times(-offset);
        connection.outbox.send(&start_message(&request)?);
        let inbox = connection.inbox.clone();
        let outbox = connection.outbox.clone();
        runtime::handle()?.spawn(async move {
            let mut inbox = inbox.lock().await;
            let outcome = forward_replies::<R>(&mut inbox, silence_timeout, offset, &events).await;
            if inbox.has_failed {
                outbox.close();
            }
            events.end(outcome);
        });

        let outbox = connection.outbox.clone();
        Ok(Arc::new(move |mut command| {
            R::shift_command(&mut command, -offset);
            match to_raw_value(&command) {
                Ok(command) => outbox.send(&ToWorker::Command(command)),
                // The request then fails, and does not wait for a command that never comes.
                Err(_) => outbox.close(),
            }
        }))
    }
}

impl<Reply> EventSender<Reply> {
    fn send(&self, event: HostEvent<Reply>, permit: Option<OwnedSemaphorePermit>) {
        let _ = self.deliveries.send(Delivery {
            host: self.host,
            event,
            _permit: permit,
        });
    }

    fn end(&self, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.send(HostEvent::Done, None),
            Err(error) => self.send(HostEvent::Failed(Diagnostic::of(&error)), None),
        }
    }
}

/// Nothing is serialised on this way.
fn start_in_process<R: Request>(
    request: R,
    events: EventSender<R::Reply>,
) -> Result<CommandSender<R::Command>> {
    let (sender, commands) = mpsc::channel();
    let events = Arc::new(events);
    let reply_events = events.clone();
    let replies = Replies::new(
        move |reply| reply_events.send(HostEvent::Reply(reply), None),
        Arc::default(),
    );
    threads::spawn(R::NAME, move || {
        events.end(threads::catch_panic(|| request.run(commands, replies)))
    })?;
    Ok(Arc::new(move |command| {
        // A request that has ended needs no more commands.
        let _ = sender.send(command);
    }))
}

fn start_message<R: Request>(request: &R) -> Result<ToWorker> {
    Ok(ToWorker::Start {
        name: R::NAME.into(),
        request: to_raw_value(request)?,
    })
}

/// Returns `None` when the request is done.
async fn next_reply<R: Request>(inbox: &mut Inbox, silence_timeout: Duration) -> Result<Option<R::Reply>> {
    match inbox.receive(silence_timeout).await? {
        FromWorker::Reply(reply) => serde_json::from_str(reply.get())
            .map(Some)
            .context("its answer is damaged"),
        FromWorker::Done => Ok(None),
        FromWorker::Failed(diagnostic) => bail!(diagnostic),
        FromWorker::Heartbeat | FromWorker::Time(_) => bail!("it answered out of turn"),
    }
}

async fn forward_replies<R: Request>(
    inbox: &mut Inbox,
    silence_timeout: Duration,
    clock_offset: Time,
    events: &EventSender<R::Reply>,
) -> Result<()> {
    while let Some(mut reply) = next_reply::<R>(inbox, silence_timeout).await? {
        R::shift_reply(&mut reply, clock_offset);
        let permit = events.permits.clone().acquire_owned().await?;
        events.send(HostEvent::Reply(reply), Some(permit));
    }
    Ok(())
}

/// The host reads its clock somewhere within a round trip, so the quickest of a few says most.
async fn estimate_clock(connection: &Connection, timeout: Duration) -> Result<ClockEstimate> {
    let mut inbox = connection.inbox.lock().await;
    let clock = Clock::start();
    let mut best = ClockEstimate {
        offset: 0,
        error: Time::MAX,
    };
    for _ in 0..PINGS {
        let sent = clock.now();
        connection.outbox.send(&ToWorker::Ping);
        let FromWorker::Time(remote_time) = inbox.receive(timeout).await? else {
            bail!("it answered out of turn")
        };
        let received = clock.now();
        let estimate = ClockEstimate {
            offset: sent.midpoint(received).saturating_sub(remote_time),
            error: (received - sent) / 2,
        };
        if estimate.error < best.error {
            best = estimate;
        }
    }
    Ok(best)
}

async fn discover(
    connection: &Connection,
    to: &Destination,
    silence_timeout: Duration,
) -> Result<Discovered> {
    let mut inbox = connection.inbox.lock().await;
    let request = Discover::new(to.scope.clone(), to.host_name.clone());
    connection.outbox.send(&start_message(&request)?);
    let mut discovered = None;
    while let Some(reply) = next_reply::<Discover>(&mut inbox, silence_timeout).await? {
        discovered = Some(reply);
    }
    discovered.context("it answered out of turn")
}
