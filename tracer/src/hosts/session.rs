//! One request that is running on several hosts, with their events as one stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Semaphore;

use super::connection::Outbox;
use super::host::{ClockEstimate, CommandSender, Delivery, EventSender, Host, HostEvent};
use crate::worker::{ForRank, Request};

/// With this many replies of other hosts waiting for the command, no more are read, and the workers queue them.
const MAX_WAITING_REPLIES: usize = 256;

/// A request on its hosts. A host is known by its index in [`Self::hosts`].
pub struct Session<R: Request> {
    pub hosts: Vec<SessionHost<R>>,
    deliveries: Receiver<Delivery<R::Reply>>,
}

/// One host's part in a session.
pub struct SessionHost<R: Request> {
    /// What the user calls it.
    pub name: String,
    pub is_local: bool,
    pub clock: ClockEstimate,
    /// For each trainer of its request, the index among the trainers of the whole session.
    pub trainers: Vec<usize>,
    /// Its last event has been received.
    pub has_ended: bool,
    send: CommandSender<R::Command>,
    outbox: Option<Outbox>,
}

impl<R: Request> SessionHost<R> {
    /// Ends the worker on another host, whose replies are no longer of use.
    pub fn abandon(&self) {
        if let Some(outbox) = &self.outbox {
            outbox.close();
        }
    }
}

impl<R: Request> Session<R> {
    /// Each host comes with the indices of its trainers, and its request.
    pub(super) fn start(requests: Vec<(&Host, Vec<usize>, R)>) -> Result<Self> {
        let (sender, deliveries) = mpsc::channel();
        let permits = Arc::new(Semaphore::new(MAX_WAITING_REPLIES));
        let mut hosts = Vec::new();
        for (host, trainers, request) in requests {
            let events = EventSender {
                host: hosts.len(),
                deliveries: sender.clone(),
                permits: permits.clone(),
            };
            hosts.push(SessionHost {
                name: host.name.clone(),
                is_local: host.is_local(),
                clock: host.clock,
                trainers,
                has_ended: false,
                outbox: host
                    .connection
                    .as_ref()
                    .map(|connection| connection.outbox.clone()),
                send: host.start(request, events)?,
            });
        }
        Ok(Self { hosts, deliveries })
    }

    /// Whether the request has ended on every host.
    pub fn is_over(&self) -> bool {
        self.hosts.iter().all(|host| host.has_ended)
    }

    /// Returns the next event with its host, or `None` if none comes within `timeout` or the session is over.
    pub fn receive_within(&mut self, timeout: Duration) -> Option<(usize, HostEvent<R::Reply>)> {
        while !self.is_over() {
            let Delivery { host, event, .. } = self.deliveries.recv_timeout(timeout).ok()?;
            // The threads of a request that has failed may still send.
            if !self.hosts[host].has_ended {
                self.hosts[host].has_ended = !matches!(event, HostEvent::Reply(_));
                return Some((host, event));
            }
        }
        None
    }

    /// Returns the next event with its host, or `None` once the session is over. A silent host fails by itself.
    pub fn receive(&mut self) -> Option<(usize, HostEvent<R::Reply>)> {
        self.receive_within(Duration::MAX)
    }

    /// Returns a function that sends a command to every host, from any thread.
    pub fn broadcaster(&self) -> impl Fn(R::Command) + Send + use<R>
    where
        R::Command: Clone,
    {
        let senders: Vec<_> = self.hosts.iter().map(|host| host.send.clone()).collect();
        move |command| {
            for send in &senders {
                send(command.clone());
            }
        }
    }

    /// The index, among the session's trainers, of the one that an event is from.
    pub fn trainer_of<T>(&self, host: usize, event: &ForRank<T>) -> Option<usize> {
        self.hosts[host].trainers.get(event.index).copied()
    }
}

impl<C: 'static, R: Request<Command = ForRank<C>>> Session<R> {
    /// Returns, for each of the session's trainers in order, a function that sends it a command.
    pub fn trainer_senders(&self) -> Vec<Box<dyn Fn(C)>> {
        let mut by_trainer: BTreeMap<usize, Box<dyn Fn(C)>> = BTreeMap::new();
        for host in &self.hosts {
            for (index, trainer) in host.trainers.iter().enumerate() {
                let send = host.send.clone();
                by_trainer.insert(*trainer, Box::new(move |value| send(ForRank { index, value })));
            }
        }
        by_trainer.into_values().collect()
    }
}
