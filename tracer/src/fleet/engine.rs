//! How a shell is reached on each host of a job.

use std::io;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Error, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{kube, slurm};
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
    /// The command is ssh, whose connections a busy server drops.
    pub is_ssh: bool,
}

/// With the hosts that are known to be out of reach, and why.
pub(super) type Destinations = (Vec<Destination>, Vec<(String, String)>);

impl Engine {
    pub(super) fn destinations(&self, caller: &Caller, timeout: Duration) -> Result<Destinations> {
        match self {
            Self::Ssh { program, hosts, scope } => {
                Ok((hosts.iter().map(|host| by_ssh(program, host, scope)).collect(), Vec::new()))
            }
            Self::Slurm { job } => Ok((slurm::destinations(job, caller, timeout)?, Vec::new())),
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
    let shown = shlex::try_join(program.iter().map(String::as_str)).unwrap_or_default();
    Destination {
        name: host.into(),
        command: [program, &options, &[host.into(), "sh".into()]].concat(),
        scope: scope.clone(),
        host_name: None,
        remedy: format!("Check that `{shown} {host} true` works without asking anything."),
        is_ssh: true,
    }
}

pub(super) fn cannot_run(program: &str, error: io::Error) -> Error {
    let remedy = match error.raw_os_error() {
        Some(libc::EMFILE) => {
            "Each host takes four open files. Raise the hard limit that `ulimit -Hn` shows."
        }
        Some(libc::EAGAIN) => {
            "Each host takes five threads or processes. Raise the hard limit that `ulimit -Hu` shows."
        }
        Some(libc::ENOENT) => "It must be on your PATH.",
        _ => "",
    };
    Error::new(error).context(format!("cannot run {program}\n{remedy}"))
}

/// Runs one of the engine's own programs to its end.
pub(super) fn output_of(command: &[String], caller: &Caller, timeout: Duration) -> Result<String> {
    let program = &command[0];
    let mut child = caller.command(program);
    let child =
        child.args(&command[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.map_err(|error| cannot_run(program, error))?;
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
