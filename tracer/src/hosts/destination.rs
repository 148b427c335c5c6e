//! One host as a transport describes it, and the running of the transports' own programs.

use std::io;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Error, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tracer_analysis::model::Diagnostic;

use crate::os::{Caller, threads};
use crate::target::Scope;

/// How to get a shell on one host, and where to look for trainers there.
pub struct Destination {
    pub name: String,
    /// Runs `sh` there.
    pub command: Vec<String>,
    pub scope: Scope,
    /// The host's real name, if the worker would report a different one, as it does in a pod.
    pub host_name: Option<String>,
    /// What to try if the command fails.
    pub advice: String,
    /// The command is ssh, whose connections a busy server drops.
    pub is_ssh: bool,
}

/// The hosts of a job.
pub(super) struct Destinations {
    pub reachable: Vec<Destination>,
    /// Those that are known to be out of reach.
    pub failures: Vec<HostFailure>,
}

/// A host that could not be used.
pub struct HostFailure {
    pub name: String,
    pub diagnostic: Diagnostic,
}

pub(super) fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

pub(super) fn cannot_run(program: &str, error: io::Error) -> Error {
    let advice = match error.raw_os_error() {
        Some(libc::EMFILE) => "Raise the hard limit on open files, which `ulimit -Hn` shows.",
        Some(libc::EAGAIN) => "Each host takes a process. Raise the hard limit that `ulimit -Hu` shows.",
        Some(libc::ENOENT) => "It must be on your PATH.",
        _ => "",
    };
    Diagnostic::new(format!("cannot run {program}"))
        .with_advice(advice)
        .caused_by(error)
}

/// Runs a program such as `squeue` to its end, and returns its standard output.
pub(super) fn output_of(words: &[String], caller: &Caller, timeout: Duration) -> Result<String> {
    let program = &words[0];
    let mut command = caller.command(program);
    command
        .args(&words[1..])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let child = command.spawn().map_err(|error| cannot_run(program, error))?;
    let pid = Pid::from_raw(child.id() as i32);
    let (sender, outcome) = mpsc::channel();
    threads::spawn(program, move || sender.send(child.wait_with_output()))?;
    let Ok(output) = outcome.recv_timeout(timeout) else {
        let _ = kill(pid, Signal::SIGKILL);
        let text = format!("{program} gave no answer for {} s", timeout.as_secs_f64());
        bail!(Diagnostic::new(text).with_advice("Raise --connect-timeout to wait longer."));
    };
    let output = output?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{}",
        errors.lines().next_back().unwrap_or(&format!("{program} failed"))
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
