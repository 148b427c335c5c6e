//! How a shell is reached on each host of a job.

use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{hosts, kube};
use crate::caller::Caller;
use crate::target::Scope;

pub enum Engine {
    Ssh { program: Vec<String>, hosts: Vec<String>, scope: Scope },
    Slurm { job: String },
    Kube { selector: String, namespace: Option<String> },
}

pub struct Destination {
    pub name: String,
    /// Runs `sh` there.
    pub command: Vec<String>,
    pub scope: Scope,
    /// Where the host would give another name than its own.
    pub host_name: Option<String>,
    /// What to try if the command fails.
    pub remedy: String,
}

/// With the hosts that are known to be out of reach, and why.
pub(super) type Destinations = (Vec<Destination>, Vec<(String, String)>);

impl Engine {
    pub(super) fn destinations(&self, caller: &Caller, timeout: Duration) -> Result<Destinations> {
        match self {
            Self::Ssh { program, hosts, scope } => {
                Ok((hosts.iter().map(|host| by_ssh(program, host, scope)).collect(), Vec::new()))
            }
            Self::Slurm { job } => Ok((by_slurm(job, caller, timeout)?, Vec::new())),
            Self::Kube { selector, namespace } => {
                kube::destinations(selector, namespace.as_deref(), caller, timeout)
            }
        }
    }
}

pub(super) fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn by_ssh(program: &[String], host: &str, scope: &Scope) -> Destination {
    let options = words("-T -x -o BatchMode=yes -o ClearAllForwardings=yes -o LogLevel=ERROR --");
    Destination {
        name: host.into(),
        command: [program, &options, &[host.into(), "sh".into()]].concat(),
        scope: scope.clone(),
        host_name: None,
        remedy: format!("Check that `{} {host} true` works without asking anything.", program.join(" ")),
    }
}

/// A step for each node, so that one that is down does not hold up the others.
fn by_slurm(job: &str, caller: &Caller, timeout: Duration) -> Result<Vec<Destination>> {
    let query = [words("squeue --noheader --format %A/%T/%N --jobs"), vec![job.into()]].concat();
    let listing = output_of(&query, caller, timeout)
        .with_context(|| format!("cannot look up Slurm job {job}\n`squeue --me` lists your jobs."))?;
    let rows: Vec<Vec<&str>> = listing.lines().map(|line| line.trim().splitn(3, '/').collect()).collect();
    let (id, nodes) = match &rows.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
        [[id, "RUNNING", nodes]] => (*id, hosts::expand(nodes)?),
        [[_, state, _]] => bail!("Slurm job {job} is {}, not running", state.to_lowercase()),
        [] => bail!("there is no running Slurm job {job}\n`squeue --me` lists your jobs."),
        _ => bail!("{job} stands for several Slurm jobs\nName one of them, such as {job}_0."),
    };
    let options =
        "--overlap --nodes=1 --ntasks=1 --mem=0 --gres=none --cpu-bind=none --mpi=none --chdir=/ --quiet";
    let destination = |node: String| Destination {
        command: words(&format!("srun --jobid={id} {options} --job-name=npu-trace --nodelist={node} sh")),
        scope: Scope::SlurmJob(id.into()),
        host_name: None,
        remedy: format!(
            "Check that `srun --jobid {id} --overlap -N1 -w {node} true` works: the job must be yours."
        ),
        name: node,
    };
    Ok(nodes.into_iter().map(destination).collect())
}

/// Runs one of the engine's own programs to its end.
pub(super) fn output_of(command: &[String], caller: &Caller, timeout: Duration) -> Result<String> {
    let program = &command[0];
    let mut child = caller.command(program);
    let child =
        child.args(&command[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.with_context(|| format!("cannot run {program}\nIt must be on your PATH."))?;
    let (pid, (sender, outcome)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
    thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = outcome.recv_timeout(timeout) else {
        let _ = kill(pid, Signal::SIGKILL);
        bail!(
            "{program} gave no answer for {} s\nRaise --connect-timeout to wait longer.",
            timeout.as_secs_f64()
        );
    };
    let output = output?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{}",
        complaint.lines().next_back().unwrap_or(&format!("{program} failed"))
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
