//! Slurm: the nodes of a running job, and the `srun` that starts a task on each, in the job's own allocation.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::{Diagnose, Diagnostic, NotRunning};

use super::destination::{Destination, output_of, words};
use super::host_patterns;
use crate::os::Caller;
use crate::target::Scope;

/// Our step shares the job's nodes, and takes none of their resources.
const STEP_OPTIONS: &str = "--overlap --ntasks-per-node=1 --mem=0 --gres=none --cpu-bind=none --mpi=none --chdir=/ \
                            --quiet --job-name=npu-trace";
/// One task's end must not end the others, whatever the cluster's defaults are.
const TASK_OPTIONS: &str = "--label --input=all --no-kill --kill-on-bad-exit=0 --wait=0";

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
        NotRunning(
            Diagnostic::new(format!("there is no running Slurm job {job}"))
                .with_advice("`squeue --me` lists your jobs.")
        )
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
        let text = format!(
            "Slurm job {} is {}, not running",
            entry.name,
            entry.state.to_lowercase()
        );
        ensure!(
            ["PENDING", "CONFIGURING", "SUSPENDED"].contains(&entry.state.as_str()),
            NotRunning(text.into())
        );
        bail!(text);
    }
    Ok(entries)
}

/// Some nodes of one component of a job.
#[derive(Clone)]
pub struct Allocation {
    pub nodes: Vec<String>,
    srun_options: String,
    scope: Scope,
}

impl Allocation {
    /// The command that runs a script once on each node.
    pub fn command(&self, script: &str) -> Vec<String> {
        let count = self.nodes.len();
        let mut command = words(&format!(
            "srun {} {STEP_OPTIONS} {TASK_OPTIONS} --nodes={count} --ntasks={count} --nodelist={} sh -c",
            self.srun_options,
            self.nodes.join(",")
        ));
        command.push(script.into());
        command
    }

    pub fn with_nodes(&self, nodes: Vec<String>) -> Self {
        Self {
            nodes,
            ..self.clone()
        }
    }

    /// One of its nodes. It has no command of its own.
    pub fn destination(&self, node: &str) -> Destination {
        let options = &self.srun_options;
        Destination {
            name: node.into(),
            command: Vec::new(),
            scope: self.scope.clone(),
            host_name: None,
            advice: format!(
                "Check that `srun {options} --overlap -N1 -w {node} true` works: the job must be yours."
            ),
            is_ssh: false,
        }
    }
}

/// The nodes of a running job, each once.
pub fn allocations(job: &str, caller: &Caller, timeout: Duration) -> Result<Vec<Allocation>> {
    let entries = running_components(job, caller, timeout)?;
    let scope = Scope::SlurmJob(entries.iter().map(|entry| entry.id.clone()).collect());
    let mut allocations = Vec::new();
    // Components can share a node.
    let mut seen = HashSet::new();
    for entry in &entries {
        let mut nodes = host_patterns::expand(&entry.nodes)?;
        nodes.retain(|node| seen.insert(node.clone()));
        allocations.push(Allocation {
            nodes,
            srun_options: entry.srun_options(),
            scope: scope.clone(),
        });
    }
    allocations.retain(|allocation| !allocation.nodes.is_empty());
    Ok(allocations)
}

fn query_queue(job: &str, caller: &Caller, timeout: Duration) -> Result<Vec<QueueEntry>> {
    let mut query = words("squeue --noheader --format %A/%T/%N/%i --jobs");
    query.push(job.into());
    // The controller forgets a job some minutes after its end.
    let listing = match output_of(&query, caller, timeout) {
        Err(error) if error.to_string().contains("Invalid job id") => Ok(String::new()),
        listing => listing,
    };
    let listing = listing.diagnose(|| {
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
