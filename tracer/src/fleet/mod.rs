//! A job's other hosts. On each, this same binary serves one command over the standard input and output that ssh,
//! Slurm or Kubernetes give it, and ends when they close. There is no daemon, port or certificate of ours.

mod bootstrap;
mod capture;
mod connection;
mod dial;
mod engine;
mod host_file;
pub mod hosts;
mod kube;
pub mod manifest;
mod monitor;
mod protocol;
mod server;
mod slurm;
mod tensors;

use std::sync::Mutex;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};

use self::connection::Connection;
pub use self::engine::{Destination, Engine};
pub use self::protocol::identity;
use self::protocol::{Reply, Request};
pub use self::server::serve;
use crate::caller::Caller;
use crate::capture::Options;
use crate::doctor::{Check, State};
use crate::error::describe;
use crate::hang::Look;
use crate::open_files::{allow_many_files, allow_many_threads};
use crate::sources::Clock;
use crate::target::{Scope, Trainer};
use crate::timeline::{Notice, Time};

const PINGS: usize = 8;

pub struct Fleet {
    hosts: Vec<Host>,
    /// The hosts that could not be used, and why.
    pub failures: Vec<(String, String)>,
}

struct Host {
    /// What the user calls it.
    name: String,
    connection: Connection,
    /// What to add to its times for ours, and the error of that.
    clock: (Time, Time),
    /// Its own name, and its boot.
    identity: (String, String),
    scope: Scope,
    trainers: Vec<Trainer>,
}

/// How the hosts are approached.
#[derive(Clone, Copy)]
pub struct Manners {
    pub parallel: usize,
    pub timeout: Duration,
}

impl Fleet {
    /// Starts a server on each host, and finds the trainers there. `progress` hears of each host as it is done.
    pub fn connect(
        engine: &Engine,
        manners: Manners,
        mut progress: impl FnMut(&str, Option<&[Trainer]>, (usize, usize)),
    ) -> Result<Self> {
        // A host takes three pipes, a temporary file, a child and four threads.
        allow_many_files();
        allow_many_threads();
        let caller = Caller::find();
        let (destinations, failures) = engine.destinations(&caller, manners.timeout)?;
        let (total, queue) = (destinations.len(), Mutex::new(destinations.into_iter().enumerate()));
        let (sender, results) = mpsc::channel();
        let mut outcomes = Vec::new();
        thread::scope(|scope| {
            for sender in vec![sender; manners.parallel.min(total)] {
                let (queue, caller) = (&queue, &caller);
                scope.spawn(move || {
                    while let Some((index, to)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
                        let _ = sender.send((index, Host::connect(&to, caller, manners.timeout), to.name));
                    }
                });
            }
            for (index, host, name) in results {
                progress(
                    &name,
                    host.as_ref().ok().map(|host| &host.trainers[..]),
                    (outcomes.len() + 1, total),
                );
                outcomes.push((index, host, name));
            }
        });

        outcomes.sort_by_key(|(index, ..)| *index);
        let mut fleet = Self { hosts: Vec::new(), failures };
        for (_, host, name) in outcomes {
            match host {
                // One host under two names.
                Ok(host) if fleet.hosts.iter().any(|known| known.identity == host.identity) => {}
                Ok(host) => fleet.hosts.push(host),
                Err(error) => fleet.failures.push((name, describe(&error))),
            }
        }
        Ok(fleet)
    }

    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty()
    }

    pub fn trainers(&self) -> Vec<Trainer> {
        self.hosts.iter().flat_map(|host| host.trainers.clone()).collect()
    }

    pub fn notices(&self) -> Vec<Notice> {
        let notice =
            |(name, error): &(String, String)| Notice::of_error("host_failed", &format!("{name}: {error}"));
        self.failures.iter().map(notice).collect()
    }

    /// The checks of every host, and of those of `trainers` that run on it.
    pub fn examine(&self, trainers: &[Trainer], options: &Options, capture: bool) -> Vec<Check> {
        for host in &self.hosts {
            let trainers = trainers.iter().filter(|trainer| host.runs(trainer)).cloned().collect();
            host.connection.send(&Request::Examine { trainers, options: options.clone(), capture });
        }
        let failure = |error: &str| vec![Check::new("connection", State::Failed, error)];
        let answers = self.hosts.iter().map(|host| match host.connection.receive() {
            Ok((Reply::Checks(checks), _)) => (&host.name, checks),
            Ok(_) => (&host.name, failure("it answered out of turn")),
            Err(error) => (&host.name, failure(&describe(&error))),
        });
        let all = self.failures.iter().map(|(name, error)| (name, failure(error))).chain(answers);
        all.flat_map(|(name, checks)| {
            checks.into_iter().map(|check| Check { host: Some(name.clone()), ..check })
        })
        .collect()
    }

    /// One look at these trainers, on all their hosts at the same time.
    pub fn look(&self, trainers: &[Trainer]) -> Look {
        let own =
            |host: &Host| trainers.iter().filter(|trainer| host.runs(trainer)).cloned().collect::<Vec<_>>();
        let hosts: Vec<_> =
            self.hosts.iter().map(|host| (host, own(host))).filter(|it| !it.1.is_empty()).collect();
        hosts.iter().for_each(|(host, own)| host.connection.send(&Request::Look(own.clone())));
        let mut all = Look::default();
        for (host, own) in hosts {
            let failure = match host.connection.receive() {
                Ok((Reply::Look(look), _)) if look.sights.iter().all(|it| !it.threads.is_empty()) => {
                    all.absorb(look);
                    continue;
                }
                Ok(_) => "it answered out of turn".into(),
                Err(error) => describe(&error),
            };
            let notice = Notice::of_error("host_failed", &format!("{}: {failure}", host.name));
            all.notices.push(notice.concerning(own.iter().map(|it| it.rank.rank)));
        }
        all
    }
}

impl Drop for Fleet {
    /// Each connection waits for its own end, and so those waits overlap.
    fn drop(&mut self) {
        self.hosts.iter().for_each(|host| host.connection.close());
    }
}

impl Host {
    fn connect(to: &Destination, caller: &Caller, timeout: Duration) -> Result<Self> {
        let (connection, greeting) = dial::dial(to, caller, timeout)?;
        bootstrap::start_server(&connection, &greeting, timeout)?;

        // The quickest round trip says most: the host read its clock somewhere within it.
        let mut best = (Time::MAX, 0);
        for _ in 0..PINGS {
            let sent = Clock::start().now();
            let (Reply::Time(theirs), received) = connection.ask(&Request::Time, timeout)? else {
                bail!("it answered out of turn")
            };
            best = best.min(((received - sent).abs() / 2, sent.midpoint(received).saturating_sub(theirs)));
        }

        let request = Request::Survey { scope: to.scope.clone(), host_name: to.host_name.clone() };
        match connection.ask(&request, 2 * timeout)?.0 {
            Reply::Trainers { identity, trainers } => {
                let (name, scope) = (to.name.clone(), to.scope.clone());
                Ok(Self { name, connection, clock: (best.1, best.0), identity, scope, trainers })
            }
            _ => bail!("it answered out of turn"),
        }
    }

    fn runs(&self, trainer: &Trainer) -> bool {
        (&trainer.rank.host, &trainer.rank.boot_id) == (&self.identity.0, &self.identity.1)
    }
}
