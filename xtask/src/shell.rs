//! Runs other programs, and says which one failed.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::paths;

/// Names the folder in which tracer/build.rs builds the agent and the gate.
pub const AGENT_TARGET_VARIABLE: &str = "NPU_TRACE_AGENT_TARGET_DIR";

/// Ways to run a command to its end.
pub trait Run {
    /// Shows the program's output, and fails if the program does.
    fn run(&mut self) -> Result<()>;

    /// Returns the program's standard output, and fails if the program does.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` ended with {status}", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(
            output.status.success(),
            "`{}` ended with {}",
            describe(self),
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Returns a command whose `arguments` are split at white space.
pub fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace());
    command
}

pub fn cargo(arguments: &str) -> Command {
    let mut cargo = command(env::var_os("CARGO").unwrap_or("cargo".into()), arguments);
    // `cargo run` describes this package in variables. Build scripts that watch them would run again and again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo.env(AGENT_TARGET_VARIABLE, paths::agent_target());
    cargo
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|metadata| metadata.uid() == 0)
}

/// Returns a command that goes through sudo, unless this process is root.
pub fn as_root(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    if is_root() {
        return command(program, arguments);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program).args(arguments.split_whitespace());
    sudo
}

pub fn is_on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(program).exists())
}

pub fn heading(text: &str) {
    eprintln!("==> {text}");
}
