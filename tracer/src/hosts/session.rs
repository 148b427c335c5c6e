//! One request that is running on several hosts, with their events as one stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Semaphore;

use super::connection::Outbox;
use super::host::{ClockEstimate, CommandSender, Delivery, EventSender, Host, HostEvent};
use crate::worker::{ForRank, Request};

/// With this many replies of other hosts waiting for the command, no more are read, and the workers queue them.
const MAX_WAITING_REPLIES: usize = 256;
/// A host is too slow once most have ended, and then none has ended for this long, or for as long as those took.
const MIN_PATIENCE: Duration = Duration::from_secs(10);

/// A request on its hosts. A host is known by its index in [`Self::hosts`].
pub struct Session<R: Request> {
    pub hosts: Vec<SessionHost<R>>,
    deliveries: Receiver<Delivery<R::Reply>>,
    ended_count: usize,
    /// `None` if every host is waited for.
    patience: Option<Patience>,
}

/// How long the last hosts are waited for.
struct Patience {
    started_at: Instant,
    /// It is known once half of the hosts have answered.
    length: Option<Duration>,
    answered_count: usize,
    last_answer_at: Instant,
}

impl Patience {
    fn on_answered(&mut self, host_count: usize) {
        self.answered_count += 1;
        self.last_answer_at = Instant::now();
        if 2 * self.answered_count >= host_count {
            self.length
                .get_or_insert(self.started_at.elapsed().max(MIN_PATIENCE));
        }
    }

    fn left(&self) -> Option<Duration> {
        Some(self.length?.saturating_sub(self.last_answer_at.elapsed()))
    }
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
        Ok(Self {
            hosts,
            deliveries,
            ended_count: 0,
            patience: None,
        })
    }

    /// Makes the session give up the hosts that are far slower than most. Each then fails, and stays lost.
    pub fn give_up_slow_hosts(&mut self) {
        self.patience = Some(Patience {
            started_at: Instant::now(),
            length: None,
            answered_count: 0,
            last_answer_at: Instant::now(),
        });
    }

    /// Whether the request has ended on every host.
    pub fn is_over(&self) -> bool {
        self.ended_count == self.hosts.len()
    }

    /// Returns the next event with its host, or `None` if none comes within `timeout` or the session is over.
    pub fn receive_within(&mut self, timeout: Duration) -> Option<(usize, HostEvent<R::Reply>)> {
        while !self.is_over() {
            let left = self
                .patience
                .as_ref()
                .and_then(Patience::left)
                .filter(|left| *left <= timeout);
            let (host, event) = match self.deliveries.recv_timeout(left.unwrap_or(timeout)) {
                Ok(Delivery { host, event, .. }) => (host, event),
                Err(_) if left.is_some() => self.give_up_one()?,
                Err(_) => return None,
            };
            // The threads of a request that has failed may still send.
            if self.hosts[host].has_ended {
                continue;
            }
            if !matches!(event, HostEvent::Reply(_)) {
                self.hosts[host].has_ended = true;
                self.ended_count += 1;
            }
            if let (HostEvent::Done, Some(patience)) = (&event, &mut self.patience) {
                patience.on_answered(self.hosts.len());
            }
            return Some((host, event));
        }
        None
    }

    fn give_up_one(&self) -> Option<(usize, HostEvent<R::Reply>)> {
        let host = self.hosts.iter().position(|host| !host.has_ended)?;
        self.hosts[host].abandon();
        Some((
            host,
            HostEvent::Failed("it is far slower to answer than the other hosts".into()),
        ))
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
