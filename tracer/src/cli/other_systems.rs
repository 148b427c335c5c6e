//! What macOS and Windows have in place of `linux.rs`: its commands are hidden, and say that they need Linux.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::Subcommand;
use tracer_analysis::model::Usage;

use super::status::{Status, conclude};

pub const EXAMPLES: &str = "\
Examples:
  npu-trace report job.pftrace
  npu-trace compare yesterday.pftrace today.pftrace

Each command has its own --help. The commands that trace a job need Linux.";

/// The names of the commands that work on a running job.
#[derive(Subcommand)]
pub enum JobCommand {
    #[command(hide = true, aliases = ["run", "list", "doctor", "hang", "monitor", "tensors"])]
    Attach(AnyArguments),
}

/// The names of the commands that exist only so that a [`JobCommand`] can work.
#[derive(Subcommand)]
pub enum SupportCommand {
    #[command(hide = true, aliases = ["serve", "sweep"])]
    Manifest(AnyArguments),
}

/// Arguments that are accepted and ignored, so that the error is about the command and not about one of its flags.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct AnyArguments {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    ignored: Vec<OsString>,
}

impl JobCommand {
    pub fn starts_job(&self) -> bool {
        false
    }

    /// Returns the exit status.
    pub fn run(self) -> u8 {
        conclude(needs_linux())
    }
}

impl SupportCommand {
    pub fn run(self) -> Result<Status> {
        needs_linux()
    }
}

fn needs_linux() -> Result<Status> {
    bail!(Usage::new(
        "this command needs Linux",
        "Run it on the job's host, or on a Linux login node. Here, you can use postmortem, report, open, compare and convert."
    ))
}

/// Runs the program, and returns its exit status. No job can be affected here, so Rust's own report of a panic stays.
pub fn report_panics(program: fn() -> u8) -> u8 {
    program()
}

/// The limits stay as they are.
pub fn adjust_limits() -> Result<()> {
    Ok(())
}
