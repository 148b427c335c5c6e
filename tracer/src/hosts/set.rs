//! The hosts that a command works on: this one alone, or those of a job.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Semaphore;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Time};

use super::destination::{Destination, HostFailure};
use super::host::Host;
use super::session::Session;
use super::transport::Transport;
use super::{bootstrap, dial};
use crate::os::{Caller, limits, runtime};
use crate::target::{Scope, Trainer};
use crate::worker::Request;
use crate::worker::protocol::SILENCE_TIMEOUT;

/// The hosts that answered, and those that did not. Dropping it ends the workers on other hosts.
pub struct Hosts {
    hosts: Vec<Host>,
    pub failures: Vec<HostFailure>,
}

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

/// One more host has answered, or has failed.
pub struct ConnectProgress<'a> {
    pub name: &'a str,
    /// `None` if it failed.
    pub trainers: Option<&'a [Trainer]>,
    pub done: usize,
    pub total: usize,
}

impl Hosts {
    /// This host alone, with its trainers.
    pub fn local(scope: Scope) -> Result<Self> {
        Ok(Self {
            hosts: vec![Host::local(scope)?],
            failures: Vec::new(),
        })
    }

    /// Starts a worker on each of a job's hosts, and finds the trainers there.
    pub fn connect(
        transport: &Transport,
        options: ConnectOptions,
        on_progress: impl FnMut(ConnectProgress),
    ) -> Result<Self> {
        // A host takes three pipes, a temporary file and a child.
        limits::allow_many_files();
        limits::allow_many_threads();
        let caller = Arc::new(Caller::find());
        let destinations = transport.destinations(&caller, options.timeout)?;
        let connect_one = |to| connect(to, caller.clone(), options);
        let mut hosts = Self::gather(destinations.reachable, options.parallel, connect_one, on_progress)?;
        hosts.failures.splice(..0, destinations.failures);
        Ok(hosts)
    }

    /// Connects to at most `parallel` destinations at a time. The hosts keep the order of the destinations.
    pub(super) fn gather<F: Future<Output = Result<Host>> + Send + 'static>(
        destinations: Vec<Destination>,
        parallel: usize,
        connect: impl Fn(Destination) -> F,
        mut on_progress: impl FnMut(ConnectProgress),
    ) -> Result<Self> {
        let runtime = runtime::handle()?;
        let names: Vec<String> = destinations.iter().map(|to| to.name.clone()).collect();
        let slots = Arc::new(Semaphore::new(parallel));
        let (sender, results) = mpsc::channel();
        for (index, to) in destinations.into_iter().enumerate() {
            let connecting = connect(to);
            let slots = slots.clone();
            let sender = sender.clone();
            runtime.spawn(async move {
                let _slot = slots.acquire().await;
                let _ = sender.send((index, connecting.await));
            });
        }
        drop(sender);

        let mut outcomes: Vec<Option<Result<Host>>> = names.iter().map(|_| None).collect();
        for (done, (index, outcome)) in (1..).zip(results) {
            let trainers = outcome.as_ref().ok().map(|host| &host.discovered.trainers[..]);
            on_progress(ConnectProgress {
                name: &names[index],
                trainers,
                done,
                total: names.len(),
            });
            outcomes[index] = Some(outcome);
        }

        let mut all = Self {
            hosts: Vec::new(),
            failures: Vec::new(),
        };
        let mut duplicates = Vec::new();
        for (name, outcome) in names.into_iter().zip(outcomes) {
            match outcome {
                Some(Ok(host)) if all.has(&host) => duplicates.push(host),
                Some(Ok(host)) => all.hosts.push(host),
                Some(Err(error)) => all.failures.push(HostFailure {
                    name,
                    diagnostic: Diagnostic::of(&error),
                }),
                None => all.failures.push(HostFailure {
                    name,
                    diagnostic: "internal error".into(),
                }),
            }
        }
        close(duplicates);
        Ok(all)
    }

    /// One host can have two names.
    fn has(&self, host: &Host) -> bool {
        self.hosts
            .iter()
            .any(|known| known.is(&host.discovered.host_name, &host.discovered.boot_id))
    }

    /// Whether no host could be used.
    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty()
    }

    /// Whether it is this host alone.
    pub fn is_local(&self) -> bool {
        self.hosts.iter().any(Host::is_local)
    }

    pub fn trainers(&self) -> Vec<Trainer> {
        self.hosts
            .iter()
            .flat_map(|host| host.discovered.trainers.clone())
            .collect()
    }

    /// One for each host that could not be used.
    pub fn notices(&self) -> Vec<Notice> {
        self.failures.iter().map(HostFailure::notice).collect()
    }

    /// How far two hosts' times may be apart, once each has been put on our clock.
    pub fn clock_error(&self) -> Time {
        2 * self.hosts.iter().map(|host| host.clock.error).max().unwrap_or(0)
    }

    /// Ends the workers on the hosts that have none of these trainers.
    pub fn release_unused(&self, trainers: &[Trainer]) {
        for (host, indices) in self.assign(trainers) {
            if let Some(connection) = host.connection.as_ref().filter(|_| indices.is_empty()) {
                connection.outbox.close();
            }
        }
    }

    /// How many hosts have some of these trainers.
    pub fn count_with(&self, trainers: &[Trainer]) -> usize {
        self.assign(trainers)
            .iter()
            .filter(|(_, indices)| !indices.is_empty())
            .count()
    }

    /// Starts a request on each host that has some of `trainers`. `request` gets the host, and its share of them.
    ///
    /// In the session, the hosts are in the order of their first trainers.
    pub fn start<R: Request>(
        &self,
        trainers: &[Trainer],
        request: impl FnMut(&Host, Vec<Trainer>) -> R,
    ) -> Result<Session<R>> {
        let mut assignments = self.assign(trainers);
        assignments.retain(|(_, indices)| !indices.is_empty());
        assignments.sort_by_key(|(_, indices)| indices[0]);
        start_session(assignments, trainers, request)
    }

    /// Like [`Self::start`], but also on the hosts that have none of `trainers`.
    pub fn start_everywhere<R: Request>(
        &self,
        trainers: &[Trainer],
        request: impl FnMut(&Host, Vec<Trainer>) -> R,
    ) -> Result<Session<R>> {
        start_session(self.assign(trainers), trainers, request)
    }

    /// Each host, with the indices of its trainers.
    fn assign(&self, trainers: &[Trainer]) -> Vec<(&Host, Vec<usize>)> {
        let indices_on = |host: &Host| {
            (0..trainers.len())
                .filter(|index| host.runs(&trainers[*index]))
                .collect()
        };
        self.hosts.iter().map(|host| (host, indices_on(host))).collect()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        close(std::mem::take(&mut self.hosts));
    }
}

impl HostFailure {
    pub fn notice(&self) -> Notice {
        Notice::warning(
            NoticeKind::HostFailed,
            self.diagnostic.clone().prefixed(&self.name),
        )
    }
}

fn start_session<R: Request>(
    assignments: Vec<(&Host, Vec<usize>)>,
    trainers: &[Trainer],
    mut request: impl FnMut(&Host, Vec<Trainer>) -> R,
) -> Result<Session<R>> {
    let mut requests = Vec::new();
    for (host, indices) in assignments {
        let own_trainers = indices.iter().map(|index| trainers[*index].clone()).collect();
        requests.push((host, indices, request(host, own_trainers)));
    }
    Session::start(requests)
}

async fn connect(to: Destination, caller: Arc<Caller>, options: ConnectOptions) -> Result<Host> {
    let timeout = options.timeout;
    let (connection, greeting) = dial::dial(&to, &caller, timeout).await?;
    if let Err(error) = bootstrap::start_worker(&connection, &greeting, timeout, options.needs_root).await {
        connection.close().await;
        return Err(error);
    }
    Host::remote(&to, connection, timeout, SILENCE_TIMEOUT).await
}

/// Closes all the connections at the same time, and waits for their children.
fn close(hosts: Vec<Host>) {
    let connections: Vec<_> = hosts.into_iter().filter_map(|host| host.connection).collect();
    if connections.is_empty() {
        return;
    }
    // With a connection, the runtime is running.
    let Ok(runtime) = runtime::handle() else { return };
    let closing: Vec<_> = connections
        .into_iter()
        .map(|connection| runtime.spawn(connection.close()))
        .collect();
    for task in closing {
        let _ = runtime.block_on(task);
    }
}
