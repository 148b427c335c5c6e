//! Slurm: a step in the job's own allocation for each node, so that one that is down does not hold up the others.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::{Diagnose, Diagnostic};

use super::destination::{Destination, output_of, words};
use super::host_list;
use crate::os::Caller;
use crate::target::Scope;

const STEP_OPTIONS: &str = "--overlap --nodes=1 --ntasks=1 --mem=0 --gres=none --cpu-bind=none --mpi=none --chdir=/ \
                            --quiet --job-name=npu-trace";

/// A job, an element of an array, or a component of a heterogeneous job.
struct Row {
    /// Its own number.
    id: String,
    state: String,
    nodes: String,
    /// Such as `93`, `93_1` or `93+1`.
    name: String,
}

impl Row {
    /// The first component of its heterogeneous job.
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

pub fn destinations(job: &str, caller: &Caller, timeout: Duration) -> Result<Vec<Destination>> {
    let mut rows = look_up(job, caller, timeout)?;
    if let Some(leader) = rows.first().and_then(Row::leader).filter(|leader| *leader != job) {
        rows = look_up(leader, caller, timeout)?;
    }
    ensure!(
        !rows.is_empty(),
        Diagnostic::new(format!("there is no running Slurm job {job}"))
            .with_advice("`squeue --me` lists your jobs.")
    );
    if rows.len() > 1 && rows.iter().any(|row| row.leader().is_none()) {
        let example = rows.iter().find(|row| row.state == "RUNNING").unwrap_or(&rows[0]);
        bail!(
            Diagnostic::new(format!("{job} stands for several Slurm jobs"))
                .with_advice(format!("Name one of them, such as {}.", example.name))
        );
    }
    if let Some(row) = rows.iter().find(|row| row.state != "RUNNING") {
        bail!(
            "Slurm job {} is {}, not running",
            row.name,
            row.state.to_lowercase()
        );
    }

    let scope = Scope::SlurmJob(rows.iter().map(|row| row.id.clone()).collect());
    let mut destinations = Vec::new();
    // Components can share a node.
    let mut seen = HashSet::new();
    for row in &rows {
        let allocation = row.srun_options();
        for node in host_list::expand(&row.nodes)?
            .into_iter()
            .filter(|node| seen.insert(node.clone()))
        {
            destinations.push(Destination {
                command: words(&format!("srun {allocation} {STEP_OPTIONS} --nodelist={node} sh")),
                scope: scope.clone(),
                host_name: None,
                remedy: format!("Check that `srun {allocation} --overlap -N1 -w {node} true` works: the job must be yours."),
                is_ssh: false,
                name: node,
            });
        }
    }
    Ok(destinations)
}

fn look_up(job: &str, caller: &Caller, timeout: Duration) -> Result<Vec<Row>> {
    let query = [
        words("squeue --noheader --format %A/%T/%N/%i --jobs"),
        vec![job.into()],
    ]
    .concat();
    let listing = output_of(&query, caller, timeout).diagnose(|| {
        Diagnostic::new(format!("cannot look up Slurm job {job}"))
            .with_advice("`squeue --me` lists your jobs.")
    })?;
    let row = |line: &str| {
        let fields: Vec<String> = line.trim().splitn(4, '/').map(String::from).collect();
        let Ok([id, state, nodes, name]) = <[String; 4]>::try_from(fields) else {
            bail!("squeue gave an answer that makes no sense: {line}")
        };
        Ok(Row {
            id,
            state,
            nodes,
            name,
        })
    };
    listing.lines().map(row).collect()
}
