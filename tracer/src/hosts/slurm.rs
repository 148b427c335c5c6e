//! Slurm: one `srun` for each node, in the job's own allocation. So a node that is down does not block the others.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::{Diagnose, Diagnostic};

use super::destination::{Destination, output_of, words};
use super::host_patterns;
use crate::os::Caller;
use crate::target::Scope;

/// Our step shares the job's nodes, and takes none of their resources.
const STEP_OPTIONS: &str = "--overlap --nodes=1 --ntasks=1 --mem=0 --gres=none --cpu-bind=none --mpi=none --chdir=/ \
                            --quiet --job-name=npu-trace";

/// One line of squeue's answer: a job, an element of an array, or a component of a heterogeneous job.
struct QueueEntry {
    /// The entry's own job id.
    id: String,
    state: String,
    nodes: String,
    /// Such as `93`, `93_1` or `93+1`.
    name: String,
}

impl QueueEntry {
    /// The id of the first component, if this is a component of a heterogeneous job.
    fn leader(&self) -> Option<&str> {
        self.name.split_once('+').map(|(leader, _)| leader)
    }

    /// srun refuses a component's own id.
    fn srun_options(&self) -> String {
        match self.name.split_once('+') {
            Some((leader, component)) => format!("--jobid={leader} --het-group={component}"),
            None => format!("--jobid={}", self.id),
        }
    }
}

/// The job's components, which are all running. A job that is not heterogeneous has one.
fn running_components(job: &str, caller: &Caller, timeout: Duration) -> Result<Vec<QueueEntry>> {
    let mut entries = query_queue(job, caller, timeout)?;
    if let Some(leader) = entries
        .first()
        .and_then(QueueEntry::leader)
        .filter(|leader| *leader != job)
    {
        entries = query_queue(leader, caller, timeout)?;
    }
    ensure!(
        !entries.is_empty(),
        Diagnostic::new(format!("there is no running Slurm job {job}"))
            .with_advice("`squeue --me` lists your jobs.")
    );
    if entries.len() > 1 && entries.iter().any(|entry| entry.leader().is_none()) {
        let example = entries
            .iter()
            .find(|entry| entry.state == "RUNNING")
            .unwrap_or(&entries[0]);
        bail!(
            Diagnostic::new(format!("{job} stands for several Slurm jobs"))
                .with_advice(format!("Name one of them, such as {}.", example.name))
        );
    }
    if let Some(entry) = entries.iter().find(|entry| entry.state != "RUNNING") {
        bail!(
            "Slurm job {} is {}, not running",
            entry.name,
            entry.state.to_lowercase()
        );
    }
    Ok(entries)
}

/// A way onto each node of a running job.
pub fn destinations(job: &str, caller: &Caller, timeout: Duration) -> Result<Vec<Destination>> {
    let entries = running_components(job, caller, timeout)?;
    let scope = Scope::SlurmJob(entries.iter().map(|entry| entry.id.clone()).collect());
    let mut destinations = Vec::new();
    // Components can share a node.
    let mut seen = HashSet::new();
    for entry in &entries {
        let allocation = entry.srun_options();
        for node in host_patterns::expand(&entry.nodes)? {
            if !seen.insert(node.clone()) {
                continue;
            }
            destinations.push(Destination {
                command: words(&format!("srun {allocation} {STEP_OPTIONS} --nodelist={node} sh")),
                scope: scope.clone(),
                host_name: None,
                advice: format!("Check that `srun {allocation} --overlap -N1 -w {node} true` works: the job must be yours."),
                is_ssh: false,
                name: node,
            });
        }
    }
    Ok(destinations)
}

fn query_queue(job: &str, caller: &Caller, timeout: Duration) -> Result<Vec<QueueEntry>> {
    let mut query = words("squeue --noheader --format %A/%T/%N/%i --jobs");
    query.push(job.into());
    let listing = output_of(&query, caller, timeout).diagnose(|| {
        Diagnostic::new(format!("cannot look up Slurm job {job}"))
            .with_advice("`squeue --me` lists your jobs.")
    })?;
    let parse_line = |line: &str| {
        let fields: Vec<String> = line.trim().splitn(4, '/').map(String::from).collect();
        let Ok([id, state, nodes, name]) = <[String; 4]>::try_from(fields) else {
            bail!("squeue gave an answer that makes no sense: {line}")
        };
        Ok(QueueEntry {
            id,
            state,
            nodes,
            name,
        })
    };
    listing.lines().map(parse_line).collect()
}
