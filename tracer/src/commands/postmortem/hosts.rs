//! Finds a dead job's logs on its hosts. Each host reduces its own.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, bail};
use jiff::SignedDuration;
use jiff::tz::{Offset, TimeZone};
use tracer_analysis::model::logs::{AddressOwner, LogSummary, ProcessLog};
use tracer_analysis::model::{Diagnostic, Name, Notice, NoticeKind};

use crate::hosts::kube_pods::{self, Container, JobPod};
use crate::hosts::{ConnectOptions, ConnectProgress, HostEvent, Hosts, SlurmRecord, Transport};
use crate::target::{Scope, cann_log_folder};
use crate::worker::logs::{HostLogs, PodLogs, ReadHostLogs};

/// A node's clock may differ by this much from that of Slurm's controller.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_mins(10);

/// Reads the job's logs. `paths` are read on each host, in place of the usual places.
///
/// Files that were last written before `modified_since` are passed over, unless Slurm knows when the job began.
pub fn collect(
    transport: Transport,
    paths: &[PathBuf],
    modified_since: Option<SystemTime>,
    options: ConnectOptions,
    on_progress: impl FnMut(ConnectProgress),
) -> Result<LogSummary> {
    let request = ReadHostLogs {
        paths: paths.iter().map(std::path::absolute).collect::<Result<_, _>>()?,
        modified_since,
        ..ReadHostLogs::default()
    };
    match transport {
        Transport::Slurm { job } => of_slurm_job(job, request, options, on_progress),
        Transport::Kube { selector, namespace } => {
            let pods = kube_pods::list(&selector, namespace.as_deref(), options.timeout)?;
            let nodes = Transport::KubeNodes(pods.iter().map(|pod| pod.node.clone()).collect());
            let hosts = Hosts::connect(&nodes, options, on_progress)?;
            read_hosts(&hosts, |node| ReadHostLogs {
                pods: pods.iter().filter(|pod| pod.node == node).map(pod_logs).collect(),
                ..request.clone()
            })
        }
        transport => read_hosts(&Hosts::connect(&transport, options, on_progress)?, |_| {
            request.clone()
        }),
    }
}

/// The console is on a shared file system. The nodes of a job that has ended are reached with ssh.
fn of_slurm_job(
    job: String,
    mut request: ReadHostLogs,
    options: ConnectOptions,
    on_progress: impl FnMut(ConnectProgress),
) -> Result<LogSummary> {
    let record = SlurmRecord::of(&job, options.timeout)?;
    let start = record
        .start
        .and_then(|start| TimeZone::system().to_timestamp(start).ok());
    request.modified_since = start
        .and_then(|start| start.checked_sub(CLOCK_TOLERANCE).ok())
        .map(Into::into);
    let transport = if record.is_running {
        Transport::Slurm { job: job.clone() }
    } else {
        Transport::Ssh {
            program: vec!["ssh".into()],
            hosts: record.nodes,
            scope: Scope::SlurmJob(vec![job.clone()]),
        }
    };
    let mut summary = read_hosts(&Hosts::connect(&transport, options, on_progress)?, |_| {
        request.clone()
    })?;
    if let Some(end) = record.end.and_then(|end| Offset::UTC.to_timestamp(end).ok()) {
        let latest_start = end.as_second() + CLOCK_TOLERANCE.as_secs();
        summary
            .processes
            .retain(|log| log.first_time.is_none_or(|start| start <= latest_start));
    }

    if record.consoles.is_empty() {
        let text = format!("the output of Slurm job {job} was not found");
        let advice = "Give its file to `npu-trace postmortem` as a path.";
        summary
            .notices
            .push(Notice::warning(NoticeKind::NotFound, text).with_advice(advice));
    }
    let mut consoles = super::read(&Vec::from_iter(record.consoles))?;
    for log in &mut consoles.processes {
        log.folder = Name::default();
    }
    summary.merge(consoles);
    Ok(summary)
}

/// CANN's logs outlive a container only in a folder of the node.
fn pod_logs(pod: &JobPod) -> PodLogs {
    let on_node = |container: &Container| {
        let variable = |name: &str| container.variables.get(name).map(PathBuf::from);
        let folder = cann_log_folder(|name| variable(name).or((name == "HOME").then(|| "/root".into())))?;
        let mounts = container.host_mounts.iter();
        let mut holding =
            mounts.filter_map(|(inside, outside)| Some(outside.join(folder.strip_prefix(inside).ok()?)));
        holding.next_back()
    };
    PodLogs {
        consoles: format!("/var/log/pods/{}_{}_{}", pod.namespace, pod.name, pod.uid).into(),
        cann: pod.containers.iter().filter_map(on_node).collect(),
        addresses: pod.addresses.clone(),
    }
}

/// Reads the logs on hosts that are connected already. `request` gets each host's name.
pub fn read_hosts(hosts: &Hosts, request: impl Fn(&str) -> ReadHostLogs) -> Result<LogSummary> {
    let mut notices = hosts.notices();
    let mut answers: Vec<(String, HostLogs)> = Vec::new();
    let mut session = hosts.start_everywhere(&[], |host, _| request(&host.name))?;
    while let Some((host, event)) = session.receive() {
        let name = &session.hosts[host].name;
        match event {
            HostEvent::Reply(logs) => answers.push((name.clone(), logs)),
            HostEvent::Failed(error) => {
                notices.push(Notice::warning(NoticeKind::HostFailed, error.prefixed(name)))
            }
            HostEvent::Done => {}
        }
    }
    answers.sort_by(|(first, _), (second, _)| first.cmp(second));

    let is_absent = |position: &usize| {
        answers
            .iter()
            .all(|(_, logs)| !logs.found_paths.contains(position))
    };
    let paths = request("").paths;
    if let Some(position) = (0..paths.len()).find(is_absent).filter(|_| !answers.is_empty()) {
        let text = format!("no host has {}", paths[position].display());
        bail!(Diagnostic::new(text).with_advice("With other hosts, the paths are read there."));
    }
    let mut summary = merge(answers);
    summary.notices.append(&mut notices);
    Ok(summary)
}

/// Hosts that share a home directory all read the same files. Each process is then given to the host of its address.
fn merge(answers: Vec<(String, HostLogs)>) -> LogSummary {
    let key = |log: &ProcessLog| {
        let lines = log.symptoms.first().map(|symptom| symptom.line.text.clone());
        (
            log.folder.clone(),
            log.pid,
            log.server.clone(),
            log.first_time,
            log.last_time,
            lines,
        )
    };
    let mut readers: HashMap<_, HashSet<&str>> = HashMap::new();
    let mut owners: HashMap<&str, Vec<&str>> = HashMap::new();
    for (host, logs) in &answers {
        for log in &logs.summary.processes {
            readers.entry(key(log)).or_default().insert(host);
        }
        for address in &logs.addresses {
            owners.entry(address).or_default().push(host);
        }
    }
    let shared: HashSet<_> = readers
        .into_iter()
        .filter(|(_, hosts)| hosts.len() > 1)
        .map(|(key, _)| key)
        .collect();
    let owners = owners.into_iter().filter_map(|(address, hosts)| match hosts[..] {
        [host] => Some((Name::from(address), Name::from(host))),
        _ => None,
    });
    let owners: HashMap<Name, Name> = owners.collect();

    let mut merged = LogSummary::default();
    let mut seen = HashSet::new();
    for (host, HostLogs { mut summary, .. }) in answers {
        for mut log in summary.processes.extract_if(.., |log| shared.contains(&key(log))) {
            if seen.insert(key(&log)) {
                let owner = log.server.as_ref().and_then(|server| owners.get(server));
                log.is_host_folder = owner.is_some();
                log.folder = owner.cloned().unwrap_or_default();
                merged.processes.push(log);
            }
        }
        summary.move_to_host(&host);
        summary.rename_files(|file| format!("{host}:{file}"));
        merged.merge(summary);
    }
    merged
        .addresses
        .extend(owners.into_iter().map(|(address, host)| AddressOwner {
            address,
            folder: host.clone(),
            host: Some(host),
            device: None,
        }));
    merged
}
