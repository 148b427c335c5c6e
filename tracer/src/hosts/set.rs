//! The hosts that a command works on: this one alone, or those of a job.

use std::collections::HashMap;
use std::sync::mpsc;

use anyhow::Result;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Time};

use super::connecting::{ConnectOptions, Connector};
use super::connection::Connection;
use super::destination::HostFailure;
use super::host::Host;
use super::session::Session;
use super::slurm_step::{StepStarter, Steps};
use super::transport::Transport;
use super::{pipe_runtimes, slurm};
use crate::os::{limits, runtime};
use crate::target::{Scope, Trainer};
use crate::worker::Request;

/// The hosts that answered, and those that did not. Dropping it ends the workers on other hosts.
pub struct Hosts {
    hosts: Vec<Host>,
    pub failures: Vec<HostFailure>,
    /// The steps in which the workers of a Slurm job run.
    slurm_steps: Vec<Connection>,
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
            slurm_steps: Vec::new(),
        })
    }

    /// Starts a worker on each of a job's hosts, and finds the trainers there.
    pub fn connect(
        transport: &Transport,
        options: ConnectOptions,
        on_progress: impl FnMut(ConnectProgress),
    ) -> Result<Self> {
        limits::allow_many_files();
        limits::allow_many_threads();
        let connector = Connector::new(options);
        if let Transport::Slurm { job } = transport {
            return Self::of_slurm_job(job, &connector, options, on_progress);
        }
        let destinations = transport.destinations(&connector.caller, options.timeout)?;
        let pipes = pipe_runtimes::for_hosts(destinations.reachable.len())?;
        let connecting = destinations.reachable.into_iter().zip(pipes.iter().cycle());
        let connecting =
            connecting.map(|(to, pipes)| (to.name.clone(), connector.clone().connect(to, pipes.clone())));
        let mut hosts = Self::gather(connecting, on_progress)?;
        hosts.failures.splice(..0, destinations.failures);
        Ok(hosts)
    }

    fn of_slurm_job(
        job: &str,
        connector: &Connector,
        options: ConnectOptions,
        on_progress: impl FnMut(ConnectProgress),
    ) -> Result<Self> {
        let allocations = slurm::allocations(job, &connector.caller, options.timeout)?;
        let starter = StepStarter {
            caller: connector.caller.clone(),
            timeout: options.timeout,
            needs_root: options.needs_root,
        };
        let runtime = runtime::handle()?;
        let Steps { steps, nodes } = runtime.block_on(runtime.spawn(starter.start(allocations)))??;
        let meeting = nodes
            .into_iter()
            .map(|(to, worker)| (to.name.clone(), connector.clone().meet(to, worker)));
        let mut hosts = Self::gather(meeting, on_progress)?;
        hosts.slurm_steps = steps;
        Ok(hosts)
    }

    /// Waits for each host, which comes with its name. The hosts keep their order.
    pub(super) fn gather<F: Future<Output = Result<Host>> + Send + 'static>(
        connecting: impl Iterator<Item = (String, F)>,
        mut on_progress: impl FnMut(ConnectProgress),
    ) -> Result<Self> {
        let runtime = runtime::handle()?;
        let (sender, results) = mpsc::channel();
        let mut names = Vec::new();
        for (index, (name, host)) in connecting.enumerate() {
            names.push(name);
            let sender = sender.clone();
            runtime.spawn(async move { sender.send((index, host.await)).is_ok() });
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
            slurm_steps: Vec::new(),
        };
        let mut duplicates = Vec::new();
        for (name, outcome) in names.into_iter().zip(outcomes) {
            match outcome {
                Some(Ok(host)) if all.has(&host) => duplicates.extend(host.connection),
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

    /// Those of these trainers whose hosts have not been lost or given up.
    pub fn still_reached(&self, trainers: &[Trainer]) -> Vec<Trainer> {
        let reached = self
            .assign(trainers)
            .into_iter()
            .filter(|(host, _)| !host.is_lost());
        let mut indices: Vec<usize> = reached.flat_map(|(_, indices)| indices).collect();
        indices.sort_unstable();
        indices.into_iter().map(|index| trainers[index].clone()).collect()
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
        if let [host] = &self.hosts[..]
            && host.is_local()
        {
            return vec![(host, (0..trainers.len()).collect())];
        }
        let mut by_host: HashMap<(&str, &str), Vec<usize>> = HashMap::new();
        for (index, Trainer { rank, .. }) in trainers.iter().enumerate() {
            by_host
                .entry((&rank.host, &rank.boot_id))
                .or_default()
                .push(index);
        }
        let indices_on = |host: &Host| {
            let identity = (
                host.discovered.host_name.as_str(),
                host.discovered.boot_id.as_str(),
            );
            by_host.get(&identity).cloned().unwrap_or_default()
        };
        self.hosts.iter().map(|host| (host, indices_on(host))).collect()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        let of_hosts = self.hosts.drain(..).filter_map(|host| host.connection);
        close(of_hosts.chain(self.slurm_steps.drain(..)).collect());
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

/// Closes all the connections at the same time, and waits for their children.
fn close(connections: Vec<Connection>) {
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
